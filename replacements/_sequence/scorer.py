"""Scores packed rows of which each rank runs one slice."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from patcher import _status
from replacements._packing.shelf import Shelf, Upcoming
from replacements._packing.split import Split
from replacements._passes.batch import Batch
from replacements._passes.model_pass import ModelPass, PassResult
from replacements._passes.packed import packed_feed
from replacements._reporting import savings
from replacements._scoring.plan import Plan, make_plan
from replacements._scoring.scorer import Scored, Scorer
from replacements._sequence.group import gathered, group_for
from replacements._sequence.turns import in_step, in_turn
from replacements._step_aside import StepAside


def split_scoring(trainer: Any, model_pass: ModelPass, batch: Batch, batch_size: int) -> Callable[[], Scored] | None:
    """Scores this rank's batch, and helps with the others'. Raises StepAside on the whole group or not at all.

    None where nothing says that the other ranks make this call too, or its backward pass: in a callback, say.
    """
    if not in_turn() and (torch.is_grad_enabled() or not in_step()):
        return None
    device = batch.input_ids.device
    group = group_for(trainer, model_pass.inspected, device)
    job = (batch, batch_size)
    jobs, own = ([job], 0) if in_turn() else (gathered(job, group, device), group.rank())

    def scorer(each: Batch) -> Scorer:
        plan = make_plan(trainer, model_pass.inspected, each, with_router_loss=model_pass.with_router_loss)
        if plan.rows is None:
            raise StepAside(_status.status().features["packing"].reason)
        return _SplitScorer(model_pass, each, plan._replace(window=None), group)

    scorers = [(scorer(each), size) for each, size in jobs]
    _report(group)

    def run(owner: int) -> Scored:
        each, size = scorers[owner]
        with savings.counted_if(owner == own):
            return each.run(size)

    return lambda: list(map(run, range(len(jobs))))[own]


def _report(group: dist.ProcessGroup) -> None:
    features = _status.status().features
    note = features["packing"].reason
    _status.report_on("packing", f"each row is split over {group.size()} ranks", note)
    if features["sharing"].active:
        _status.report_on("sharing", "within a micro-batch only: rows are split", note)


class _SplitScorer(Scorer):
    def __init__(self, model_pass: ModelPass, batch: Batch, plan: Plan, group: dist.ProcessGroup) -> None:
        super().__init__(model_pass, batch, plan)
        self._group = group

    def _score(self, numbers: list[int], shelf: Shelf | None, upcoming: Upcoming) -> list[PassResult]:
        rows = self._rows(numbers)
        if not rows:
            return []
        whole = packed_feed(
            self._pass.inspected,
            rows,
            {},
            self._batch.completion_width,
            self._device,
            share=self._plan.record_elements is not None,
            every_token=self._pass.with_router_loss,
            group=self._group,
        )
        split = Split(self._group, whole.inputs["input_ids"].size(1))
        # Each state already has its target, the next token of its row, so a cut separates no pair.
        in_slice = whole.positions + split.total - split.start
        own = ((in_slice >= 0) & (in_slice < split.length)).nonzero().squeeze(1)
        result = self._pass.run(
            whole._replace(
                inputs=split.own_slice(whole.inputs),
                rows=whole.rows[own],
                positions=in_slice[own] - split.length,
                targets=whole.targets[own],
            )
        )

        def from_all_slices(values: torch.Tensor) -> torch.Tensor:
            return split.summed(values.new_zeros(len(whole.targets)).index_copy(0, own, values))

        return [
            PassResult(
                from_all_slices(result.logprobs),
                from_all_slices(result.entropy),
                whole.destinations,
                whole.inputs["attention_mask"],
                tuple(map(split.joined, result.router_logits)),
            )
        ]
