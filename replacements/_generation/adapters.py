"""Launches a LoRA layer's operators directly. peft's checks around them take a fifth of a decode step's host time."""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from replacements._model.modules import HOOKS, Modules
from replacements._model.swap import swapped
from replacements._step_aside import refuse

_Calls = list[tuple[Any, "_Direct"]]


def plain_lora_layers(modules: Modules) -> _Calls:
    """Those with one active adapter, no variant such as DoRA, and no hook that a direct call would pass by."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return []
    calls = ((layer, _direct(layer)) for layer in modules.of_class(lambda each: each is kind))
    return [(layer, call) for layer, call in calls if call is not None]


def _direct(layer: Any) -> "_Direct | None":
    state, names = vars(layer), layer.active_adapters
    special = state.get("lora_variant") or any(state.get("use_dora", {}).values())
    unusual = "forward" in state or not state.get("cast_input_dtype_enabled", True)
    if special or unusual or layer.disable_adapters or layer.merged or len(names) != 1:
        return None
    inner = [layer._modules[kind]._modules.get(names[0]) for kind in ("lora_dropout", "lora_A", "lora_B")]
    inner.insert(0, layer._modules["base_layer"])
    if any(each is None or any(map(vars(each).get, HOOKS)) for each in inner):
        return None
    return _Direct(inner, names[0])


def called_directly(calls: _Calls) -> AbstractContextManager[None]:
    _require_pefts_formula(*calls[0])
    return swapped("forward", [(layer, functools.partial(call, layer)) for layer, call in calls])


def _require_pefts_formula(layer: Any, direct: "_Direct") -> None:
    """With stand-ins for the inner modules, since a new adapter's weights are zero and would hide a difference."""
    stand_ins = zip(direct.inner, (torch.sin, torch.cos, torch.exp, torch.tanh), strict=True)
    with swapped("forward", stand_ins):
        input = torch.linspace(-1, 1, 8, dtype=torch.bfloat16, device="cpu")
        ours, theirs = direct(layer, input), layer.forward(input)
    same = ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    refuse(None if same else "peft's LoRA layer computes something else than we expect")


class _Direct:
    """The very operators that peft launches, so the result has the same bits."""

    def __init__(self, inner: list[Any], adapter: str) -> None:
        self.inner, self._adapter = inner, adapter

    def __call__(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return type(layer).forward(layer, x, *args, **kwargs)
        base, dropout, down, up = self.inner
        plain, dtype = base.forward(x), down.weight.dtype
        low_rank = down.forward(dropout.forward(x if x.dtype == dtype else x.to(dtype)))
        adapted = plain + up.forward(low_rank) * layer.scaling[self._adapter]
        return adapted if adapted.dtype == plain.dtype else adapted.to(plain.dtype)
