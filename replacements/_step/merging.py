"""Trains on the micro-batches that have waited: plans chunks of them, and gives each chunk one backward pass.

transformers' own `training_step` runs once for each chunk, with a `compute_loss` that sums the trainer's own over the
chunk's micro-batches. So an engine sees ordinary forward and backward passes, and the loss its usual micro-batches.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from patcher import _flags, _status
from replacements._distributed.agreement import agreed_by_all, all_reduce_max
from replacements._distributed.engine import engine_of
from replacements._distributed.ulysses import gathered
from replacements._layouts.towers import PictureMemory
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules
from replacements._model.random_streams import RandomStreams
from replacements._model.swap import swapped
from replacements._scoring import features, schedule
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._scoring.schedule import Budget, Chunk, Row
from replacements._step import regrouping, retry
from replacements._step.budget import merging_budget
from replacements._step.chunk import Returned, RunningChunk
from replacements._step.history import History
from replacements._step.loss_check import Unmergeable, watch_loss
from replacements._step.parameter_watch import ParameterWatch
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import MicroBatch
from replacements._step.savings import train_metrics
from replacements._step_aside import StepAside, require, step_aside_if


class Rules(NamedTuple):
    """What only the trainer's release and class can tell."""

    model: nn.Module
    training_step: Callable[[], Tensor]
    """transformers' own."""
    num_items_in_batch: Any
    plan: Callable[[Inputs, int], tuple[Request, Plan]]
    """For the scoring call that the loss would make on these rows, in micro-batches of that size."""
    require_free_grouping: Callable[[int], None]
    unknown_loss: str | None
    group: dist.ProcessGroup | None
    """Under sequence parallelism, the ranks that share out each row."""


class _Job(NamedTuple):
    """One backward pass."""

    micro_batches: list[MicroBatch]
    merged: Inputs | None = None
    own: bool = True
    """Under sequence parallelism a rank also works on the micro-batches of the others."""


class _Trained(NamedTuple):
    total: Tensor
    """What transformers' `training_step` returned."""
    scale: Tensor | None
    """Set if a loss was not finite: the factor that it applies to a loss."""
    losses: list[Tensor]
    returned: list[Returned]


def report_both_off(reason: str) -> None:
    for feature in ("batching", "merging"):
        features.decide(feature, lambda: step_aside_if(reason))


