"""A micro-step in which a group works through its ranks' micro-batches together, one after another.

Each has its own backward pass, so only one micro-batch's activations exist at a time, spread over the group. Every
rank runs TRL's loss on the whole micro-batch, and its gradient reaches the rank's own slice. The slices add up to what
the owner would have had, so the engine's mean over ranks is unchanged.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from patcher import _flags, _status
from replacements._engines.agreement import agreed_by_all
from replacements._model.inspected import Inspected
from replacements._model.swap import swapped
from replacements._reporting import savings
from replacements._scoring.eligibility import inspect_for
from replacements._sequence.group import gathered, group_for
from replacements._step_aside import StepAside
from replacements._trainer.loss_terms import require_no_gradient_hooks
from replacements._trainer.window import wrap

_in_step = ContextVar("in_step", default=False)
_in_turn = ContextVar("in_turn", default=False)


def in_step() -> bool:
    """Whether the trainer is in a training step or an evaluation, where all ranks make the same scoring calls."""
    return _in_step.get()


def in_turn() -> bool:
    """Whether all ranks of the group now hold the same micro-batch."""
    return _in_turn.get()


def tracked(trainer_class: Any) -> Any:
    own = vars(trainer_class).get("training_step")

    @functools.wraps(trainer_class.training_step)
    def training_step(self: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inherited = super(trainer_class, self).training_step
        whole = functools.partial(own.__get__(self) if own else inherited, model, inputs, *args, **kwargs)
        if _flags.current().sequence_parallel == 1:
            return whole()
        return _take_turns(self, model, whole, lambda batch: inherited(model, batch, *args, **kwargs))

    trainer_class.training_step = training_step
    for name in ("training_step", "evaluation_loop"):
        wrap(trainer_class, name, _as_a_step)
    return trainer_class


def _as_a_step(trainer: Any, call: Callable[[], Any]) -> Any:
    token = _in_step.set(True)
    try:
        return call()
    finally:
        _in_step.reset(token)


def _take_turns(trainer: Any, model: nn.Module, whole: Callable[[], Tensor], turn: Callable[[Any], Tensor]) -> Tensor:
    """`whole` is TRL's step, which counts and times itself. All turns but the last run inside its `_prepare_inputs`."""
    device = trainer.accelerator.device

    def inspect() -> Inspected:
        inspected = inspect_for(trainer, model, device, {})
        require_no_gradient_hooks(trainer)  # Each would see one slice's part of a gradient.
        return inspected

    try:
        group = group_for(trainer, agreed_by_all(inspect), device)  # Hooks may be on one rank only.
    except StepAside as reason:
        raise _status.broken_promise(str(reason)) from None
    losses: list[Tensor] = []

    def prepare(inputs: Any) -> Any:
        interception.close()
        *earlier, last = gathered(trainer._prepare_inputs(inputs), group, device)
        turns.callback(_in_turn.reset, _in_turn.set(True))
        with swapped("_prepare_inputs", [(trainer, lambda prepared: prepared)]), _accumulating(trainer, model):
            for owner, batch in enumerate(earlier):
                with savings.counted_if(owner == group.rank()):
                    losses.append(turn(batch))
        turns.enter_context(savings.counted_if(len(earlier) == group.rank()))
        return last

    with ExitStack() as interception, ExitStack() as turns:
        interception.enter_context(swapped("_prepare_inputs", [(trainer, prepare)]))
        losses.append(whole())
    return losses[group.rank()]


@contextmanager
def _accumulating(trainer: Any, model: nn.Module) -> Iterator[None]:
    """Only the last turn may end an optimizer step. FSDP reduces in each, or it would keep whole gradients."""
    accelerator = trainer.accelerator
    ends_step, accelerator.sync_gradients = accelerator.sync_gradients, False
    try:
        with model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext():
            yield
    finally:
        accelerator.sync_gradients = ends_step
