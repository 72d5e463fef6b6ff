"""Lets micro-batches wait until the last micro-step that their generation batch serves in this optimizer step.

The weights do not move in between, nothing is generated, and nobody looks at the gradients. So it makes no difference
when a micro-batch trains, and the scheduler gets to see them all at once.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed.agreement import agreed_by_all
from replacements._model.modules import Modules
from replacements._model.swap import swapped
from replacements._step_aside import refuse, why_not
from replacements._trl import loss_terms, merging, release, savings
from replacements._trl.overrides import LOOP_METHODS, LOSS_METHODS, require_stock
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.state import MicroBatch, Window, state_of


def micro_step(
    trainer: Trainer, training_step: Callable[..., Tensor], /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Stands for transformers' `training_step`. A micro-step that waits gives a loss of zero, and the last the sum."""
    window = state_of(trainer).window
    if window is None or window.remaining < 1:
        merging.report_both_off("the micro-step ran outside the trainer's own loop")
        window = Window(1, may_wait=False)
    if window.may_wait is None:
        window.modules = Modules(model)
        window.may_wait = _may_wait(trainer, window.modules, window.remaining)
    if not window.may_wait and _flags.current().sequence_parallel == 1:
        return training_step(model, inputs, *args, **kwargs)

    if not window.waiting:  # As `training_step` begins, since generation has to see it.
        window.first_step = trainer._step
        if window.modules is None or not all(module.training for module in window.modules.all):
            model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
    prepared = trainer._prepare_inputs(inputs)
    window.waiting.append(MicroBatch(prepared, trainer._step))
    step = functools.partial(training_step, model, inputs, *args, **kwargs)
    window.catch_up = functools.partial(_train_waiting, trainer, window, model, step)
    if window.may_wait and window.remaining > 1 and _next_micro_step_continues(trainer, prepared):
        return torch.zeros((), device=trainer.args.device)
    return window.catch_up()


def _train_waiting(trainer: Trainer, window: Window, model: nn.Module, step: Callable[[], Tensor]) -> Tensor:
    waiting, window.waiting, window.catch_up = window.waiting, [], None
    with ExitStack() as on_failure:
        if len(waiting) > 1:  # Another call of `train` carries on from `_step`, and must not pass over any of them.
            on_failure.callback(setattr, trainer, "_step", window.first_step)
        loss = merging.train_on(trainer, model, waiting, step, may_rearrange=bool(window.may_wait))
        on_failure.pop_all()
    return loss


def close(trainer: Trainer) -> Tensor | None:
    """Trains what still waits, since stock TRL would have its gradients by now. Gives any loss not yet handed on.

    A stop that was asked for in time needs none of this. A signal handler or an exception can come at any moment.
    """
    state = state_of(trainer)
    window = state.window
    if window is None or window.run is not trainer.state:  # A loop that starts again drops all gradients.
        return None
    if window.catch_up is None:
        return window.owed_loss
    trainer.model.train()  # An evaluation may have come between.
    with swapped("in_step", [(state, True)]), savings.counted(trainer):
        return window.catch_up()


def _next_micro_step_continues(trainer: Trainer, prepared: Inputs) -> bool:
    """Whether it is sure to come, before the optimizer steps, and to be served from the same generation batch."""
    if trainer.accelerator.sync_gradients or trainer.control.should_epoch_stop or trainer.control.should_training_stop:
        return False
    last = trainer._buffered_inputs[-release.micro_batch_stride(trainer) :]
    return trainer.model.training and not any(prepared is each for each in last)


def _may_wait(trainer: Trainer, modules: Modules, micro_steps: int) -> bool:
    def check() -> None:
        refuse(_flags.needs("merging") if "head" in disabled else None)
        require_stock(trainer, *LOSS_METHODS, *LOOP_METHODS)
        if release.release_of(trainer).within("<0.17"):
            refuse("TRL 0.16 generates in every micro-step, and its loss is a mean over each micro-batch")
        if micro_steps > 1:
            loss_terms.require_unobserved_gradients(trainer, modules)
            refuse("DDP's static graph expects every backward pass" if static_graph else None)
            refuse("this accelerate lets DeepSpeed count the micro-steps" if _engine_counts(trainer) else None)

    static_graph = getattr(trainer.model_wrapped, "static_graph", False)
    disabled = _flags.current().disable
    reason = _status.SWITCHED_OFF if disabled >= {"batching", "merging"} else why_not(lambda: agreed_by_all(check))
    if reason:
        merging.report_both_off(reason)
    return reason is None


def _engine_counts(trainer: Trainer) -> bool:
    """Older releases of accelerate do not tell DeepSpeed when to step, so it steps after so many backward passes."""
    engine = getattr(trainer.accelerator, "deepspeed_engine_wrapped", None)
    return engine is not None and "sync_gradients" not in inspect.signature(engine.backward).parameters
