"""The version of a model's structure: it changes when a probe's verdict may. No tensor's values are read."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Collection, Hashable, Iterable
from enum import Enum
from itertools import chain, compress
from operator import attrgetter, is_
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from replacements._model import user_code
from replacements._model.modules import ADAPTER_SWITCH, HOOKS, Modules, own_attributes, without_adapters
from replacements._model.origin import name_of
from replacements._model.traits import read_traits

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
_STATE_OF_A_PARAMETER = attrgetter("dtype", "requires_grad")


class Structure:
    """Reading it takes a walk in Python. Asking whether it is still current does not, and every call asks."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = modules = Modules(model)
        self.traits = read_traits(modules)
        self._replaced_code = user_code.replaced_code(modules)
        self._tree = _Reader()
        self._reader = reader = _Reader()
        for module in modules.all:
            self._tree.note(vars(module), ("training", "config") if "config" in vars(module) else ("training",))
            self._tree.note(module._modules, module._modules)
            reader.note(vars(module), HOOKS)
            reader.note(module._parameters, module._parameters)
        for file in user_code.modeling_files(modules):
            reader.note(file, [name for name, value in file.items() if isinstance(value, FunctionType)])
        self._parameters = [it for each in modules.all for it in each._parameters.values() if it is not None]
        self._hook_tables = [vars(each)[kind] for each in modules.all for kind in HOOKS]
        self._hook_owners = [each for each in modules.all for _ in HOOKS]
        self._facts = self._read_facts()
        modes = [module.training for module in modules.all]
        self._is_training = all(modes)
        # Inside the layers a number counts only as zero or not, so that a schedule costs no probes.
        self._whole = hash(
            (*reader.described(modules, exact=False), *modes, *(each.dtype for each in self._parameters))
        )
        self._outside = hash(tuple(reader.described(Modules(model, inside_layers=False), exact=True)))

    def is_current(self) -> bool:
        return self._tree.is_current() and self._reader.is_current() and self._read_facts() == self._facts

    def is_still_training(self) -> bool:
        """Whether the model has the same modules, and all are in training mode."""
        return self._is_training and self._tree.is_current()

    def has_the_parts_of(self, other: "Structure") -> bool:
        own, others = ([*map(id, (*each.modules.all, *each._parameters))] for each in (self, other))
        return own == others

    def version(self) -> int:
        """Of what decides how tokens meet."""
        return hash((self._whole, *self._hook_versions(self._hooked())))

    def head_version(self) -> int:
        """Of what decides the logits of a state: all outside the layers, to the last digit."""
        base = without_adapters(self.modules.all[0])
        owned = (*vars(base).values(), *base._buffers.values(), *base._parameters.values())
        tensors = [each for each in owned if isinstance(each, Tensor) and not each.is_inference()]
        versions = [each.requires_grad or (id(each), each._version) for each in tensors]
        return hash((self._outside, *versions, *self._hook_versions(self._hooked())))

    def hook(self) -> str | None:
        """Names a hook of the user's, if there is one."""
        for module, _, hook in user_code.hooks_in(self._hooked()):
            return f"the model's {type(module).__name__} has the hook {name_of(hook)}"
        return next((f"all modules have the hook {name_of(it)}" for it in user_code.hooks_on_all_modules()), None)

    def users_code(self) -> str | None:
        return self.hook() or self._replaced_code or user_code.replaced_attention(self.modules)

    def _hooked(self) -> Iterable[nn.Module]:
        """The libraries add and remove hooks in every step, so these are read anew."""
        return dict.fromkeys(compress(self._hook_owners, self._hook_tables))

    @staticmethod
    def _hook_versions(modules: Iterable[nn.Module]) -> list[Hashable]:
        own = [(id(module), kind, _code(hook)) for module, kind, hook in user_code.hooks_in(modules)]
        return [*own, *map(_code, user_code.hooks_on_all_modules())]

    def _read_facts(self) -> list[list[Any]]:
        methods = list(map(user_code.methods_of, self.modules.classes))
        return [list(map(type, self.modules.all)), methods, list(map(_STATE_OF_A_PARAMETER, self._parameters))]


