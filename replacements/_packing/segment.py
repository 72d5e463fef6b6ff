"""Attention for one segment: its queries are the last of the tokens that it has keys for."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import pad, scaled_dot_product_attention

from replacements._packing.visibility import Visibility
from replacements._step_aside import StepAside

_SMALLEST_BLOCK = 512


class SegmentAttention:
    """One layer's attention. Tensors come in as [1, heads, tokens, size] and leave as [1, tokens, heads, size]."""

    def __init__(self, layer: nn.Module, visibility: Visibility, options: dict[str, Any], *, eager: bool) -> None:
        self._layer = layer
        self._visibility = visibility
        self._options = options
        self._eager = eager

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        total = key.size(2)
        start = total - query.size(2)
        window = self._visibility.window
        if window is None or total <= window:
            if self._eager:
                return self._masked(query, key, value, range(start, total), range(total))
            return self._causal(query, key, value)

        # A block of queries reaches back one window at most, so the cost is linear in the length.
        outputs = []
        for block in query.split(max(window, _SMALLEST_BLOCK), dim=2):
            queries = range(start, start + block.size(2))
            keys = range(max(0, start - window), queries.stop)
            seen = (tensor[:, :, keys.start : keys.stop] for tensor in (key, value))
            outputs.append(self._masked(block, next(seen), next(seen), queries, keys))
            start = queries.stop
        return torch.cat(outputs, dim=1)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, context = query.size(2), key.size(2) - query.size(2)
        if context and (2 * context > length or length < _SMALLEST_BLOCK):
            return self._fused(query, key, value, _lower_right(length, key.size(2)), causal=False)
        # For a long completion of a short prompt, a few idle queries buy the causal kernel, which skips masked blocks.
        square = pad(query, (0, 0, context, 0)) if context else query
        return self._fused(square, key, value, None, causal=True)[:, context:]

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, queries: range, keys: range) -> Tensor:
        mask = self._visibility.additive_mask(queries, keys, like=query)
        if not self._eager:
            return self._fused(query, key, value, mask, causal=False)
        # The model's own function, with whatever soft cap or sinks it has.
        function = getattr(sys.modules[type(self._layer).__module__], "eager_attention_forward", None)
        if function is None:
            raise StepAside("the model has no eager attention function to call for each segment")
        output: Tensor = function(self._layer, query, key, value, mask, **self._options)[0]
        return output

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, causal: bool) -> Tensor:
        dropout, scale = self._options.get("dropout", 0.0), self._options.get("scaling")
        groups = query.size(1) // key.size(1)
        grouped = groups > 1 and _takes_grouped_keys(query, key, value, mask, dropout)
        if groups > 1 and not grouped:
            key, value = repeated_heads(key, groups), repeated_heads(value, groups)
        output = scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)
        return output.transpose(1, 2)


def repeated_heads(states: Tensor, copies: int) -> Tensor:
    """Each head of [1, heads, tokens, size], `copies` times in a row."""
    return states.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)


def _lower_right(queries: int, keys: int) -> Tensor:
    # torch's `causal_lower_right` reserves 2 * queries * keys floats, and fails under a dispatch mode.
    bias = Tensor._make_subclass(CausalBias, torch.empty(0))
    bias.variant, bias.seq_len_q, bias.seq_len_kv = CausalVariant.LOWER_RIGHT, queries, keys
    return bias


def _takes_grouped_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """On a GPU only the flash kernel does. For the others, grouped keys would mean no fused kernel at all."""
    if not query.is_cuda:
        return query.is_cpu
    dense = type(mask) is Tensor
    parameters = torch.backends.cuda.SDPAParams(query, key, value, None, dropout, False, True)
    return not dense and torch.backends.cuda.can_use_flash_attention(parameters)
