"""Trains on the micro-batches that have waited: plans chunks of them, and gives each chunk one backward pass.

transformers' own `training_step` runs once for each chunk, with a `compute_loss` that sums the trainer's own over the
chunk's micro-batches. So an engine sees ordinary forward and backward passes, and the loss its usual micro-batches.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from patcher import _flags
from replacements._distributed.agreement import agreed_by_all, alone, largest
from replacements._distributed.engine import engine_of
from replacements._distributed.ulysses import gathered
from replacements._model.modules import Modules
from replacements._model.swap import swapped
from replacements._scoring import extras, features, schedule
from replacements._scoring.features import Plan
from replacements._scoring.request import Request
from replacements._scoring.sampling_masks import SAMPLING_MASK
from replacements._scoring.schedule import Budget, Chunk, Row
from replacements._step_aside import StepAside, refuse
from replacements._trl import loss_terms, regrouping, savings, sequence_parallel, snapshots, two_passes
from replacements._trl.chunk import RunningChunk
from replacements._trl.eligibility import ROUTER_LOSS
from replacements._trl.grouping_check import why_grouping_matters
from replacements._trl.loss_watch import Contradicted
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.requests import Arguments, can_redo, make_request, reserve
from replacements._trl.state import MicroBatch, state_of

_Trained = tuple[Tensor, list[list[tuple[Any, ...]]]]
"""A backward pass's loss, and what the logprob method gave each of its micro-batches."""


class Calls(NamedTuple):
    model: nn.Module
    step: Callable[[], Tensor]
    """transformers' `training_step`."""
    num_items_in_batch: Any


class _Job(NamedTuple):
    """One backward pass."""

    micro_batches: list[MicroBatch]
    merged: Inputs | None = None
    own: bool = True
    """Under sequence parallelism a rank also works on the micro-batches of the others."""
    groups: list[list[int]] | None = None
    """The rows of each model call, if they are scored in two passes."""


def report_both_off(reason: str) -> None:
    for feature in ("batching", "merging"):
        features.decide(feature, lambda: refuse(reason))


def train_on(trainer: Trainer, calls: Calls, waiting: list[MicroBatch], *, may_rearrange: bool) -> Tensor:
    """The sum of the losses."""
    state = state_of(trainer)
    work = _Step(trainer, calls, regrouping.with_what_has_changed(trainer, waiting))
    # The user's loss may change the model, as with a hook, so each of its calls inspects that anew. Those calls have
    # the last word, and the plan can go by the one before.
    model_stays = not (state.watch and state.watch.is_the_users)
    inspected = {} if model_stays else dict(state.last_inspected)
    if may_rearrange:
        with swapped("inspected", [(state, inspected)]):
            work.decide()
    with swapped("inspected", [(state, inspected if may_rearrange and model_stays else None)]):
        return work.run()


