"""Tells TRL's own methods from a subclass's, or a monkey patch's."""

from typing import Any, TypeVar

from replacements._step_aside import StepAside
from replacements._trainer import window

_Class = TypeVar("_Class", bound=type)

LOSS_METHODS: tuple[str, ...] = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
LOSS_METHODS += ("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights")
STEP_METHODS = ("training_step", "get_batch_samples", "_prepare_inputs")


def register(trainer_class: _Class) -> _Class:
    """Lets the class keep track of its accumulation window, and notes its methods as they now are."""
    window.track(trainer_class)
    trainer_class._patcher_stock_methods = dict(vars(trainer_class))  # type: ignore[attr-defined]
    return trainer_class


def require_stock(trainer: Any, *names: str) -> None:
    """Raises StepAside unless each of these methods, if this release has it, is TRL's own on this trainer."""
    stock = trainer._patcher_stock_methods
    for name in names:
        if name in stock and _function(getattr(trainer, name)) is not _function(stock[name]):
            raise StepAside(f"{type(trainer).__name__} has its own {name}")


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)
