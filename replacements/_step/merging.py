"""Trains on the micro-batches that have waited: plans chunks of them, and gives each chunk one backward pass."""

import functools
from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor, nn

from patcher import _flags, _status
from replacements._balancing.offers import Deal, HomePlan
from replacements._distributed.agreement import agreed_by_all, all_reduce_max
from replacements._distributed.ulysses import gathered
from replacements._layouts.towers import PictureMemory
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules
from replacements._model.swap import swapped
from replacements._scoring import features, schedule
from replacements._scoring.extras import take
from replacements._scoring.pictures import require_in_all_rows_or_none
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._scoring.schedule import Budget, Chunk, Row
from replacements._step import balancing, regrouping, retry
from replacements._step.budget import ladder_for_balancing, merging_budget
from replacements._step.history import History
from replacements._step.loss_check import Unmergeable
from replacements._step.passes import Job, Passes
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import MicroBatch
from replacements._step.rules import Rules, report_not_rearranged
from replacements._step_aside import StepAside, step_aside_if, why_not


class Merger:
    def __init__(
        self, trainer: Trainer, history: History, rules: Rules, waiting: list[MicroBatch], pictures: PictureMemory
    ) -> None:
        self._trainer, self._history, self._rules, self._pictures = trainer, history, rules, pictures
        self._waiting = regrouping.with_what_has_changed(trainer, waiting)
        self._size = len(waiting[0].inputs.get("prompt_ids", ()))
        self._budget: Budget | None = None
        self._may_rearrange = self._may_regroup = False
        self._why_not_planned: str | None = None
        self.inspected: dict[nn.Module, Inspected] = {}
        """Each model is inspected once for all the micro-batches."""
        self._planned: tuple[Request, Plan] | None = None
        """For all their rows."""
        self.passes = Passes(trainer, history, rules, self._waiting, lambda: self._parameters)

    def train(self, *, may_rearrange: bool) -> Tensor:
        """The sum of the losses."""
        self._may_rearrange = may_rearrange
        if may_rearrange:
            self._decide()
        trainer, history, can_redo = self._trainer, self._history, retry.can_redo(self._trainer)
        work_before = dict(history.savings.tally or {})
        while True:
            order, chunks = self._arrange()
            if may_rearrange and (deal := self._deal(order, chunks)):
                return balancing.train(trainer, history, self.passes, deal, self._stacked)
            if order is not None:
                runs = [schedule.prompt_runs(self._rows(each), self._size, chunks) for each in (None, order)]
                history.savings.count(gathered=max(runs[0] - runs[1], 0))
            is_merged = self.passes.is_merged = len(chunks) < len(self._waiting)
            is_redone = can_redo and (is_merged or self._may_go_down)
            if not (is_redone or is_merged or order or self._rules.group):
                loss = history.ceiling.attempt(lambda: self._run_chunks(None, chunks, None), chunks, can_redo=False)  # noqa: B023
                assert loss is not None
                return loss
            editable = [each.inputs for each in self._waiting] if self._rules.unknown_loss else []
            snapshot = retry.Snapshot(trainer, editable)
            with retry.own_gradients(self._parameters if is_redone else []) as drop_gradients:
                attempt = functools.partial(self._run_chunks, order, chunks, snapshot)
                with suppress(Unmergeable):
                    if (loss := history.ceiling.attempt(attempt, chunks, can_redo=is_redone)) is not None:
                        return loss
                if not can_redo:
                    raise _status.FallbackError(f"{history.why_not_merged}. Set PATCHER_DISABLE=merging,batching")
                drop_gradients()
            self._pictures.clear()
            snapshot.restore()
            history.savings.go_back_to(work_before)

    @functools.cached_property
    def can_redo_any_call(self) -> bool:
        """To set earlier gradients aside takes their memory once more. Only merging is worth that."""
        if not (self._may_rearrange and retry.can_redo(self._trainer)):
            return False
        # An optimizer that steps inside the backward pass would step twice.
        is_observed = len(self._waiting) == 1 and why_not(
            lambda: self._rules.require_unobserved_gradients(self._modules)
        )
        return not is_observed and all(each.grad is None for each in self._parameters)

    @property
    def _may_go_down(self) -> bool:
        """Whether running out of memory could be answered with a lower rung."""
        return self._planned is not None and self._planned[1].ladder is not None and self.can_redo_any_call

    def _decide(self) -> None:
        """Once for all the micro-batches, and alike on all ranks: TRL's loss gathers its metrics."""
        trainer, rules, history = self._trainer, self._rules, self._history

        def stack() -> Inputs:
            step_aside_if(history.why_not_merged)
            return regrouping.stacked([each.inputs for each in self._waiting])

        def regroup() -> bool:
            step_aside_if(plan.why_not_regrouped)
            if request.batch.extras.blank or trainer.accelerator.num_processes > 1:
                require_in_all_rows_or_none(plan.rows)
            rules.require_free_grouping(self._size)
            return True

        def merge() -> Budget:
            budget = merging_budget(trainer, request, plan, history.ceiling, can_redo=retry.can_redo(trainer))
            if rules.unknown_loss and not (retry.can_redo(trainer) or history.run.steps):
                raise StepAside(f"{rules.unknown_loss}, which is watched for a step first")
            return budget

        try:
            self._stacked = agreed_by_all(stack)
            request, plan = self._planned = agreed_by_all(lambda: rules.plan(self._stacked, self._size))
        except StepAside as reason:
            self._why_not_planned = str(reason)
            report_not_rearranged(str(reason))
            return
        if rules.unknown_loss:  # It may ask for something else than was planned for.
            history.run.retract(*_flags.ROW_FEATURES)
        self._may_regroup = bool(features.decide("batching", lambda: agreed_by_all(regroup)))
        self._budget = features.decide("merging", lambda: agreed_by_all(merge))

    def _arrange(self) -> tuple[list[int] | None, list[Chunk]]:
        """The chunks, and the new order of the rows if they are regrouped. They are not if all fit into one chunk."""
        singles = [Chunk(range(number, number + 1), 0) for number in range(len(self._waiting))]
        is_ruled_out = self._history.why_not_merged or (self._budget is None and not self._may_regroup)
        if self._planned is None or len(singles) == 1 or is_ruled_out:
            return None, singles
        rows, policy, budget = self._planned[1].rows, self._planned[1].policy, self._call_budget

        def chunks_of(rows: list[Row]) -> list[Chunk]:
            if self._budget is None:
                return singles
            return schedule.chunks(schedule.split(rows, self._size), policy, budget, all_reduce_max)

        if not (self._may_regroup and schedule.regrouping_pays(rows, self._size, policy, budget, all_reduce_max)):
            return None, chunks_of(rows)
        regrouped = schedule.by_prompt(rows)
        chunks = chunks_of(regrouped)
        return [row.number for row in regrouped] if len(chunks) > 1 else None, chunks

    def _rows(self, order: list[int] | None) -> list[Row]:
        assert self._planned is not None
        rows = self._planned[1].rows
        return rows if order is None else [rows[number] for number in order]

    def _deal(self, order: list[int] | None, chunks: list[Chunk]) -> Deal | None:
        """Set on all ranks if it pays to share out their rows anew. `order` and `chunks` are the plan at home."""
        trainer, rules, ceiling = self._trainer, self._rules, self._history.ceiling

        def describe() -> HomePlan:
            assert rules.portability is not None
            step_aside_if(self._why_not_planned)
            assert self._planned is not None
            request, plan = self._planned
            ladder = ladder_for_balancing(trainer, request, plan, ceiling)
            # These two may step aside on one rank only, so they follow all collective calls.
            rows, settings = rules.portability(self._size)
            rules.require_unobserved_gradients(self._modules)
            at_home = schedule.rows_of(chunks, self._rows(order), self._size)
            return HomePlan(self._stacked, request, plan, at_home, self._call_budget, ladder, settings, rows)

        return balancing.deal_for(describe, self._history) if rules.portability else None

    @property
    def _call_budget(self) -> Budget:
        return Budget(tokens=1) if self._budget is None else self._history.ceiling.applied(self._budget)

    def _run_chunks(self, order: list[int] | None, chunks: list[Chunk], snapshot: retry.Snapshot | None) -> Tensor:
        savings, group = self._history.savings, self._rules.group
        count, results = len(chunks) * (group.size() if group else 1), []
        for number, job in enumerate(self._jobs(order, chunks), start=1):
            with swapped("tally", [] if job.own else [(savings, None)]):  # Its owner counts that work.
                results += [self.passes.train(job, is_last=number == count)] * job.own
                savings.count(merged=len(job.micro_batches) - 1)
        losses = [loss for each in results for loss in each.losses]
        if snapshot is not None and (order is not None or group is not None):
            losses = self.passes.replay([scores for each in results for scores in each.returned], order, snapshot)
        if (scale := next((each.scale for each in results if each.scale is not None), None)) is not None:
            return self.passes.to_log(losses, scale)
        return sum((each.total for each in results[1:]), results[0].total)

    def _jobs(self, order: list[int] | None, chunks: list[Chunk]) -> Iterator[Job]:
        """One at a time, since each may hold a copy of its rows' pictures."""

        def job(span: range) -> Job:
            batches, rows = self._waiting[span.start : span.stop], slice(span.start * size, span.stop * size)
            if order is None:
                plan = self._plan_to_reuse if len(span) == len(self._waiting) else None
                return Job(batches, take(self._stacked, rows) if len(span) > 1 else None, plan=plan)
            merged = take(self._stacked, order[rows])
            return Job(regrouping.in_micro_batches(merged, batches), merged if len(span) > 1 else None)

        size, group = self._size, self._rules.group
        jobs = (job(span) for span, _ in chunks)
        if group is None:
            return jobs
        # Every rank runs TRL's loss on the whole micro-batch, and its gradient reaches the rank's own slice. The
        # slices add up to what the owner would have had, so the engine's mean over ranks is unchanged.
        batches = [batch for each in jobs for batch in each.micro_batches]
        turns = zip(*gathered(batches, group, self._trainer.accelerator.device), strict=True)
        return (Job([each], own=rank == group.rank()) for turn in turns for rank, each in enumerate(turn))

    @property
    def _plan_to_reuse(self) -> Plan | None:
        """For a chunk of all the micro-batches. A loss that we do not know may ask for something else."""
        if self._planned is None or self._planned[0].on_idle_gradient or _flags.current().required_mode:
            return None
        return self._planned[1]

    @functools.cached_property
    def _modules(self) -> Modules:
        inspected = self.inspected.get(self._rules.model)
        return inspected.modules if inspected else Modules(self._trainer.model)

    @property
    def _parameters(self) -> list[nn.Parameter]:
        return self._modules.trained_parameters