class _Reader:
    """Describes settings, and notes where it found them, so that it can tell later whether any was replaced."""

    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sequences: list[Iterable[Any]] = []
        self._members: list[Any] = []

    def note(self, table: dict[Any, Any], keys: Collection[Any]) -> None:
        self._containers.append(table)
        self._sizes.append(len(table))
        self._tables += [table] * len(keys)
        self._keys += keys
        self._values += [dict.get(table, key) for key in keys]

    def is_current(self) -> bool:
        return (
            list(map(len, self._containers)) == self._sizes
            and all(map(is_, map(dict.get, self._tables, self._keys), self._values))
            and all(map(is_, chain.from_iterable(self._sequences), self._members))
        )

    def described(self, modules: Modules, *, exact: bool) -> list[Hashable]:
        ignored = _BOOKKEEPING if exact else _BOOKKEEPING | _ADAPTER_SWITCHES
        parts: list[Hashable] = [tuple(map(id, modules.all))]
        parts += [(kind, *map(_code, user_code.methods_of(kind).values())) for kind in modules.classes]
        parts += [_code(it) for file in user_code.modeling_files(modules) for it in file.values() if callable(it)]
        configs = {}
        for module in modules.all:
            if own := own_attributes(module):
                # Dynamic RoPE notes the longest input so far.
                parts.append(self._settings(vars(module), own.keys() - ignored, exact and "rope_type" not in own))
                configs[id(own.get("config"))] = own.get("config")
        tables = (vars(each) for each in configs.values() if hasattr(each, "__dict__"))
        return parts + [self._settings(table, table.keys() - ignored, exact) for table in tables]

    def _settings(self, table: dict[str, Any], names: set[str], exact: bool, depth: int = 0) -> Hashable:
        self.note(table, names)
        return frozenset((name, self._setting(table[name], exact, depth + 1)) for name in names)

    def _setting(self, value: Any, exact: bool, depth: int) -> Any:
        """Collections count as sets, so that one which a hook keeps adding to settles."""
        if type(value) in _AS_THEY_ARE or isinstance(value, Enum):
            return value
        if isinstance(value, int | float | np.number | np.bool_):
            return value if exact and value == value else bool(value)  # A NaN's hash is its address.
        if depth > _DEEPEST:  # An object may point back at its owner.
            return type(value)
        if isinstance(value, dict):
            self.note(value, value)
            keyed = len(value) <= _MOST_KEYS  # A larger one is a log.
            return frozenset([(keyed and key, self._setting(each, exact, depth + 1)) for key, each in value.items()])
        if isinstance(value, list | tuple | set):
            self._containers.append(value)
            self._sizes.append(len(value))
            self._sequences.append(value)
            self._members += value
            members = frozenset([self._setting(each, exact, depth + 1) for each in value])
            return next(iter(members)) if len(members) == 1 else members  # peft keeps one name bare, or in a list.
        if isinstance(value, functools.partial):
            return _code(value), self._setting([value.args, value.keywords], exact, depth)
        if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
            table = dict(vars(value)) if isinstance(value, type) else getattr(value, "__dict__", {})
            return self._settings(table, table.keys() - _BOOKKEEPING, exact, depth)
        return _code(value)


def _code(value: Any) -> Any:
    """For a function, what it does, so that a new closure of it is no change. For another object, its class."""
    function = getattr(value, "func", value) if callable(value) else None
    return getattr(function, "__code__", None) or type(value)


_exact_versions: WeakKeyDictionary[Modules, int] = WeakKeyDictionary()


def exact_version(modules: Modules) -> Hashable:
    """Of every setting of a current structure, to the last digit, and of what trains. A trace has them baked in."""
    if modules not in _exact_versions:
        modes = [each.training for each in modules.all]
        trained = map(id, modules.trained_parameters)
        _exact_versions[modules] = hash((*_Reader().described(modules, exact=True), *modes, *trained))
    return _exact_versions[modules], *(vars(each)[ADAPTER_SWITCH] for each in modules.having(ADAPTER_SWITCH))
