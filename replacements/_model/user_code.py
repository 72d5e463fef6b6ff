"""Finds the user's code in a model: hooks, and anything that runs in place of a library's function."""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from replacements._model.checkpoints import CHECKPOINT_FUNCTION
from replacements._model.modules import HOOKS, Modules
from replacements._model.origin import is_known, name_of, package_of, user_hooks, users_part

_FORWARDS = ("forward", "_old_forward")  # accelerate's device hook keeps the one that it wraps in the second.
# The checkpoint function only runs a layer. `checkpoints.require_known` judges it.
_NOT_JUDGED = frozenset(vars(nn.Module())) | {CHECKPOINT_FUNCTION}
_REGISTRIES = {
    "transformers.modeling_utils": "ALL_ATTENTION_FUNCTIONS",
    "transformers.masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
}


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
    """Users can register their own attention and mask functions, also under one of transformers' names."""
    name = modules.text_config._attn_implementation if hasattr(modules.all[0], "config") else None
    for file, table in _REGISTRIES.items():
        function = getattr(sys.modules.get(file), table, {}).get(name)
        if function is not None and users_part(function) is not None:
            return f"the attention {name} was replaced"
    return None


def modeling_files(modules: Modules) -> list[dict[str, Any]]:
    """The globals of the files that define the model's layers. They hold such helpers as the rotary embedding."""
    names = dict.fromkeys(kind.__module__ for kind in modules.classes)
    return [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]


def methods_of(kind: Any) -> dict[str, Any]:
    """What a call of a module may run. A whole model also has methods for generating and saving, which it does not.

    Embedding's `forward` is left out: tools count tokens there.
    """
    own = {} if hasattr(kind, "generate") else vars(kind)
    methods = {**own, "forward": kind.forward, "__call__": kind.__call__}
    return methods | {"forward": None} if kind.forward is nn.Embedding.forward else methods


def _replaced_code(modules: Modules) -> Iterator[str]:
    device_hooks = [hook for each in modules.having("_hf_hook") for hook in getattr(each._hf_hook, "hooks", [])]
    device_hooks += [each._hf_hook for each in modules.having("_hf_hook")]
    for kind in (*modules.classes, *map(type, device_hooks)):
        if package := _unknown_package(kind):
            yield f"the model has a {kind.__name__} from {package}"
    tables = [(f"the model's {kind.__name__}", methods_of(kind)) for kind in modules.classes]
    for module in modules.all:
        names = _FORWARDS if hasattr(type(module), "generate") else vars(module).keys() - _NOT_JUDGED
        tables.append((f"the model's {type(module).__name__}", {name: vars(module).get(name) for name in names}))
    for owner, table in tables + [(file["__name__"], file) for file in modeling_files(modules)]:
        for name, value in table.items():
            if _is_code(value) and (part := users_part(value)) is not None:
                yield f"the {name} of {owner} was replaced by {name_of(part)}"


def _is_code(value: Any) -> bool:
    """Not Python's own callable objects, such as a type hint or a cache."""
    is_function = isinstance(value, FunctionType | MethodType | functools.partial | staticmethod | classmethod)
    return is_function or (callable(value) and not isinstance(value, type) and not is_known(package_of(value)))


@functools.lru_cache(maxsize=512)
def _unknown_package(kind: type) -> str | None:
    return next((package for package in map(package_of, kind.__mro__) if not is_known(package)), None)
