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
from replacements._scoring.schedule import Budget, Chunk
from replacements._step_aside import StepAside, refuse
from replacements._trl import loss_terms, regrouping, sequence_parallel
from replacements._trl.chunk import RunningChunk
from replacements._trl.eligibility import ROUTER_LOSS
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.requests import Arguments, can_redo, make_request, reserve
from replacements._trl.state import MicroBatch, state_of


class _Job(NamedTuple):
    """One backward pass."""

    micro_batches: list[MicroBatch]
    merged: Inputs | None = None
    own: bool = True
    """Under sequence parallelism a rank also works on the micro-batches of the others."""


def report_both_off(reason: str) -> None:
    for feature in ("batching", "merging"):
        features.decide(feature, lambda: refuse(reason))


def train_on(
    trainer: Trainer, model: nn.Module, waiting: list[MicroBatch], step: Callable[[], Tensor], *, may_rearrange: bool
) -> Tensor:
    """The sum of the losses. `step` is transformers' `training_step`."""
    with swapped("inspected", [(state_of(trainer), {} if may_rearrange else None)]):
        work = _Step(trainer, model, waiting, step)
        if may_rearrange:
            work.decide()
        return work.run()


class _Step:
    def __init__(
        self, trainer: Trainer, model: nn.Module, waiting: list[MicroBatch], step: Callable[[], Tensor]
    ) -> None:
        self._trainer, self._model, self._waiting, self._step = trainer, model, waiting, step
        self._state = state_of(trainer)
        self._group = sequence_parallel.group_if_asked_for(trainer)
        self._budget: Budget | None = None
        self._may_regroup = False
        self._modules: Modules | None = None

    def decide(self) -> None:
        """Once for all the micro-batches, and alike on all ranks: TRL's loss gathers its metrics."""
        trainer, self._size = self._trainer, len(self._waiting[0].inputs["prompt_ids"])
        try:
            self._stacked = agreed_by_all(lambda: regrouping.stacked([each.inputs for each in self._waiting]))
            request, self._plan = agreed_by_all(self._planned)
        except StepAside as reason:
            report_both_off(str(reason))
            return
        self._modules = request.inspected.modules

        def regroup() -> bool:
            refuse(self._plan.why_rows_stay)
            if (request.batch.extras.blank or not alone()) and len({bool(row.pictures) for row in self._plan.rows}) > 1:
                raise StepAside("only some rows have pictures, and every call has to reach the vision tower")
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
            restore = regrouping.snapshot(self._trainer)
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
        regroups = self._may_regroup and schedule.regrouping_pays(rows, self._size, policy, budget, largest)
        rows = schedule.by_prompt(rows) if regroups else rows
        chunks = singles
        if self._budget is not None:
            chunks = schedule.chunks(schedule.split(rows, self._size), policy, budget, largest)
        return [row.number for row in rows] if regroups and len(chunks) > 1 else None, chunks

    def _run_chunks(self, order: list[int] | None, chunks: list[Chunk], restore: Callable[[], None]) -> Tensor:
        ends_step = self._trainer.accelerator.sync_gradients
        count = len(chunks) * (self._group.size() if self._group else 1)
        losses, returned = [], []
        for number, job in enumerate(self._jobs(order, chunks), start=1):
            last = number == count
            uncounted = swapped("tally", [] if job.own else [(self._state, None)])  # Its owner counts that work.
            with uncounted, nullcontext() if last else self._accumulating():
                loss, scores = self._backward_pass(job, ends_step and last)
            losses += [loss] * job.own
            returned += scores * job.own
        if order is not None or self._group is not None:
            regrouping.replay_metrics(self._trainer, self._model, self._waiting, returned, order, restore)
        return sum(losses[1:], losses[0])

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
            parts = (slice(at * self._size, (at + 1) * self._size) for at in range(len(span)))
            batches = [
                each._replace(inputs=regrouping.take(merged, own)) for each, own in zip(batches, parts, strict=True)
            ]
            return _Job(batches, merged if len(span) > 1 else None)

        jobs = (job(span) for span, _ in chunks)
        if self._group is None:
            return jobs
        # Every rank runs TRL's loss on the whole micro-batch, and its gradient reaches the rank's own slice. The
        # slices add up to what the owner would have had, so the engine's mean over ranks is unchanged.
        batches, own_rank = [batch for each in jobs for batch in each.micro_batches], self._group.rank()
        turns = zip(*gathered(batches, self._group, self._trainer.accelerator.device), strict=True)
        return (_Job([each], own=rank == own_rank) for turn in turns for rank, each in enumerate(turn))

    def _backward_pass(self, job: _Job, ends_step: bool) -> tuple[Tensor, list[list[tuple[Any, ...]]]]:
        trainer = self._trainer
        # The optimizer tells a gradient of zero from none, and other ranks would wait for this one.
        needs_backward = self._model is not trainer.model or engine_of(self._model).joint_backward
        needs_backward = needs_backward or (ends_step and all(each.grad is None for each in self._parameters))
        chunk = RunningChunk(job.merged, needs_backward)

        def summed_loss(model: nn.Module, _: object, **options: Any) -> Tensor:
            stand_ins.close()
            losses = []
            for each in job.micro_batches:
                chunk.returned.append([])
                with regrouping.as_in_micro_step(trainer, each.step, ends_step and each is job.micro_batches[-1]):
                    losses.append(trainer.compute_loss(model, each.inputs, **options))
            return sum(losses[1:], losses[0])

        with ExitStack() as stand_ins, swapped("chunk", [(self._state, chunk)]):
            # The micro-steps have prepared the inputs, and put the model into training mode.
            stand_ins.enter_context(swapped("train", [(self._model, lambda: None)]))
            stand_ins.enter_context(swapped("_prepare_inputs", [(trainer, lambda inputs: inputs)]))
            stand_ins.enter_context(swapped("compute_loss", [(trainer, summed_loss)]))
            with regrouping.as_in_micro_step(trainer, trainer._step, ends_step):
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
