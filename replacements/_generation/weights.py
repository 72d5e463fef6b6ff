"""Casts each linear layer's weights once. Autocast casts them again for every token."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags
from replacements._generation.decoder_call import decoder_of
from replacements._model.inspected import Inspected
from replacements._model.memory import free_memory
from replacements._model.modules import Modules
from replacements._model.patch import ModelPatch
from replacements._step_aside import require

_SHARE_OF_FREE_MEMORY = 1 / 2
_SMALLEST_TO_PACK = 2**16


def layers_to_cast(inspected: Inspected, device: torch.device) -> list[nn.Linear]:
    """Call it from inside the model, where autocast is on if it ever is. Sharded weights come and go."""
    if not torch.is_autocast_enabled(device.type) or inspected.engine.joint_forward:
        return []
    model: Any = inspected.model
    reached = [*Modules(decoder_of(inspected)).all, model.get_output_embeddings()]  # Not a vision tower's.
    plain = (each for each in reached if type(each) is nn.Linear and "forward" not in vars(each))
    return [each for each in plain if _is_float32_on(each._parameters.get("weight"), device)]


def _is_float32_on(weight: Tensor | None, device: torch.device) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.device == device


def cast_once(
    layers: list[nn.Linear], device: torch.device, rows: int, cache_bytes: float
) -> AbstractContextManager[None]:
    """As many of the layers as fit beside a cache that will grow to `cache_bytes`."""
    room = min(_SHARE_OF_FREE_MEMORY * (free_memory(device) - cache_bytes), _flags.current().max_memory)
    dtype = torch.get_autocast_dtype(device.type)
    fitting = [layer for layer in layers if (room := room - layer.weight.numel() * dtype.itemsize) >= 0]
    require(fitting, "there is no memory for a second copy of the weights")
    return ModelPatch(forwards={layer: _Forward(layer, device.type, dtype, rows) for layer in fitting}).applied()


class _Forward:
    """The layer's `weight` stays as it is, for code that reads it or its dtype."""

    def __init__(self, layer: nn.Linear, device_type: str, dtype: torch.dtype, rows: int) -> None:
        self._layer, self._device_type, self._dtype = layer, device_type, dtype
        bias = None if layer.bias is None else layer.bias.to(dtype)
        self._product = _product_with(layer.weight.to(dtype), bias, rows)

    def __call__(self, input: Tensor) -> Tensor:
        layer, kind = self._layer, self._device_type
        if not (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == self._dtype):
            return nn.Linear.forward(layer, input)
        return self._product(input)


def _product_with(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """On a CPU, oneDNN would also rearrange a bfloat16 weight for every token."""
    onednn = torch.ops.mkldnn
    pays = weight.is_cpu and weight.dtype == torch.bfloat16 and weight.numel() >= _SMALLEST_TO_PACK
    if not (pays and torch.backends.mkldnn.is_available() and onednn._is_mkldnn_bf16_supported()):
        return functools.partial(nn.functional.linear, weight=weight, bias=bias)
    packed = onednn._reorder_linear_weight(weight, max(rows, 1))
    opaque = _opaque_product()
    return lambda input: (opaque if torch.compiler.is_compiling() else _packed_product)(input, packed, bias)


def _packed_product(input: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input.bfloat16(), packed, bias, "none", [], "")
    return output


@functools.cache
def _opaque_product() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Inductor takes oneDNN's own operator only with a weight that is a constant."""
    operator = torch.library.custom_op("grpo_patcher::packed_product", _packed_product, mutates_args=())
    operator.register_fake(lambda input, packed, bias: packed.new_empty(*input.shape[:-1], len(packed)))
    return operator
