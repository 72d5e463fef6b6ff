"""Where one module's program finds its inputs and its opaque calls, and how it runs on them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from replacements._fusion.program import Program
from replacements._model.arguments import Path, leaves, settings_in
from replacements._model.precision import autocast_on
from replacements._step_aside import StepAside

_OTHER_LAYOUT = "a tensor has another shape or dtype than when the layer was compiled"


class Layout(NamedTuple):
    """What the kernels assume of a tensor. They do not check it themselves."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    trains: bool
    tokens_at: int | None = None

    def checked(self, tensor: Any, tokens: int) -> Tensor:
        at, shape = self.tokens_at, self.shape
        expected = shape if at is None else (*shape[:at], tokens, *shape[at + 1 :])
        if not (
            isinstance(tensor, Tensor)
            and tensor.shape == expected
            and tensor.dtype is self.dtype
            and tensor.device == self.device
            and (self.trains or not (tensor.requires_grad and torch.is_grad_enabled()))
        ):
            raise StepAside(_OTHER_LAYOUT)
        return tensor.contiguous()


class OpaqueCall(NamedTuple):
    function: Callable[..., Any]
    leaves: list[Any]
    """Of its `(args, kwargs)`, as `structure` has them."""
    structure: _pytree.TreeSpec
    computed: list[int]
    """The leaves that the stage before it gives."""
    handed_on: dict[int, Path]
    """Those that are the module's own arguments, such as the prefix tree."""
    results: dict[int, Path]
    """By their place among the program's values."""


class Wiring(NamedTuple):
    """Its tables are by a tensor's place among the program's values."""

    names: tuple[str, ...]
    """Of the parameters of the module's `forward`. A checkpoint may pass by position what is otherwise a keyword."""
    layouts: list[Layout]
    weights: dict[int, Callable[[], Tensor]]
    """They are looked up in each call, since FSDP2 swaps them."""
    arguments: dict[int, Path]
    settings: dict[Path, Any]
    autocast: torch.dtype | None
    calls: list[OpaqueCall]
    returns: tuple[bool, ...] | None
    """If it returns a tuple: which members are tensors. The others are None."""

    def run(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises StepAside if the call is not like the one that was traced. The module can then run from its start."""
        given = named_leaves(self.names, args, kwargs)
        states = next(each for each in given.values() if isinstance(each, Tensor))
        tokens = states.size(-2)
        if (settings := settings_in(given)) != self.settings:
            name = min(str(path[0]) for path, _ in settings.items() ^ self.settings.items())
            raise StepAside(f"its argument {name} is not what it was compiled for")
        if autocast_on(states.device.type) != self.autocast:
            raise StepAside("it was compiled for another autocast")
        if not program.serves(tokens):
            raise StepAside("its code takes another path at some sizes")
        layouts, values = self.layouts, list[Any]([None] * len(self.layouts))
        for at, find in self.weights.items():
            values[at] = layouts[at].checked(find(), tokens)
        for at, path in self.arguments.items():
            values[at] = layouts[at].checked(given[path], tokens)
        for stage, call in zip(program.stages, [*self.calls, None], strict=True):
            if stage.run is not None:
                with torch._C._DisableAutocast():  # Its casts are in the graph.
                    values += stage.run(tokens, *[values[at] for at in stage.inputs])
            outputs = [values[at] for at in stage.outputs]
            if call is not None:
                result = _made(call, outputs, given)
                for at, path in call.results.items():
                    values[at] = layouts[at].checked(functools.reduce(operator.getitem, path, result), tokens)
        tensors = iter(outputs)
        return outputs[0] if self.returns is None else tuple(next(tensors) if it else None for it in self.returns)


def _made(call: OpaqueCall, computed: list[Tensor], given: dict[Path, Any]) -> Any:
    flat = call.leaves.copy()
    for at, tensor in zip(call.computed, computed, strict=True):
        flat[at] = tensor
    for at, path in call.handed_on.items():
        flat[at] = given[path]
    args, kwargs = _pytree.tree_unflatten(flat, call.structure)
    return call.function(*args, **kwargs)


def named_leaves(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Path, Any]:
    unnamed = {"*": args[len(names) :]}
    return dict(leaves(dict(zip(names, args, strict=False)) | kwargs | unnamed))
