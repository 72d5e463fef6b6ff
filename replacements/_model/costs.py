"""What one token costs a model in arithmetic, and what one call costs the host."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from replacements._distributed.sharding import whole_shape

# The host launches one layer's operators, with their backward pass, in about this time.
_SECONDS_FOR_A_LAYER = 0.007
# The parameters times tokens that a device gets through meanwhile.
# They are estimates and not timings, so that two runs choose alike. For an H100 the figure is 3e11.
_CPU_WORK, _ACCELERATOR_WORK = 1.3e8, 1e11
_WORK_PER_MULTIPROCESSOR = {9: 2.3e9, 10: 2.3e9}
_WORK_PER_OTHER_MULTIPROCESSOR = 1e9
# A layer's elementwise operators cost a token about as much as this many parameters.
_ELEMENTWISE_WORK = 50_000
# And one head's attention to one key about this many. In a narrow head the softmax is most of it.
_ATTENTION_WORK = 200
# A vision tower's patch has about this many values: 14 by 14, in three colours.
_PATCH = 588
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"
_EXPERTS_PER_TOKEN = "num_experts_per_tok", "top_k_experts"


class Size(NamedTuple):
    layers: int
    heads: int
    parameters_per_layer: float
    """Those that a token is multiplied by."""
    tower: int
    """The parameters of a vision tower."""


_sizes: WeakKeyDictionary[nn.Module, Size] = WeakKeyDictionary()


def size_of(model: Any) -> Size:
    """As it was when first asked for. Only estimates depend on it."""
    if model not in _sizes:
        config = model.config.get_text_config()
        layers, heads = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
        layers, heads = (count if isinstance(count, int) and count > 0 else 1 for count in (layers, heads))
        tower = sum(math.prod(whole_shape(each)) for name, each in model.named_parameters() if "vis" in name)
        _sizes[model] = Size(layers, heads, _active_parameters(model, config) / layers, tower)
    return _sizes[model]


def _active_parameters(model: nn.Module, config: Any) -> float:
    """An embedding is only looked up, and a token reaches few of the experts."""
    chosen, experts = (
        next((count for name in names if isinstance(count := getattr(config, name, None), int) and count > 0), None)
        for names in (_EXPERTS_PER_TOKEN, _EXPERTS)
    )
    share = chosen / experts if chosen and experts else 1
    return sum(
        math.prod(whole_shape(each)) * (share if "experts" in name.split(".") else 1)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        for each in module.parameters(recurse=False)
    )


def call_cost(model: nn.Module, device: torch.device, row_length: float = 0) -> float:
    """The host's time for one call, as the number of tokens whose arithmetic takes as long."""
    work = _CPU_WORK if device.type == "cpu" else _ACCELERATOR_WORK
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        work = gpu.multi_processor_count * _WORK_PER_MULTIPROCESSOR.get(gpu.major, _WORK_PER_OTHER_MULTIPROCESSOR)
    size = size_of(model)
    attention = row_length / 2 * size.heads * _ATTENTION_WORK
    return work / (size.parameters_per_layer + _ELEMENTWISE_WORK + attention)


def attention_cost(model: nn.Module) -> float:
    """The work of one token's attention to one key, in tokens."""
    size = size_of(model)
    return size.heads * _ATTENTION_WORK / (size.parameters_per_layer + _ELEMENTWISE_WORK)


def pixel_cost(model: nn.Module) -> float:
    """A vision tower's work on one pixel value, in tokens."""
    size = size_of(model)
    return size.tower / _PATCH / (size.layers * (size.parameters_per_layer + _ELEMENTWISE_WORK))


def tokens_per_second(model: nn.Module, device: torch.device) -> float:
    """With their backward pass."""
    return call_cost(model, device) / (size_of(model).layers * _SECONDS_FOR_A_LAYER)
