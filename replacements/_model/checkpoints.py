"""Changes how a model's layers are checkpointed, for the length of some forward calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import compress
from typing import Any

import torch.utils.checkpoint

from replacements._model.modules import Modules, layers_of
from replacements._model.swap import swapped
from replacements._step_aside import StepAside

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
_WRAPPERS_FUNCTION = "checkpoint_fn"  # Of torch's wrapper module, which FSDP's `activation_checkpointing` adds.
Checkpoint = Callable[..., Any]
NONE, REENTRANT = "none", "reentrant"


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
    return REENTRANT if getattr(functions[0], "keywords", {}).get("use_reentrant", True) else "non-reentrant"


def share_of_layers(modules: Modules) -> float:
    """The share of the model's layers that are checkpointed."""
    if modules.having(_WRAPPERS_FUNCTION):
        return 1.0
    layers = modules.having(CHECKPOINT_FUNCTION)
    return sum(bool(getattr(layer, "gradient_checkpointing", False)) for layer in layers) / max(len(layers), 1)


def has_policy(modules: Modules) -> bool:
    """Whether the user chooses which operators' results a checkpoint keeps."""
    names = (CHECKPOINT_FUNCTION, _WRAPPERS_FUNCTION)
    functions = (vars(module)[name] for name in names for module in modules.having(name))
    return any("context_fn" in getattr(each, "keywords", {}) for each in functions)


def option_set_by_hand(modules: Modules) -> str | None:
    """Names one by which the user has said how much to keep."""
    functions = (vars(module)[CHECKPOINT_FUNCTION] for module in modules.having(CHECKPOINT_FUNCTION))
    options = {
        "FSDP's activation_checkpointing": bool(modules.having(_WRAPPERS_FUNCTION)),
        "every_n_layers": share_of_layers(modules) < 1,
        "context_fn": has_policy(modules),
        "offload": any(getattr(each, "func", each) is not torch.utils.checkpoint.checkpoint for each in functions),
    }
    return next(compress(options, options.values()), None)


def is_wrapper(module: torch.nn.Module) -> bool:
    return _WRAPPERS_FUNCTION in vars(module)


def unwrapped_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [next(each.children()) if is_wrapper(each) else each for each in layers_of(model)]


def forward_without(layer: torch.nn.Module) -> Callable[..., Any]:
    """Its present `forward`, less the checkpoint that newer releases of transformers have inside it."""
    forward = layer.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with swapped("gradient_checkpointing", [(layer, False)] * ("gradient_checkpointing" in vars(layer))):
            return forward(*args, **kwargs)

    return run


def forward_with(layer: torch.nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, in the checkpoint that the layer's own would apply. Older releases have that around its call."""
    is_inside = type(layer).__call__ is torch.nn.Module.__call__

    def run(*args: Any, **kwargs: Any) -> Any:
        if is_inside and vars(layer).get("gradient_checkpointing") and layer.training and torch.is_grad_enabled():
            return vars(layer)[CHECKPOINT_FUNCTION](functools.partial(forward, **kwargs), *args)
        return forward(*args, **kwargs)

    return run


def switched_off(modules: Modules) -> AbstractContextManager[None]:
    return changed(modules, lambda owner, checkpoint: lambda layer, *args, **kwargs: layer(*args, **kwargs))


def non_reentrant(modules: Modules) -> AbstractContextManager[None]:
    """A reentrant checkpoint builds no graph inside a layer, and runs a backward pass of its own for each call."""
    return changed(modules, lambda owner, checkpoint: functools.partial(checkpoint, use_reentrant=False))


def running_within(
    modules: Modules, scope: Callable[[torch.nn.Module], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """A layer that is checkpointed in here runs within `scope(its owner)`, and so does its recomputation."""

    def scoped(owner: Any, checkpoint: Checkpoint, layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with scope(owner):
                return layer(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    return changed(modules, lambda owner, checkpoint: functools.partial(scoped, owner, checkpoint))


@contextmanager
def changed(modules: Modules, change: Callable[[torch.nn.Module, Checkpoint], Checkpoint]) -> Iterator[None]:
    """`change` gets each checkpoint function with the module that holds it, and gives the one to use."""

    def under(name: str) -> AbstractContextManager[None]:
        return swapped(name, ((module, change(module, vars(module)[name])) for module in modules.having(name)))

    with under(CHECKPOINT_FUNCTION), under(_WRAPPERS_FUNCTION):
        yield


def are_nested(modules: Modules) -> bool:
    """Whether a checkpointed layer holds another, as Zamba's do."""
    layers = {each for each in modules.having(CHECKPOINT_FUNCTION) if not hasattr(each, "save_pretrained")}
    return any(not layers.isdisjoint(layer.children()) for layer in layers)
