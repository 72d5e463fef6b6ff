"""Changes to attributes that are undone on the way out, whatever happens."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

from torch import nn

from replacements._model.modules import Modules

_ABSENT = object()
_ROUTER_LOSS = "load_balancing_loss_func"


@contextmanager
def swapped(name: str, replacements: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Sets the instance attribute `name` of each (owner, value) pair."""
    originals = []
    try:
        for owner, value in replacements:
            originals.append((owner, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for owner, original in reversed(originals):
            if original is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original


class ModuleSettings:
    """How some modules are set now: their mode, hooks and adapters, and which of their parameters train."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = {
            module: {name: copy(it) if isinstance(it, dict | list | set) else it for name, it in vars(module).items()}
            for module in modules
        }
        self._trains = {p: p.requires_grad for module in self._attributes for p in module.parameters(recurse=False)}

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module, attributes in self._attributes.items():
                undo.callback(setattr, module, "__dict__", vars(module))
                module.__dict__ = attributes
            for parameter, trains in self._trains.items():
                if parameter.requires_grad != trains:
                    undo.callback(parameter.requires_grad_, not trains)
                    parameter.requires_grad_(trains)
            yield


def without_rotary_offsets(modules: Modules) -> AbstractContextManager[None]:
    """Qwen's vision-language models keep the offsets of their last batch with images, and may add them to the next."""
    return swapped("rope_deltas", [(module, None) for module in modules.having("rope_deltas")])


def without_own_router_loss(modules: Modules) -> AbstractContextManager[None]:
    """A model that returns its router's logits also computes a loss from them, in its own layout. Nothing reads it."""
    files = {sys.modules.get(kind.__module__) for kind in set(map(type, modules.having("config")))}
    return swapped(_ROUTER_LOSS, [(each, lambda *args, **kwargs: 0) for each in files if hasattr(each, _ROUTER_LOSS)])
