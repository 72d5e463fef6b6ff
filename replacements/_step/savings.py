"""Counts the work that training did and did not do, and logs it beside TRL's metrics.

Each rank counts its own. The ranks add up their counts at the end of each optimizer step.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from patcher import _flags
from replacements._distributed.agreement import all_gather
from replacements._scoring.schedule import TRAINING_COST
from replacements._step.protocol import Trainer

TOKENS_SAVED, BACKWARD_PASSES_SAVED = "patcher/tokens_saved", "patcher/backward_passes_saved"
MODEL_CALLS, IMBALANCE = "patcher/model_calls", "patcher/imbalance"


def train_metrics(trainer: Trainer) -> dict[str, list[float]]:
    """A subclass that keeps its metrics in another way gets none of ours."""
    metrics = getattr(trainer, "_metrics", {}).get("train")
    return metrics if isinstance(metrics, dict) else {}


class Savings:
    def __init__(self) -> None:
        self.tally: Counter[str] | None = None
        """The work of the running micro-step. Outside one, nothing is counted."""
        self.total = Counter[str]()
        """The work of all training steps."""
        self.ranks = 1
        self._unlogged = Counter[str]()
        self._unreported = Counter[str]()
        """What the other ranks have not been told yet."""

    def count(self, **amounts: int) -> None:
        if (tally := self.tally) is not None:
            for name, amount in amounts.items():
                tally[name] += amount

    def go_back_to(self, tally: dict[str, int]) -> None:
        """For a step that is redone."""
        if self.tally is not None:
            self.tally.clear()
            self.tally.update(tally)

    @contextmanager
    def disregarding(self, *names: str) -> Iterator[None]:
        before = {name: (self.tally or Counter())[name] for name in names}
        yield
        self.go_back_to(dict(self.tally or {}) | before)

    @contextmanager
    def in_micro_step(self, trainer: Trainer) -> Iterator[None]:
        """Every release's `log` hands on what is in `_metrics`, and then empties it."""
        outer, tally = self.tally, Counter[str]()
        self.tally = tally
        if TOKENS_SAVED not in train_metrics(trainer):
            self._unlogged.clear()
        try:
            yield
            self.count(steps=trainer.accelerator.sync_gradients)
        finally:
            self.tally = outer
        self._unreported.update(tally)
        self._add(trainer, tally)

    def add_other_ranks(self, trainer: Trainer) -> None:
        """A collective call, at the end of an optimizer step."""
        own, self._unreported = self._unreported, Counter[str]()
        tallies = all_gather(own)
        self.ranks = len(tallies)
        if self.ranks > 1:
            works = [each["tokens"] + (TRAINING_COST - 1) * each["with_gradient"] for each in tallies]
            others = Counter(work=sum(works), slowest_work=max(works) * self.ranks)
            for each in tallies:
                others.update(each)
            others.subtract(own)
            self._add(trainer, others)

    @property
    def imbalance(self) -> float:
        """The work of each step's busiest rank, against the mean."""
        return _imbalance(self.total)

    @property
    def waiting(self) -> float:
        """The share of the time in the model that balancing has saved, by the planner's estimate."""
        return self.total["time_saved"] / max(self.total["time_at_home"], 1)

    def _add(self, trainer: Trainer, work: Counter[str]) -> None:
        self.total.update(work)
        self._unlogged.update(work)
        tally = self._unlogged
        if not _flags.current().leave_trl_untouched:
            metrics = train_metrics(trainer)
            metrics[TOKENS_SAVED] = [(tally["stock_tokens"] - tally["tokens"]) / max(tally["stock_tokens"], 1)]
            metrics[BACKWARD_PASSES_SAVED] = [tally["skipped"] / max(tally["rows"], 1)]
            metrics[MODEL_CALLS] = [tally["calls"] / max(tally["steps"], 1)]
            if self.ranks > 1:
                metrics[IMBALANCE] = [_imbalance(tally)]

    def why_nothing(self, saved: dict[str, str]) -> dict[str, str]:
        """For the features that are empty in `saved`."""
        total = self.total
        if total["idle"]:
            skipping = "a model call of their own for the rows without a gradient would not have paid"
        elif total["tied"]:
            skipping = "equal rewards left advantages of rounding noise, on which TRL trains"
        elif total["groups"]:
            skipping = "no group had equal rewards"
        else:
            skipping = "no row had an advantage of exactly 0, which even equal rewards may not give"
        reasons = {
            "packing": "there was too little padding to leave out",
            "sharing": "no model call had enough rows with one prompt",
            "skipping": skipping,
            "batching": "moving rows would have spared no run of a prompt",
            "merging": "a step has one micro-batch, or a larger call would not pay or fit",
            "balancing": "moving rows would not have paid",
        }
        return {name: reason for name, reason in reasons.items() if saved.get(name) == ""}

    def by_feature(self, *, beside_a_fused_head: bool) -> dict[str, str]:
        """What each feature has saved in all training steps so far. Empty for one that has saved nothing."""
        total, stock = self.total, max(self.total["stock_tokens"], 1)

        def tokens(count: int) -> str:
            return f"{count:,} tokens ({count / stock:.0%})" if count > 0 else ""

        def amount(name: str, words: str) -> str:
            return words.format(f"{total[name]:,}") if total[name] > 0 else ""

        padding = total["stock_tokens"] - total["tokens"] - total["shared"] - total["not_generated"]
        return {
            "head": amount(
                "scored", f"{'passes over the' if beside_a_fused_head else 'the full'} logits of {{}} tokens"
            ),
            "native": amount("scored", "torch's operators on the logits of {} tokens"),
            "packing": tokens(padding),
            "sharing": tokens(total["shared"]),
            "skipping": amount("skipped", f"the backward pass of {{}} of {total['rows']:,} rows"),
            "batching": amount("gathered", "{} runs of a prompt"),
            "merging": amount("merged", "{} model calls"),
            "activations": amount("kept", f"the recomputation of {{}} of {total['layers']:,} layers")
            or amount("attention", "the recomputation of attention in {} calls")
            or amount("tiled", "memory in {} calls"),
            "fusion": amount("compiled", "operators in {} calls of a layer or an MLP"),
            "balancing": f"an estimated {self.waiting:.0%} of the time in the model" * bool(self.waiting),
            "generation": tokens(total["not_generated"]) or amount("lighter", "operators in {} calls of generate"),
        }


def _imbalance(work: Counter[str]) -> float:
    return work["slowest_work"] / work["work"] if work["work"] else 1.0
