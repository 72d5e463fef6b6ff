"""Tells whether a model has changed since it was probed. Every step asks, so no tensor's values are read."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Hashable
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replacements._model.modules import ADAPTER_SWITCH, HOOKS, Modules, own_attributes, users_hooks_on

_DEEPEST, _MOST_KEYS = 4, 8
_AS_THEY_ARE = frozenset({bool, str, type(None), torch.dtype})
# The libraries change these as they go, and no verdict follows them. Many modules share a config, which is read apart.
_BOOKKEEPING = frozenset(
    {
        *("use_cache", "architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path"),
        *("id2label", "label2id", "gradient_checkpointing", "_gradient_checkpointing_func", "rope_deltas"),
        *("_require_grads_hook", "_require_grads_hooks", "_output_capturing_hooks_installed"),
        *("inference_mode", "base_model_name_or_path", "config", "generation_config", "prepare_inputs_for_generation"),
    }
)
# Probes switch the adapters on, so one verdict serves the reference pass too.
_ADAPTER_SWITCHES = frozenset({ADAPTER_SWITCH, "_adapters_disabled"})


def of_structure(modules: Modules) -> int:
    """What decides how tokens meet. A number counts only as zero or not, so that a schedule costs no probes."""
    parameters = [each for module in modules.all if module._parameters for each in module._parameters.values()]
    kinds = [each is not None and each.dtype for each in parameters]
    modes = [module.training for module in modules.all]
    return hash((*_described(modules, exact=False), *kinds, *modes))


def of_head(model: nn.Module, base: nn.Module) -> int:
    """What decides the logits of a state: all outside the layers, to the last digit. `base` is without adapters."""
    owned = (*vars(base).values(), *base._buffers.values(), *base._parameters.values())
    tensors = [each for each in owned if isinstance(each, Tensor) and not each.is_inference()]
    versions = [each.requires_grad or (id(each), each._version) for each in tensors]
    return hash((*_described(Modules(model, inside_layers=False), exact=True), *versions))


def _described(modules: Modules, *, exact: bool) -> list[Hashable]:
    ignored = _BOOKKEEPING if exact else _BOOKKEEPING | _ADAPTER_SWITCHES
    parts: list[Hashable] = [tuple(map(id, modules.all))]
    parts += [(kind, kind.forward) for kind in dict.fromkeys(each.__class__ for each in modules.all)]
    configs = {}
    for module in modules.all:
        state = vars(module)
        if any(map(state.get, HOOKS)):
            parts += [(id(module), kind, _code(hook)) for kind, hook in users_hooks_on(module)]
        if own := own_attributes(module):
            # Dynamic RoPE notes the longest input so far.
            parts.append(_settings(own, ignored, exact and "rope_type" not in own))
            configs[id(own.get("config"))] = own.get("config")
    return parts + [_settings(vars(each), ignored, exact) for each in configs.values() if hasattr(each, "__dict__")]


def _settings(attributes: dict[str, Any], ignored: frozenset[str], exact: bool, depth: int = 0) -> Hashable:
    return frozenset(
        (name, value if type(value) in _AS_THEY_ARE else _setting(value, exact, depth + 1))
        for name, value in attributes.items()
        if name not in ignored
    )


def _setting(value: Any, exact: bool, depth: int) -> Any:
    """Collections count as sets, so that one which a hook keeps adding to settles."""
    if type(value) in _AS_THEY_ARE or isinstance(value, Enum):
        return value
    if isinstance(value, int | float | np.number | np.bool_):
        return value if exact and value == value else bool(value)  # A NaN's hash is its address.
    if depth > _DEEPEST:  # An object may point back at its owner.
        return type(value)
    if isinstance(value, dict):
        keyed = len(value) <= _MOST_KEYS  # A larger one is a log.
        return frozenset([(keyed and key, _setting(each, exact, depth + 1)) for key, each in value.items()])
    if isinstance(value, list | tuple | set):
        members = frozenset([_setting(each, exact, depth + 1) for each in value])
        return next(iter(members)) if len(members) == 1 else members  # peft keeps one name bare, or in a list.
    if isinstance(value, functools.partial):
        return _code(value), _setting([value.args, value.keywords], exact, depth)
    if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        return _settings(getattr(value, "__dict__", {}), _BOOKKEEPING, exact, depth)
    return _code(value)


def _code(value: Any) -> Any:
    """For a function, what it does, so that a new closure of it is no change. For another object, its class."""
    function = getattr(value, "func", value) if callable(value) else None
    return getattr(function, "__code__", None) or type(value)
