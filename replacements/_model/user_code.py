"""Finds the user's code in a model: hooks, and anything that runs in place of a library's `forward`."""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from replacements._model.modules import HOOKS, Modules
from replacements._model.origin import is_known, name_of, package_of, user_hooks, users_part

_FORWARDS = ("forward", "_old_forward")  # accelerate's device hook keeps the one that it wraps in the second.


def hooks_in(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Any]]:
    """Each with its module and its kind."""
    tables = ((module, kind, vars(module).get(kind)) for module in modules for kind in HOOKS)
    return [(module, kind, hook) for module, kind, table in tables if table for hook in user_hooks(table)]


def hooks_on_all_modules() -> list[Any]:
    return [hook for kind in HOOKS for hook in user_hooks(getattr(nn.modules.module, f"_global{kind}"))]


def replaced_code(modules: Modules) -> str | None:
    """Names the first that it finds."""
    return next(_replaced_code(modules), None)


def replaced_attention(modules: Modules) -> str | None:
    functions = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    name = modules.text_config._attn_implementation if modules.having("config") else None
    function = functions.get(name)
    return None if function is None or is_known(package_of(function)) else f"the attention {name} was replaced"


def modeling_files(modules: Modules) -> list[dict[str, Any]]:
    """The globals of the files that define the model's layers. They hold such helpers as the rotary embedding."""
    names = dict.fromkeys(kind.__module__ for kind in modules.classes)
    return [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]


def class_forward(kind: Any) -> Any:
    """Embedding's is left out: tools count tokens there, and it only looks up each token on its own."""
    return None if kind.forward is nn.Embedding.forward else kind.forward


def _replaced_code(modules: Modules) -> Iterator[str]:
    device_hooks = [hook for each in modules.having("_hf_hook") for hook in getattr(each._hf_hook, "hooks", [])]
    device_hooks += [each._hf_hook for each in modules.having("_hf_hook")]
    for kind in (*modules.classes, *map(type, device_hooks)):
        if package := _unknown_package(kind):
            yield f"the model has a {kind.__name__} from {package}"
    forwards = [(kind, class_forward(kind)) for kind in modules.classes]
    forwards += [(type(each), vars(each)[name]) for name in _FORWARDS for each in modules.having(name)]
    for kind, forward in forwards:
        if forward is not None and (part := users_part(forward)) is not None:
            yield f"the forward of the model's {kind.__name__} was replaced by {name_of(part)}"
    for file in modeling_files(modules):
        for name, value in file.items():
            if isinstance(value, FunctionType | functools.partial) and not is_known(package_of(value)):
                yield f"{name} in {file['__name__']} was replaced"


@functools.lru_cache(maxsize=512)
def _unknown_package(kind: type) -> str | None:
    return next((package for package in map(package_of, kind.__mro__) if not is_known(package)), None)
