"""Tells TRL's own methods from a subclass's, or a monkey patch's."""

from collections.abc import Callable
from typing import Any, TypeVar

from replacements._step_aside import StepAside
from replacements._trainer import generation_batch, window
from replacements._trainer.release import Release, release_of

_Class = TypeVar("_Class", bound=type)

LOSS_METHODS: tuple[str, ...] = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
LOSS_METHODS += ("_get_per_token_logps", "_full_logits_logps")
LOSS_METHODS += ("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights", "get_sapo_token_loss")
_INHERITED = ("training_step", "get_batch_samples")
STEP_METHODS = (*_INHERITED, "_prepare_inputs")


def register(*, like: str, unknown: tuple[str, ...]) -> Callable[[_Class], _Class]:
    """Lets the class keep track of its accumulation window, and notes its release and its methods as they now are."""

    def decorate(trainer_class: Any) -> Any:
        release = Release(trainer_class.__name__, like, unknown)
        window.track(trainer_class)
        if release.within("<0.17"):
            window.wrap(trainer_class, "get_train_dataloader", generation_batch.train_dataloader)
        trainer_class._patcher_release = release
        trainer_class._patcher_stock_methods = dict(vars(trainer_class))
        return trainer_class

    return decorate


def require_stock(trainer: Any, *names: str) -> None:
    """Raises StepAside unless each of these methods, if this release has it, is a tested release's own."""
    stock = trainer._patcher_stock_methods
    for name in names:
        if name in release_of(trainer).unknown:
            raise StepAside(f"this TRL's {name} is not that of a tested release")
        if name in stock and _function(getattr(trainer, name)) is not _function(stock[name]):
            raise StepAside(f"{type(trainer).__name__} has its own {name}")
        if name in _INHERITED:
            _require_transformers_below(trainer, name)


def _require_transformers_below(trainer: Any, name: str) -> None:
    """TRL's method hands on to the next class's, which may be a mixin's or a monkey patch."""
    for owner in type(trainer).__mro__:
        function = vars(owner).get(name)
        if function is None or function is trainer._patcher_stock_methods[name]:
            continue
        # Not `__module__`, which a wrapper copies.
        if getattr(function, "__globals__", {}).get("__name__") != "transformers.trainer":
            raise StepAside(f"{owner.__name__} has its own {name}")


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)
