"""The trainer's class decorator. It wraps the methods that the trainer mostly inherits, and cannot be rewritten in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from patcher import _announcements, _flags, _status
from patcher._stack import with_stack_room
from replacements._distributed.agreement import alone
from replacements._model.swap import swapped
from replacements._trl import generation, generation_batch, release, savings, sequence_parallel, window
from replacements._trl.protocol import Trainer
from replacements._trl.release import Release, release_of
from replacements._trl.state import Window, state_of

_LOGPROB_METHODS = ("_full_logits_logps", "_get_per_token_logps_and_entropies", "_get_per_token_logps")


def register(*, like: str, unknown: tuple[str, ...], note: str) -> Callable[[type], type]:
    """It also notes the class's release, and its methods as they now are."""

    def decorate(trainer_class: Any) -> Any:
        known = Release(trainer_class.__name__, like, unknown, note)
        if "training_step" not in vars(trainer_class):  # TRL's own calls `micro_step` itself, once rewritten.
            _wrap(trainer_class, "training_step", window.micro_step)
        wrappers = {"train": _train, "get_batch_samples": _begin, "training_step": _step, "evaluation_loop": _evaluate}
        if rolls_out := next(filter(vars(trainer_class).get, ("_generate", "_generate_and_score_completions")), None):
            wrappers[rolls_out] = generation.rolling_out
        if known.within("<0.17"):
            wrappers["get_train_dataloader"] = generation_batch.train_dataloader
        for name, around in wrappers.items():
            _wrap(trainer_class, name, around)
        trainer_class._patcher_release = known
        scoring = next(filter(None, map(vars(trainer_class).get, _LOGPROB_METHODS)))
        trainer_class._patcher_scoring = staticmethod(inspect.unwrap(scoring))  # Its decorators wrap our scorer too.
        trainer_class._patcher_stock_methods = dict(vars(trainer_class))
        return trainer_class

    return decorate


def _wrap(trainer_class: Any, name: str, around: Callable[..., Any]) -> None:
    """The method becomes `around(trainer, the method that it replaces, *its arguments)`."""
    own = vars(trainer_class).get(name)

    @functools.wraps(getattr(trainer_class, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, own.__get__(self) if own else getattr(super(trainer_class, self), name), *args, **kwargs)

    setattr(trainer_class, name, method)


def _train(trainer: Trainer, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    state.last_inspected = {}
    with _status.recording(state.run), swapped("window", [(state, Window())]):
        interrupted = False
        try:
            result = with_stack_room(train, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            interrupted = True  # The user must not have to wait for a backward pass.
            raise
        finally:
            if alone() and not interrupted:  # Other ranks may not have stopped here.
                window.close(trainer)
    if state.run.steps and _speaks(trainer):
        _announcements.say(_announcements.summary(state.run.status(""), state.run.steps))
    return result


def _begin(trainer: Trainer, get_batch_samples: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer fetches one window's batches at a time, so this is its true length, at an epoch's end too."""
    owed_loss = window.close(trainer)
    result = get_batch_samples(*args, **kwargs)
    if (state := state_of(trainer)).window is not None:
        state.window = Window(len(result[0]), owed_loss=owed_loss, run=trainer.state)
        state.run.begin_step()
    return result


def _step(trainer: Trainer, training_step: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(trainer)
    sequence_parallel.require_if_asked_for(trainer, model)
    with _status.recording(state.run), swapped("in_step", [(state, True)]):
        if state.window is None:
            return training_step(model, *args, **kwargs)
        with savings.counted(trainer), swapped("pictures", [(state, state.window.pictures)]):
            loss = window.around_micro_step(trainer, lambda: training_step(model, *args, **kwargs))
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
    if _speaks(trainer):
        state.announcer.after_step(state.run, release_of(trainer).note, trainer.state.global_step + 1)


def _speaks(trainer: Trainer) -> bool:
    is_silenced = trainer.args.log_level in ("warning", "error", "critical") or _flags.current().leave_trl_untouched
    return bool(trainer.accelerator.is_main_process) and not is_silenced


def _evaluate(trainer: Trainer, evaluation_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with swapped("in_step", [(state_of(trainer), True)]):
        return with_stack_room(evaluation_loop, *args, **kwargs)
