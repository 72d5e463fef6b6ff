"""Tells whose code a trainer runs: a tested release's, other code of TRL's, or the user's."""

import functools
import inspect
import sys
from types import FrameType
from typing import Any

from replacements._model.origin import is_known, package_in, users_part
from replacements._step.protocol import Trainer
from replacements._step_aside import step_aside_if
from replacements._trl.release import SCORING, release_of

LOGPROB_METHODS = ("_get_per_token_logps_and_entropies", "_get_per_token_logps", "_full_logits_logps")
LOSS_METHODS: tuple[str, ...] = ("compute_loss", "_compute_loss", *LOGPROB_METHODS)
LOSS_METHODS += ("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights", "get_sapo_token_loss")
_INHERITED: tuple[str, ...] = ("training_step", "get_batch_samples", "_inner_training_loop", "_run_epoch")
_INHERITED += ("compute_loss_context_manager", "autocast_smart_context_manager")
LOOP_METHODS = (*_INHERITED, "_prepare_inputs")


def users_loss(trainer: Trainer) -> str | None:
    for name, function in _overrides(trainer, LOSS_METHODS):
        if not _is_of_a_trl_subclass(function):
            return _has_its_own(trainer, name)
    helper = trainer._patcher_loss_helpers.replaced()
    return helper and f"TRL's {helper} was replaced"


def untested_loss(trainer: Trainer) -> str | None:
    """TRL's own code, with no fingerprint of ours: a new release's, or one of its experimental subclasses'."""
    for name, function in _overrides(trainer, LOSS_METHODS):
        if _is_of_a_trl_subclass(function) and not _is_tested(function):
            return f"TRL's {_has_its_own(trainer, name)}"
    return why_untested(trainer, *LOSS_METHODS, SCORING)


def unknown_loss(trainer: Trainer) -> str | None:
    return users_loss(trainer) or untested_loss(trainer)


def require_stock(trainer: Trainer, *names: str) -> None:
    """Raises StepAside unless each of these methods, if this release has it, is a tested release's own."""
    step_aside_if(overridden(trainer, *names) or why_untested(trainer, *names))


def overridden(trainer: Trainer, *names: str) -> str | None:
    """Whether any of these methods is not that of TRL's trainer itself."""
    for name, _ in _overrides(trainer, names):
        return _has_its_own(trainer, name)
    return next(filter(None, (_why_not_transformers_below(trainer, it) for it in names if it in _INHERITED)), None)


def why_untested(trainer: Trainer, *names: str) -> str | None:
    unknown = (name for name in names if name in release_of(trainer).unknown)
    return next((f"this TRL has an untested {name}" for name in unknown), None)


def users_caller() -> str | None:
    """The name of the user's function that the running call returns into, before it reaches the trainer's loop."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "replacements._trl.loop":
        if not is_known(package_in(frame.f_globals)):
            return frame.f_code.co_name
        frame = frame.f_back
    return None


def is_defined_in(method: Any, module: str) -> bool:
    """`__module__` would not tell: a wrapper copies it."""
    return bool(getattr(_function(method), "__globals__", {}).get("__name__") == module)


def _overrides(trainer: Trainer, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    stock = trainer._patcher_stock_methods
    present = [(name, getattr(trainer, name)) for name in names if name in stock]
    return [(name, _function(it)) for name, it in present if _function(it) is not _function(stock[name])]


def _has_its_own(trainer: Trainer, name: str) -> str:
    return f"{type(trainer).__name__} has its own {name}"


def _is_of_a_trl_subclass(function: Any) -> bool:
    """Users' methods often have TRL's own profiling decorator."""
    home = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", "")
    return home.startswith("trl.") and users_part(function) is None


@functools.cache
def _is_tested(function: Any) -> bool:
    from patcher.transforms import is_tested_subclass_loss  # It takes a while to load.

    try:
        return is_tested_subclass_loss(inspect.getsource(function))
    except OSError:  # TRL was installed without its source.
        return False


def _why_not_transformers_below(trainer: Trainer, name: str) -> str | None:
    """TRL's method hands on to the next class's, which may be a mixin's or a monkey patch."""
    if name in vars(trainer):
        return _has_its_own(trainer, name)
    for owner in type(trainer).__mro__:
        function = vars(owner).get(name)
        if function is None or function is trainer._patcher_stock_methods.get(name):
            continue
        if not is_defined_in(function, "transformers.trainer"):
            return f"{owner.__name__} has its own {name}"
    return None


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)
