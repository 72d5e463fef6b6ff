"""Changes how a model's layers are checkpointed, for the length of some forward calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.utils.checkpoint

from replacements._model.modules import Modules
from replacements._model.swap import swapped
from replacements._step_aside import StepAside

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
_WRAPPERS_FUNCTION = "checkpoint_fn"  # Of torch's wrapper module, which FSDP's `activation_checkpointing` adds.
_Checkpoint = Callable[..., Any]
NONE = "none"


def require_known(modules: Modules) -> None:
    """Only the checkpoints of transformers and of torch's wrapper module can be changed."""
    functions = [vars(module)[CHECKPOINT_FUNCTION] for module in modules.having(CHECKPOINT_FUNCTION)]
    # transformers leaves a partial when it switches checkpointing on, and torch's bare function when off.
    usual = all(isinstance(each, functools.partial) or each is torch.utils.checkpoint.checkpoint for each in functions)
    wrappers = [vars(module)[_WRAPPERS_FUNCTION] for module in modules.having(_WRAPPERS_FUNCTION)]
    if not (usual and all(getattr(each, "func", None) is torch.utils.checkpoint.checkpoint for each in wrappers)):
        raise StepAside("the model's gradient checkpointing is not transformers' own")


def are_supported(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "supports_gradient_checkpointing", False))


def kind(modules: Modules) -> str:
    """How the layers are checkpointed now."""
    in_use = (
        each
        for each in modules.having(CHECKPOINT_FUNCTION)
        if each.training and vars(each).get("gradient_checkpointing")
    )
    functions = [vars(each)[CHECKPOINT_FUNCTION] for each in in_use]
    functions += [vars(each)[_WRAPPERS_FUNCTION] for each in modules.having(_WRAPPERS_FUNCTION)]
    if not functions:
        return NONE
    return "reentrant" if getattr(functions[0], "keywords", {}).get("use_reentrant", True) else "non-reentrant"


def share_of_layers(modules: Modules) -> float:
    """The share of the model's layers that are checkpointed."""
    if modules.having(_WRAPPERS_FUNCTION):
        return 1.0
    layers = modules.having(CHECKPOINT_FUNCTION)
    return sum(bool(getattr(layer, "gradient_checkpointing", False)) for layer in layers) / max(len(layers), 1)


def switched_off(modules: Modules) -> AbstractContextManager[None]:
    return _changed(modules, lambda owner, checkpoint: lambda layer, *args, **kwargs: layer(*args, **kwargs))


def non_reentrant(modules: Modules) -> AbstractContextManager[None]:
    """A reentrant checkpoint builds no graph inside a layer, and runs a backward pass of its own for each call."""
    return _changed(modules, lambda owner, checkpoint: functools.partial(checkpoint, use_reentrant=False))


def running_within(
    modules: Modules, scope: Callable[[torch.nn.Module], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """A layer that is checkpointed in here runs within `scope(its owner)`, and so does its recomputation."""

    def scoped(owner: Any, checkpoint: _Checkpoint, layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with scope(owner):
                return layer(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    return _changed(modules, lambda owner, checkpoint: functools.partial(scoped, owner, checkpoint))


@contextmanager
def _changed(modules: Modules, change: Callable[[torch.nn.Module, _Checkpoint], _Checkpoint]) -> Iterator[None]:
    def under(name: str) -> AbstractContextManager[None]:
        return swapped(name, ((module, change(module, vars(module)[name])) for module in modules.having(name)))

    with under(CHECKPOINT_FUNCTION), under(_WRAPPERS_FUNCTION):
        yield
