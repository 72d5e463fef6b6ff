"""What happens around the methods of the training loop. Each function is handed the method of its name."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from patcher import _announcements, _flags, _status
from patcher._stack import with_stack_room
from replacements._distributed.agreement import is_single_process
from replacements._model.modules import walking_quickly
from replacements._model.swap import swapped
from replacements._step.clock import REST, UPDATE
from replacements._step.protocol import Trainer
from replacements._step.step import Step
from replacements._trl import overrides, recording, release, sequence_parallel
from replacements._trl.micro_steps import around_micro_step
from replacements._trl.release import release_of
from replacements._trl.state import speaks, state_of
from replacements._trl.summary import summary


def train(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    run = state.history.run
    recording.require_writable(trainer)
    step, timing = Step(trainer, state.history, 0), state.history.clock.timing(REST)
    with _status.recording(run), swapped("step", [(state, step)]), _cheap_switches(), timing:
        interrupted = False
        try:
            result = with_stack_room(method, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            interrupted = True  # The user must not have to wait for a backward pass.
            raise
        finally:
            if is_single_process() and not interrupted:  # Other ranks may not have stopped here.
                _close_step(trainer)
            state.inspector.hold_only()
            state.fusion.forget()
    if run.steps and speaks(trainer):
        _announcements.say(summary(trainer))
    return result


def get_batch_samples(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer fetches one optimizer step's batches at a time, so this is its true length, at an epoch's end too."""
    owed_loss = _close_step(trainer)
    result = method(*args, **kwargs)
    if (state := state_of(trainer)).step is not None:
        state.step = Step(trainer, state.history, len(result[0]), owed_loss)
        state.history.run.begin_step()
        state.inspector.hold_only(trainer.model, trainer.ref_model)
        # An old-policy pass and the training passes that are compared with it must run the same way.
        if "fusion" not in _flags.current().disable and release.begins_generation_batch(trainer):
            state.fusion_policy.decide(trainer)
    return result


def training_step(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    clock = state_of(trainer).history.clock
    with clock.timing(clock.phase and UPDATE):
        return _micro_step(trainer, method, *args, **kwargs)


def _micro_step(trainer: Trainer, method: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    history, step = state.history, state.step
    sequence_parallel.require_if_asked_for(trainer, model)
    with _status.recording(history.run), swapped("in_lockstep", [(state, True)]):
        if step is None:
            return method(model, *args, **kwargs)
        with _flags.held(), history.savings.in_micro_step(trainer), recording.watching_batches(trainer):
            loss = around_micro_step(trainer, step, lambda: method(model, *args, **kwargs))
    step.remaining -= 1
    if trainer.accelerator.sync_gradients:
        _end_step(trainer, step)
    if step.owed_loss is not None:
        loss, step.owed_loss = loss + step.owed_loss, None
    if trainer.args.logging_nan_inf_filter and not step.is_waiting:  # transformers is about to wait for it too.
        history.logged_loss.count(trainer, float(loss))
    return loss


def evaluation_loop(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with swapped("in_lockstep", [(state_of(trainer), True)]):
        return with_stack_room(method, *args, **kwargs)


def _cheap_switches() -> AbstractContextManager[None]:
    """TRL switches checkpointing off and on twice for each generation batch, in six walks over all modules."""
    from transformers import PreTrainedModel

    return nullcontext() if "activations" in _flags.current().disable else walking_quickly(PreTrainedModel)


def _end_step(trainer: Trainer, step: Step) -> None:
    state = state_of(trainer)
    run, savings = state.history.run, state.history.savings
    step.pictures.clear()
    is_unasked = savings.total["rows"] == step.rows_before and "head" not in _flags.current().disable
    if is_unasked and overrides.unknown_loss(trainer):
        run.retract(*_flags.SCORING_FEATURES)
        reason = release.rival(trainer) or "the loss does not ask TRL for its scores"
        _status.report_off(reason, *_flags.SCORING_FEATURES)
    run.end_step()
    savings.add_other_ranks(trainer)
    run.ranks, run.imbalance = savings.ranks, savings.imbalance
    saved = savings.by_feature(beside_a_fused_head=release_of(trainer).within(">=1.15"))
    run.saved = {name: words for name, words in saved.items() if run.has_been_on(name)}
    run.why_nothing = savings.why_nothing(run.saved)
    if speaks(trainer):
        state.announcer.after_step(run, release_of(trainer).note, trainer.state.global_step + 1)


def _close_step(trainer: Trainer) -> Tensor | None:
    """Trains what still waits, since stock TRL would have its gradients by now. Gives any loss not yet handed on.

    A stop that was asked for in time needs none of this. A signal handler or an exception can come at any moment.
    """
    state = state_of(trainer)
    if state.step is None or state.step.is_abandoned:
        return None
    if state.step.is_waiting:
        trainer.model.train()  # An evaluation may have come between.
        with swapped("in_lockstep", [(state, True)]), state.history.savings.in_micro_step(trainer):
            state.step.catch_up()
    return state.step.owed_loss
