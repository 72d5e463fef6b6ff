"""Counts the work that training did and did not do, and logs it beside TRL's metrics.

Each process counts its own batches. Nothing here talks to another.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from patcher import _flags
from replacements._step.protocol import Trainer

TOKENS_SAVED, BACKWARD_PASSES_SAVED = "patcher/tokens_saved", "patcher/backward_passes_saved"
MODEL_CALLS = "patcher/model_calls"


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
        self._unlogged = Counter[str]()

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
        for name, amount in tally.items():
            self.total[name] += amount
            self._unlogged[name] += amount
        tally = self._unlogged
        if not _flags.current().leave_trl_untouched:
            metrics = train_metrics(trainer)
            metrics[TOKENS_SAVED] = [(tally["stock_tokens"] - tally["tokens"]) / max(tally["stock_tokens"], 1)]
            metrics[BACKWARD_PASSES_SAVED] = [tally["skipped"] / max(tally["rows"], 1)]
            metrics[MODEL_CALLS] = [tally["calls"] / max(tally["steps"], 1)]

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
            "generation": tokens(total["not_generated"]) or amount("lighter", "operators in {} calls of generate"),
        }
