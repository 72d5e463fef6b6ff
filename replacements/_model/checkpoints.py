"""Changes how transformers checkpoints a model's layers, for the length of some forward calls."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.utils.checkpoint
from torch import nn

from replacements._model.swap import swapped

_FUNCTION = "_gradient_checkpointing_func"
_Checkpoint = Callable[..., Any]


def are_transformers_own(modules: Sequence[nn.Module]) -> bool:
    """Only those can be changed. `checkpoint_fn` marks torch's wrapper module."""
    functions = [vars(module)[_FUNCTION] for module in modules if _FUNCTION in vars(module)]
    # transformers leaves a partial when it switches checkpointing on, and torch's bare function when off.
    usual = all(isinstance(each, functools.partial) or each is torch.utils.checkpoint.checkpoint for each in functions)
    return usual and not any("checkpoint_fn" in vars(module) for module in modules)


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


def _changed(
    modules: Sequence[nn.Module], change: Callable[[_Checkpoint], _Checkpoint]
) -> AbstractContextManager[None]:
    return swapped(_FUNCTION, ((m, change(vars(m)[_FUNCTION])) for m in modules if _FUNCTION in vars(m)))