class Merger:
    def __init__(
        self, trainer: Trainer, history: History, rules: Rules, waiting: list[MicroBatch], pictures: PictureMemory
    ) -> None:
        self._trainer, self._history, self._rules, self._pictures = trainer, history, rules, pictures
        self._waiting = regrouping.with_what_has_changed(trainer, waiting)
        self._size = len(waiting[0].inputs.get("prompt_ids", ()))
        self._budget: Budget | None = None
        self._may_regroup = self._is_merged = False
        self._watch: ParameterWatch | None = None
        self.inspected: dict[nn.Module, Inspected] = {}
        """Each model is inspected once for all the micro-batches."""
        self._planned: tuple[Request, Plan] | None = None
        """For all their rows."""
        self.chunk: RunningChunk | None = None
        self.replayed: Returned | None = None
        """What the logprob method is to return, call by call, in place of running the model."""

    def train(self, *, may_rearrange: bool) -> Tensor:
        """The sum of the losses."""
        if may_rearrange:
            self._decide()
        trainer, history, can_redo = self._trainer, self._history, retry.can_redo(self._trainer)
        work_before = dict(history.savings.tally or {})
        while True:
            order, chunks = self._arrange()
            self._is_merged = len(chunks) < len(self._waiting)
            if not (self._is_merged or order or self._rules.group):
                return self._run_chunks(order, chunks, None)
            editable = [each.inputs for each in self._waiting] if self._rules.unknown_loss else []
            snapshot = retry.Snapshot(trainer, editable)
            with retry.own_gradients(self._parameters if can_redo and self._is_merged else []) as drop_gradients:
                attempt = functools.partial(self._run_chunks, order, chunks, snapshot)
                with suppress(Unmergeable):
                    if (loss := history.ceiling.attempt(attempt, chunks, can_redo=can_redo)) is not None:
                        return loss
                if not can_redo:
                    raise _status.FallbackError(f"{history.why_not_merged}. Set PATCHER_DISABLE=merging,batching")
                drop_gradients()
            self._pictures.clear()
            snapshot.restore()
            history.savings.go_back_to(work_before)

    def unwatched(self) -> AbstractContextManager[None]:
        """For our scorer, inside a loss that is being watched."""
        return self._watch.paused() if self._watch else nullcontext()

    def note(self, deed: str) -> None:
        """The loss does something that merging cannot serve."""
        if self._rules.unknown_loss and not self._history.why_not_merged:
            self._history.why_not_merged = f"{self._rules.unknown_loss}, which {deed}"
            self._history.run.retract("batching", "merging")
            report_both_off(self._history.why_not_merged)

    def _decide(self) -> None:
        """Once for all the micro-batches, and alike on all ranks: TRL's loss gathers its metrics."""
        trainer, rules, history = self._trainer, self._rules, self._history

        def stack() -> Inputs:
            step_aside_if(history.why_not_merged)
            return regrouping.stacked([each.inputs for each in self._waiting])

        def regroup() -> bool:
            step_aside_if(plan.why_not_regrouped)
            if request.batch.extras.blank or trainer.accelerator.num_processes > 1:
                is_uniform = len({bool(row.pictures) for row in plan.rows}) == 1
                require(is_uniform, "only some rows have pictures, and every call has to reach the vision tower")
            rules.require_free_grouping(self._size)
            return True

        def merge() -> Budget:
            budget = merging_budget(trainer, request, plan)
            if rules.unknown_loss and not (retry.can_redo(trainer) or history.run.steps):
                raise StepAside(f"{rules.unknown_loss}, which is watched for a step first")
            return budget

        try:
            self._stacked = agreed_by_all(stack)
            request, plan = self._planned = agreed_by_all(lambda: rules.plan(self._stacked, self._size))
        except StepAside as reason:
            report_both_off(str(reason))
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
        rows, policy = self._planned[1].rows, self._planned[1].policy
        budget = Budget(tokens=1) if self._budget is None else self._history.ceiling.applied(self._budget)

        def chunks_of(rows: list[Row]) -> list[Chunk]:
            if self._budget is None:
                return singles
            return schedule.chunks(schedule.split(rows, self._size), policy, budget, all_reduce_max)

        if not (self._may_regroup and schedule.regrouping_pays(rows, self._size, policy, budget, all_reduce_max)):
            return None, chunks_of(rows)
        regrouped = schedule.by_prompt(rows)
        chunks = chunks_of(regrouped)
        if len(chunks) == 1:
            return None, chunks
        runs = [schedule.prompt_runs(each, self._size, chunks) for each in (rows, regrouped)]
        self._history.savings.count(gathered=max(runs[0] - runs[1], 0))
        return [row.number for row in regrouped], chunks

    def _run_chunks(self, order: list[int] | None, chunks: list[Chunk], snapshot: retry.Snapshot | None) -> Tensor:
        trainer, savings, group = self._trainer, self._history.savings, self._rules.group
        ends_step, count = trainer.accelerator.sync_gradients, len(chunks) * (group.size() if group else 1)
        results = []
        for number, job in enumerate(self._jobs(order, chunks), start=1):
            with (
                swapped("tally", [] if job.own else [(savings, None)]),  # Its owner counts that work.
                nullcontext() if number == count else self._accumulating(),
            ):
                results += [self._backward_pass(job, ends_step and number == count)] * job.own
                savings.count(merged=len(job.micro_batches) - 1)
        losses = [loss for each in results for loss in each.losses]
        if snapshot is not None and (order is not None or group is not None):
            losses = self._replay([scores for each in results for scores in each.returned], order, snapshot)
        total = sum((each.total for each in results[1:]), results[0].total)
        if (scale := next((each.scale for each in results if each.scale is not None), None)) is None:
            return total
        scaled = [float(scale) * float(loss) for loss in losses]
        return torch.full_like(total, self._history.logged_loss.increase_by(trainer, scaled))

    def _jobs(self, order: list[int] | None, chunks: list[Chunk]) -> Iterator[_Job]:
        """One at a time, since each may hold a copy of its rows' pictures."""

        def job(span: range) -> _Job:
            batches, rows = self._waiting[span.start : span.stop], slice(span.start * size, span.stop * size)
            if order is None:
                return _Job(batches, regrouping.take(self._stacked, rows) if len(span) > 1 else None)
            merged = regrouping.take(self._stacked, order[rows])
            return _Job(regrouping.in_micro_batches(merged, batches), merged if len(span) > 1 else None)

        size, group = self._size, self._rules.group
        jobs = (job(span) for span, _ in chunks)
        if group is None:
            return jobs
        # Every rank runs TRL's loss on the whole micro-batch, and its gradient reaches the rank's own slice. The
        # slices add up to what the owner would have had, so the engine's mean over ranks is unchanged.
        batches = [batch for each in jobs for batch in each.micro_batches]
        turns = zip(*gathered(batches, group, self._trainer.accelerator.device), strict=True)
        return (_Job([each], own=rank == group.rank()) for turn in turns for rank, each in enumerate(turn))

    def _backward_pass(self, job: _Job, ends_step: bool) -> _Trained:
        trainer, model = self._trainer, self._rules.model
        # The optimizer tells a gradient of zero from none, and other ranks would wait for this one.
        needs_backward = model is not trainer.model or engine_of(model).joint_backward
        needs_backward = needs_backward or (ends_step and all(each.grad is None for each in self._parameters))
        chunk, losses = RunningChunk(job.merged, needs_backward), list[Tensor]()
        if self._planned and len(job.micro_batches) == len(self._waiting) and not _flags.current().required_mode:
            request, plan = self._planned
            if not request.on_idle_gradient:  # A loss that we do not know may ask for something else.
                chunk.plan = plan._replace(policy=plan.policy._replace(needs_backward=needs_backward))
        is_finite = True

        def summed_loss(model: nn.Module, _: object, **options: Any) -> Tensor:
            nonlocal is_finite
            stand_ins.close()
            for each in job.micro_batches:
                is_last = ends_step and each is job.micro_batches[-1]
                with regrouping.as_in_micro_step(trainer, each.attributes, is_last):
                    losses.append(self._loss(model, chunk, each.inputs, options))
            total = sum(losses[1:], losses[0])
            is_finite = len(self._waiting) == 1 or not trainer.args.logging_nan_inf_filter or bool(total.isfinite())
            if not is_finite:  # With the value 1 and the same gradient, it comes back as the factor on a loss.
                total = total.clone()
                total.detach().fill_(1)
            return total

        with ExitStack() as stand_ins, swapped("chunk", [(self, chunk)]):
            # The micro-steps have prepared the inputs, and put the model into training mode.
            stand_ins.enter_context(swapped("train", [(model, lambda: None)]))
            stand_ins.enter_context(swapped("_prepare_inputs", [(trainer, lambda inputs: inputs)]))
            stand_ins.enter_context(swapped("compute_loss", [(trainer, summed_loss)]))
            with regrouping.as_in_micro_step(trainer, {}, ends_step):
                total = self._rules.training_step()
        return _Trained(total, None if is_finite else total, [each.detach() for each in losses], chunk.returned)

    def _loss(self, model: nn.Module, chunk: RunningChunk, inputs: Inputs, options: dict[str, Any]) -> Tensor:
        if self._rules.unknown_loss is None:
            chunk.begin(inputs)
            return self._trainer.compute_loss(model, inputs, **options)
        # Micro-batches are views of one tensor, and share its version counter. With a counter of its own, an edit in
        # place to one does not make autograd refuse the graph of another.
        inputs.update({name: it.data for name, it in inputs.items() if regrouping.is_plain_rows(it)})
        chunk.begin(inputs)
        with watch_loss(self.note, is_merged=self._is_merged) as watch, swapped("_watch", [(self, watch)]):
            return self._trainer.compute_loss(model, inputs, **options)

    def _replay(self, returned: list[Returned], order: list[int] | None, snapshot: retry.Snapshot) -> list[Tensor]:
        """Runs TRL's loss again, on its own micro-batches and the scores that they got. No model runs.

        Most of its metrics are means of micro-batch means, so those of the regrouped micro-batches are thrown away.
        """
        trainer, losses = self._trainer, []
        metrics, streams = train_metrics(trainer), RandomStreams(trainer.accelerator.device)
        logged = {name: list(values) for name, values in metrics.items()}
        snapshot.restore()
        restored, ends_step = {name: len(it) for name, it in metrics.items()}, trainer.accelerator.sync_gradients
        for each, scores in zip(self._waiting, regrouping.in_trls_order(returned, order, self._waiting), strict=True):
            is_last = ends_step and each is self._waiting[-1]
            with swapped("replayed", [(self, scores)]), regrouping.as_in_micro_step(trainer, each.attributes, is_last):
                items = self._rules.num_items_in_batch
                losses.append(trainer.compute_loss(self._rules.model, each.inputs, num_items_in_batch=items))
        # What the loss has not logged again came from elsewhere, such as a hook in the model.
        metrics.update({name: it for name, it in logged.items() if len(metrics.get(name, ())) == restored.get(name, 0)})
        streams.restore()
        return losses

    def _accumulating(self) -> AbstractContextManager[None]:
        """Holds back the reduction of gradients, where the trainer's loop would for an earlier micro-step."""
        accelerator, model = self._trainer.accelerator, self._rules.model
        every_pass = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or len(self._waiting) == 1
        # Under DDP we hold back regardless: reducing early saves no memory there, and changes no gradient.
        hold = not (every_pass or self._trainer.is_deepspeed_enabled) or isinstance(model, DistributedDataParallel)
        return accelerator.no_sync(model) if hold and accelerator.sync_gradients else nullcontext()

    @functools.cached_property
    def _parameters(self) -> list[nn.Parameter]:
        modules = self._planned[0].inspected.modules if self._planned else Modules(self._trainer.model)
        return modules.trained_parameters
