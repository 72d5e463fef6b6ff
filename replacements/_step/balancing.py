"""Runs a pass on the ranks that balancing has chosen.

Gradients are averaged over the ranks, so it does not matter where a row trains. Its scores then go home, where TRL's
loss runs once more on TRL's own micro-batches, for the metrics.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from replacements._balancing import offers
from replacements._balancing.hosting import Hosted
from replacements._balancing.offers import Deal, HomePlan
from replacements._model.swap import swapped
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._scoring import features, schedule
from replacements._scoring.execute import execute
from replacements._scoring.extras import take
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request, Scored
from replacements._scoring.schedule import Chunk
from replacements._step import retry
from replacements._step.chunk import Returned
from replacements._step.history import History
from replacements._step.passes import Job, Passes
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import MicroBatch, rearranged


def deal_for(describe: Callable[[], HomePlan], history: History) -> Deal | None:
    """A collective call. None on all ranks if the rows stay at home."""
    if (decision := features.decide("balancing", lambda: offers.decide(describe))) is None:
        return None
    history.savings.count(time_at_home=decision.time_at_home, time_saved=decision.time_saved)
    return decision.deal


def train(trainer: Trainer, history: History, passes: Passes, deal: Deal, batch: Inputs) -> Tensor:
    """`batch` has the rows of all waiting micro-batches. Gives their loss."""
    waiting, savings, snapshot = passes.waiting, history.savings, retry.Snapshot(trainer)
    hosted, size = Hosted(deal, batch, trainer.accelerator.device), len(waiting[0].inputs["prompt_ids"])
    returned: list[Returned] = []
    with (
        _with_advice(),
        _without_collectives(trainer.accelerator),
        savings.disregarding("stock_tokens", "rows", "skipped"),
    ):
        for number, (rows, gradient) in enumerate(zip(hosted.rounds, deal.gradients, strict=True), start=1):
            merged = hosted.filled(rows, size)
            starts = range(0, len(merged["prompt_ids"]), size)
            job = Job(
                [MicroBatch(take(merged, slice(at, at + size)), {}) for at in starts], merged, hosted_rows=len(rows)
            )
            if gradient:
                trained = passes.train(job, is_last=number == len(hosted.rounds))
            returned += trained.returned if gradient else passes.score(job)
    assert trained.scale is not None
    scores = _sent_home(returned, hosted, size)
    tokens = sum(each.inputs[name].numel() for each in waiting for name in ("prompt_ids", "completion_ids"))
    skipped = sum(len(rows) for rows, gradient in zip(hosted.rounds, deal.gradients, strict=True) if not gradient)
    merged_calls = max(len(waiting) - sum(deal.gradients), 0)
    savings.count(stock_tokens=tokens * len(scores[0]), rows=size * len(waiting), skipped=skipped, merged=merged_calls)
    return passes.to_log(passes.replay(scores, None, snapshot), trained.scale)


def score(request: Request, plan: Plan, hosted: Hosted, ceiling: retry.Ceiling) -> Scored:
    """The request and its plan are for the hosted rows. The scores are those of this rank's own."""
    lockstep = plan.policy.lockstep
    # In lockstep the filler takes part in a round without rows. Its pictures reach a sharded tower.
    rounds = [[plan.rows[at] for at in rows or [hosted.filler] * lockstep] for rows in hosted.rounds]
    plan = plan._replace(rows=plan.rows[: hosted.filler])
    while True:
        chunks = [Chunk(range(len(rows)), schedule.Size(plan.policy, rows).tokens) for rows in rounds]
        if scored := ceiling.attempt(functools.partial(execute, request, plan, rounds), chunks, can_redo=not lockstep):
            return scored._replace(logprobs=hosted.send_home(scored.logprobs), entropy=hosted.send_home(scored.entropy))
        rounds = [[row] for row in plan.rows]


def _sent_home(returned: list[Returned], hosted: Hosted, size: int) -> list[Returned]:
    """From what the logprob method gave each micro-batch of each round, to what it is to give those at home."""

    def sent(parts: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """One of the method's results, for each micro-batch."""
        if parts[0] is None:
            return [None] * (hosted.rows_at_home // size)
        is_one_number = parts[0].ndim == 0  # A router's loss, whose micro-batch has moved whole.
        values = torch.cat([each.expand(size) if is_one_number else each for each in parts if each is not None])
        at_home = hosted.send_home(hosted.without_fillers(values.float(), size)).split(size)
        return [each[0] if is_one_number else each for each in at_home]

    return rearranged(returned, sent)


@contextmanager
def _with_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Set PATCHER_MAX_MEMORY_MB lower on every rank. 0 takes the least, and leaves each rank its own rows."
        raise torch.OutOfMemoryError(f"{error}\ngrpo-patcher had balanced the ranks' rows. {advice}") from error


@contextmanager
def _without_collectives(accelerator: Any) -> Iterator[None]:
    """TRL's loss uses them for its metrics alone, and those are thrown away. So no rank waits for another's loss."""

    def own(value: Tensor, *ignored: object, **also_ignored: object) -> Tensor:
        return value

    with ExitStack() as swaps:
        for name in ("gather", "gather_for_metrics", "reduce"):
            swaps.enter_context(swapped(name, [(accelerator, own)]))
        yield
