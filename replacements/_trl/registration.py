"""The trainer's class decorator. It wraps the methods that the trainer mostly inherits, and cannot be rewritten in.

It loads with TRL, so it imports none of the run time, and names the wrappers by string.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from replacements import _trl
from replacements._trl.helpers import Helpers

_LOGPROB_METHODS = ("_full_logits_logps", "_get_per_token_logps_and_entropies", "_get_per_token_logps")


class Release(NamedTuple):
    trainer: str
    like: str
    """The tested release that is most like it. What we know of that one only predicts what an unknown part does."""
    unknown: tuple[str, ...]
    """The parts whose code differs from that release's."""
    note: str = ""

    def within(self, versions: str) -> bool:
        return _within(self.like, versions)


@functools.cache
def _within(version: str, versions: str) -> bool:
    return version in SpecifierSet(versions)


def register(*, like: str, unknown: tuple[str, ...], note: str) -> Callable[[type], type]:
    """It also notes the class's release, and its methods as they now are."""

    def decorate(trainer_class: Any) -> Any:
        known = Release(trainer_class.__name__, like, unknown, note)
        if "training_step" not in vars(trainer_class):  # TRL's own calls `micro_step` itself, once rewritten.
            _wrap(trainer_class, "training_step", "micro_step")
        wrappers = {name: name for name in ("train", "get_batch_samples", "training_step", "evaluation_loop")}
        if rolls_out := next(filter(vars(trainer_class).get, ("_generate", "_generate_and_score_completions")), None):
            wrappers[rolls_out] = "rolling_out"
        if "_calculate_rewards" in vars(trainer_class):
            wrappers["_calculate_rewards"] = "calculate_rewards"
        if known.within("<0.17"):
            wrappers["get_train_dataloader"] = "train_dataloader"
        for name, around in wrappers.items():
            _wrap(trainer_class, name, around)
        trainer_class._patcher_release = known
        scoring = next(filter(None, map(vars(trainer_class).get, _LOGPROB_METHODS)))
        trainer_class._patcher_scoring = staticmethod(inspect.unwrap(scoring))  # Its decorators wrap our scorer too.
        methods = trainer_class._patcher_stock_methods = dict(vars(trainer_class))
        fusing = getattr(sys.modules.get(trainer_class.__module__), "add_fused_lm_head", None)
        trainer_class._patcher_scoring_helpers = Helpers([fusing, *map(methods.get, _LOGPROB_METHODS)])
        trainer_class._patcher_loss_helpers = Helpers(map(methods.get, ("compute_loss", "_compute_loss")))
        return trainer_class

    return decorate


def _wrap(trainer_class: Any, name: str, around: str) -> None:
    """The method becomes `_trl.<around>(trainer, the method that it replaces, *its arguments)`."""
    own = vars(trainer_class).get(name)

    @functools.wraps(getattr(trainer_class, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        replaced = own.__get__(self) if own else getattr(super(trainer_class, self), name)
        return getattr(_trl, around)(self, replaced, *args, **kwargs)

    # pickle finds a function by these, and the copied ones can name the base class's method.
    method.__module__, method.__qualname__ = trainer_class.__module__, f"{trainer_class.__qualname__}.{name}"
    setattr(trainer_class, name, method)
