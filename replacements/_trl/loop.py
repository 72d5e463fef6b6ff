"""What happens around the methods of the training loop. Each function is handed the method of its name."""

from collections.abc import Callable
from typing import Any

from patcher import _announcements, _flags, _status
from patcher._stack import with_stack_room
from replacements._distributed.agreement import alone
from replacements._model.swap import swapped
from replacements._trl import release, savings, sequence_parallel, window
from replacements._trl.protocol import Trainer
from replacements._trl.release import release_of
from replacements._trl.state import Window, state_of


def train(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    state.last_inspected = {}
    with _status.recording(state.run), swapped("window", [(state, Window())]):
        interrupted = False
        try:
            result = with_stack_room(method, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            interrupted = True  # The user must not have to wait for a backward pass.
            raise
        finally:
            if alone() and not interrupted:  # Other ranks may not have stopped here.
                window.close(trainer)
    if state.run.steps and speaks(trainer):
        _announcements.say(_announcements.summary(state.run.status(""), state.run.steps))
    return result


def get_batch_samples(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer fetches one window's batches at a time, so this is its true length, at an epoch's end too."""
    owed_loss = window.close(trainer)
    result = method(*args, **kwargs)
    if (state := state_of(trainer)).window is not None:
        state.window = Window(len(result[0]), owed_loss=owed_loss, run=trainer.state)
        state.run.begin_step()
    return result


def training_step(trainer: Trainer, method: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    sequence_parallel.require_if_asked_for(trainer, model)
    with _status.recording(state.run), swapped("in_step", [(state, True)]):
        if state.window is None:
            return method(model, *args, **kwargs)
        with savings.counted(trainer), swapped("pictures", [(state, state.window.pictures)]):
            loss = window.around_micro_step(trainer, lambda: method(model, *args, **kwargs))
    state.window.remaining -= 1
    if trainer.accelerator.sync_gradients:
        state.window.pictures.clear()
        _end_step(trainer)
    if state.window.owed_loss is not None:
        loss, state.window.owed_loss = loss + state.window.owed_loss, None
    return loss


def _end_step(trainer: Trainer) -> None:
    state = state_of(trainer)
    if state.total["rows"] == state.rows_before_the_step and state.window and state.window.watch:
        state.run.retract(*_flags.SCORING_FEATURES)
        _status.report_off(
            release.rival(trainer) or "the loss does not ask TRL for its scores", *_flags.SCORING_FEATURES
        )
    state.rows_before_the_step = state.total["rows"]
    state.run.end_step()
    state.run.saved = savings.by_feature(trainer)
    if speaks(trainer):
        state.announcer.after_step(state.run, release_of(trainer).note, trainer.state.global_step + 1)


def speaks(trainer: Trainer) -> bool:
    is_silenced = trainer.args.log_level in ("warning", "error", "critical") or _flags.current().leave_trl_untouched
    return bool(trainer.accelerator.is_main_process) and not is_silenced


def evaluation_loop(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with swapped("in_step", [(state_of(trainer), True)]):
        return with_stack_room(method, *args, **kwargs)