class _Step:
    def __init__(self, trainer: Trainer, calls: Calls, waiting: list[MicroBatch]) -> None:
        self._trainer, self._waiting, self._state = trainer, waiting, state_of(trainer)
        self._model, self._step, self._num_items = calls
        self._is_the_users_loss = bool(self._state.watch and self._state.watch.is_the_users)
        self._group = sequence_parallel.group_if_asked_for(trainer)
        self._budget: Budget | None = None
        self._may_regroup = False
        self._modules: Modules | None = None
        self._knew_of_padding = bool(self._state.observed.reads_padding)

    def decide(self) -> None:
        """Once for all the micro-batches, and alike on all ranks: TRL's loss gathers its metrics."""
        trainer, self._size = self._trainer, len(self._waiting[0].inputs["prompt_ids"])
        try:
            self._stacked = agreed_by_all(lambda: regrouping.stacked(self._inputs))
            request, self._plan = agreed_by_all(self._planned)
        except StepAside as reason:
            report_both_off(str(reason))
            return
        self._modules = request.inspected.modules
        if self._state.watch:  # The loss may ask for something else than was planned for.
            self._state.run.retract(*_flags.ROW_FEATURES)

        def regroup() -> bool:
            refuse(self._plan.why_rows_stay)
            if (request.batch.extras.blank or not alone()) and len({bool(row.pictures) for row in self._plan.rows}) > 1:
                raise StepAside("only some rows have pictures, and every call has to reach the vision tower")
            if self._is_the_users_loss:
                two_passes.require_possible(request)
            else:
                loss_terms.require_free_grouping(trainer, self._size)
            return True

        def merge() -> Budget:
            return features.merging_budget(request, self._plan, lambda: reserve(trainer))

        self._may_regroup = bool(features.decide("batching", lambda: agreed_by_all(regroup)))
        self._budget = features.decide("merging", lambda: agreed_by_all(merge))

    def _planned(self) -> tuple[Request, Plan]:
        optional = {name: self._stacked.get(name) for name in (*extras.KNOWN, SAMPLING_MASK)}
        optional[ROUTER_LOSS] = getattr(self._trainer, "aux_loss_enabled", False)
        arguments = Arguments.of(self._model, self._stacked, self._size, optional)
        try:
            request = make_request(self._trainer, arguments, self._stacked)._replace(group=self._group)
            return request, features.make_plan(request)
        except StepAside:  # The scoring call will meet this reason again, and report it under `head`.
            raise StepAside(_flags.needs("merging")) from None

    def run(self) -> Tensor:
        redo = can_redo(self._trainer)
        while True:
            order, chunks = self._arrange()
            is_unknown = self._state.watch is not None and len(self._waiting) > 1
            trainer = self._trainer
            restore = snapshots.of_everything(trainer, self._inputs) if is_unknown else snapshots.of_attributes(trainer)
            with self._own_gradients(redo and len(chunks) < len(self._waiting)) as drop_gradients:
                attempt = functools.partial(self._run_chunks, order, chunks, restore)
                if (loss := self._state.ceiling.attempt(attempt, chunks, can_redo=redo)) is not None:
                    return loss
                drop_gradients()
            if self._state.pictures:
                self._state.pictures.clear()
            restore()

    def _arrange(self) -> tuple[list[int] | None, list[Chunk]]:
        """The chunks, and the new order of the rows if they are regrouped. They are not if all fit into one chunk."""
        count = len(self._waiting)
        singles = [Chunk(range(number, number + 1), 0) for number in range(count)]
        if count == 1 or (self._budget is None and not self._may_regroup):
            return None, singles
        rows, policy = self._plan.rows, self._plan.policy
        budget = Budget(tokens=1) if self._budget is None else self._state.ceiling.applied(self._budget)

        def chunks_of(rows: list[Row]) -> list[Chunk]:
            if self._budget is None:
                return singles
            return schedule.chunks(schedule.split(rows, self._size), policy, budget, largest)

        twice = self._is_the_users_loss
        is_too_early = twice and not self._state.observed.has_watched  # The loss may need the scores' graph.
        if (
            self._may_regroup
            and not is_too_early
            and schedule.regrouping_pays(rows, self._size, policy, budget, largest, twice=twice)
        ):
            regrouped = schedule.by_prompt(rows)
            order, chunks = [row.number for row in regrouped], chunks_of(regrouped)
            if len(chunks) == 1:
                return None, chunks
            if self._passes_the_grouping_check(order):
                runs = [schedule.prompt_runs(each, self._size, chunks) for each in (rows, regrouped)]
                savings.count(self._trainer, gathered=max(runs[0] - runs[1], 0))
                return order, chunks
        return None, chunks_of(rows)

    def _passes_the_grouping_check(self, order: list[int]) -> bool:
        if self._state.watch is None or self._is_the_users_loss:
            return True
        self._state.run.retract("batching")
        reason = why_grouping_matters(self._trainer, self._loss, self._waiting, self._stacked, order)
        features.decide("batching", lambda: refuse(reason))
        self._may_regroup = reason is None
        return self._may_regroup

    def _loss(self, inputs: Inputs) -> Tensor:
        return self._trainer.compute_loss(self._model, inputs, num_items_in_batch=self._num_items)

    @property
    def _inputs(self) -> list[Inputs]:
        return [each.inputs for each in self._waiting]

    def _run_chunks(self, order: list[int] | None, chunks: list[Chunk], restore: Callable[[], None]) -> Tensor:
        ends_step = self._trainer.accelerator.sync_gradients
        jobs, count = self._jobs(order, chunks), len(chunks) * (self._group.size() if self._group else 1)
        if order is not None and self._is_the_users_loss:
            groups = [order[span.start * self._size : span.stop * self._size] for span, _ in chunks]
            jobs, count, order = iter([_Job(self._waiting, self._stacked, groups=groups)]), 1, None
        losses, returned = [], []
        for number, job in enumerate(jobs, start=1):
            with swapped("tally", [] if job.own else [(self._state, None)]):  # Its owner counts that work.
                for loss, scores in self._trained(job, ends_step, last=number == count):
                    losses += [loss] * job.own
                    returned += scores * job.own
        if order is not None or self._group is not None:
            streams = snapshots.of_random_streams(self._trainer)
            regrouping.replay_metrics(self._trainer, self._loss, self._waiting, returned, order, restore)
            streams()
        return sum(losses[1:], losses[0])

    def _trained(self, job: _Job, ends_step: bool, *, last: bool) -> list[_Trained]:
        """One backward pass, or one for each micro-batch if the loss has turned out not to allow that."""
        if self._has_to_be_split(job):
            *earlier, final = (_Job([each]) for each in job.micro_batches)
            results = [result for each in earlier for result in self._trained(each, ends_step, last=False)]
            return results + self._trained(final, ends_step, last=last)
        passes = two_passes.TwoPasses(self._trainer, self._stacked, job.groups) if job.groups else None
        try:
            with nullcontext() if last and not passes else self._accumulating():
                result = self._backward_pass(job, ends_step and last, passes)
        except Contradicted:
            result = None
        if result is None:  # Out here, the traceback no longer holds the first attempt's graph.
            return self._trained(job, ends_step, last=last)
        if passes:
            passes.second(self._accumulating)
        if rest := job.micro_batches[len(result[1]) :]:  # The first loss has shown that it cannot have company.
            return [result, *self._trained(job._replace(micro_batches=rest), ends_step, last=last)]
        savings.count(self._trainer, merged=len(job.micro_batches) - (len(job.groups) if job.groups else 1))
        return [result]

    def _has_to_be_split(self, job: _Job) -> bool:
        """Whether the loss has contradicted what this job was planned for."""
        observed = self._state.observed
        if job.merged is None:
            return False
        if reason := _flags.needs("merging") if observed.other_scoring else observed.unmergeable:
            self._state.run.retract("batching", "merging")
            report_both_off(reason)
            return True
        if self._knew_of_padding or not observed.reads_padding:
            return False
        padded = sum(job.merged[name].numel() for name in ("prompt_ids", "completion_ids"))
        fits = self._budget is not None and padded <= self._state.ceiling.applied(self._budget).tokens
        return bool(largest([not fits or bool(job.groups) or "pixel_values" in job.merged])[0])

    def _jobs(self, order: list[int] | None, chunks: list[Chunk]) -> Iterator[_Job]:
        """One at a time, since each may hold a copy of its rows' pictures."""

        def job(span: range) -> _Job:
            batches, rows = (
                self._waiting[span.start : span.stop],
                slice(span.start * self._size, span.stop * self._size),
            )
            if order is None:
                return _Job(batches, regrouping.take(self._stacked, rows) if len(span) > 1 else None)
            merged = regrouping.take(self._stacked, order[rows])
            return _Job(regrouping.in_micro_batches(merged, batches), merged if len(span) > 1 else None)

        jobs = (job(span) for span, _ in chunks)
        if self._group is None:
            return jobs
        # Every rank runs TRL's loss on the whole micro-batch, and its gradient reaches the rank's own slice. The
        # slices add up to what the owner would have had, so the engine's mean over ranks is unchanged.
        batches, own_rank = [batch for each in jobs for batch in each.micro_batches], self._group.rank()
        turns = zip(*gathered(batches, self._group, self._trainer.accelerator.device), strict=True)
        return (_Job([each], own=rank == own_rank) for turn in turns for rank, each in enumerate(turn))

    def _backward_pass(self, job: _Job, ends_step: bool, passes: two_passes.TwoPasses | None) -> _Trained:
        trainer = self._trainer
        # The optimizer tells a gradient of zero from none, and other ranks would wait for this one.
        needs_backward = self._model is not trainer.model or engine_of(self._model).joint_backward
        needs_backward = needs_backward or (ends_step and all(each.grad is None for each in self._parameters))
        chunk, watch = RunningChunk(job.merged, needs_backward), self._state.watch
        chunk.prepare = passes.first if passes else None

        def own_loss(each: MicroBatch, model: nn.Module, options: dict[str, Any]) -> Tensor:
            chunk.running = dict(each.inputs)
            chunk.returned.append([])
            with regrouping.as_in_micro_step(trainer, each.attributes, ends_step and each is job.micro_batches[-1]):
                return trainer.compute_loss(model, each.inputs, **options)

        def summed_loss(model: nn.Module, _: object, **options: Any) -> Tensor:
            stand_ins.close()
            losses = [(each.inputs, functools.partial(own_loss, each, model, options)) for each in job.micro_batches]
            if watch:
                total, count = watch.run(losses)
                trainer.accelerator.sync_gradients &= count == len(losses)  # DeepSpeed would step the optimizer.
                return total
            first, *others = (loss() for _, loss in losses)
            return sum(others, first)

        with ExitStack() as stand_ins, swapped("chunk", [(self._state, chunk)]):
            # The micro-steps have prepared the inputs, and put the model into training mode.
            stand_ins.enter_context(swapped("train", [(self._model, lambda: None)]))
            stand_ins.enter_context(swapped("_prepare_inputs", [(trainer, lambda inputs: inputs)]))
            stand_ins.enter_context(swapped("compute_loss", [(trainer, summed_loss)]))
            with regrouping.as_in_micro_step(trainer, {}, ends_step):
                return self._step(), chunk.returned

    def _accumulating(self) -> AbstractContextManager[None]:
        """Holds back the reduction of gradients, where the trainer's loop would for an earlier micro-step."""
        accelerator = self._trainer.accelerator
        every_pass = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or len(self._waiting) == 1
        # Under DDP we hold back regardless: reducing early saves no memory there, and changes no gradient.
        hold = not (every_pass or self._trainer.is_deepspeed_enabled) or isinstance(
            self._model, DistributedDataParallel
        )
        return accelerator.no_sync(self._model) if hold and accelerator.sync_gradients else nullcontext()

    @functools.cached_property
    def _parameters(self) -> list[nn.Parameter]:
        return (self._modules or Modules(self._trainer.model)).trained_parameters

    @contextmanager
    def _own_gradients(self, needed: bool) -> Iterator[Callable[[], None]]:
        """Sets aside the gradients of earlier generation batches. Gives a function that drops the new ones."""
        parameters = self._parameters if needed else []
        earlier = {each: each.grad for each in parameters if each.grad is not None}

        def drop() -> None:
            for parameter in parameters:
                parameter.grad = None

        drop()
        try:
            yield drop
        finally:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
