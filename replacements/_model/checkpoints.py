"""Changes how a model's layers are checkpointed, for the length of some forward calls."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.utils.checkpoint
from torch import nn

from replacements._model.swap import swapped

_FUNCTION = "_gradient_checkpointing_func"
_WRAPPERS_FUNCTION = "checkpoint_fn"  # Of torch's wrapper module, which FSDP's `activation_checkpointing` adds.
_Checkpoint = Callable[..., Any]


def are_transformers_own(modules: Sequence[nn.Module]) -> bool:
    """Or torch's own, in its wrapper module. Only those can be changed."""
    functions = [vars(module)[_FUNCTION] for module in modules if _FUNCTION in vars(module)]
    # transformers leaves a partial when it switches checkpointing on, and torch's bare function when off.
    usual = all(isinstance(each, functools.partial) or each is torch.utils.checkpoint.checkpoint for each in functions)
    wrappers = [vars(module)[_WRAPPERS_FUNCTION] for module in modules if _WRAPPERS_FUNCTION in vars(module)]
    return usual and all(getattr(each, "func", None) is torch.utils.checkpoint.checkpoint for each in wrappers)


def non_reentrant(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """A reentrant checkpoint builds no graph inside a layer, and runs a backward pass of its own for each call."""
    return _changed(modules, lambda checkpoint: functools.partial(checkpoint, use_reentrant=False))


def recomputing_within(
    modules: Sequence[nn.Module], scope: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Layers checkpointed in here enter `scope()` whenever they run, so during the backward pass too."""

    def scoped(checkpoint: _Checkpoint, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with scope():
                return layer(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    return _changed(modules, lambda checkpoint: functools.partial(scoped, checkpoint))


@contextmanager
def _changed(modules: Sequence[nn.Module], change: Callable[[_Checkpoint], _Checkpoint]) -> Iterator[None]:
    def under(name: str) -> AbstractContextManager[None]:
        return swapped(name, ((module, change(vars(module)[name])) for module in modules if name in vars(module)))

    with under(_FUNCTION), under(_WRAPPERS_FUNCTION):
        yield
