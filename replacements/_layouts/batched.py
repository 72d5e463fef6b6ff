"""Attention over a prefix tree on any device: segments of similar size are padded into a few batched calls."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import PrefixTree, Segment
from replacements._layouts.visibility import Visibility

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From [batch, heads, tokens, size] to [batch, tokens, heads, size]. Without an additive mask it is causal."""

_SHORTEST_CLASS = 64
# A fused kernel skips masked keys only in blocks of about this many.
_BLOCK = 512
# On a GPU, torch copies a mask in every layer unless its rows are a multiple of this.
_MASK_ALIGNMENT = 16


class _Bucket(NamedTuple):
    query: Gather
    key: Gather
    size: int
    mask: Tensor | None


class BatchedAttention:
    """Planned once for a model call. Tensors come in and leave as [tokens, heads, size]."""

    def __init__(self, tree: PrefixTree, visibility: Visibility, like: Tensor, *, needs_mask: bool) -> None:
        window, device, tokens = visibility.window, like.device, len(tree.tokens)
        classes: dict[tuple[bool, int, int], list[Segment]] = {}
        for segment in visibility.trimmed(tree.segments, max(window or 0, _BLOCK)):
            keys = len(segment.keys)
            # After a short prefix, idle queries in its place buy the causal kernel, which skips masked blocks.
            square = not needs_mask and _BLOCK < keys <= min(2 * segment.length, window or keys)
            sizes = _size_class(keys if square else segment.length), _size_class(keys)
            classes.setdefault((square, *sizes), []).append(segment)

        self._buckets: list[_Bucket] = []
        sources, done = np.empty(tokens, np.int64), 0
        for (square, *_), segments in classes.items():
            offsets = np.array([0 if square else segment.prefix_length for segment in segments])
            width = max(len(segment.keys) for segment in segments)
            height = max(len(segment.keys) - offset for segment, offset in zip(segments, offsets, strict=True))
            masked = needs_mask or offsets.any() or width > (window or width)
            if masked and window:
                width = int(offsets.max()) + height  # So that a padding query, too, has a key in its window.
            if masked and not like.is_cpu:
                width += -width % _MASK_ALIGNMENT
            key_indices = np.stack([each.keys.take(np.arange(width), mode="clip") for each in segments])
            order = np.arange(height)[:: -1 if masked else 1]  # See `_mask`.
            query_indices = np.take_along_axis(key_indices, np.minimum(offsets[:, None] + order, width - 1), 1)
            for segment, offset in zip(segments, offsets, strict=True):
                own = np.arange(segment.prefix_length, len(segment.keys))
                sources[segment.keys[own] - tree.cached] = done + order[own - offset]
                done += height
            queries = Gather((query_indices.ravel() - tree.cached).clip(0), tokens, device)
            mask = _mask(offsets, height, width, window, like) if masked else None
            self._buckets.append(
                _Bucket(queries, Gather(key_indices.ravel(), tree.cached + tokens, device), len(segments), mask)
            )
        self._repack = Gather(sources, done, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        outputs = []
        for bucket in self._buckets:
            parts = bucket.query(query), bucket.key(key), bucket.key(value)
            queries, keys, values = (part.unflatten(0, (bucket.size, -1)).transpose(1, 2) for part in parts)
            outputs.append(kernel(queries, keys, values, bucket.mask).flatten(0, 1))
        return self._repack(outputs[0] if len(outputs) == 1 else torch.cat(outputs))


def _size_class(length: int) -> int:
    return (max(length, _SHORTEST_CLASS) - 1).bit_length()


def _mask(offsets: np.ndarray, height: int, width: int, window: int | None, like: Tensor) -> Tensor:
    """An additive mask that all layers share. Each segment's queries start at its offset among the keys.

    The queries are in reverse order, so an entry depends only on row + column, and one vector holds the whole matrix.
    """
    offsets = offsets[:1] if (offsets == offsets[0]).all() else offsets
    distances = (offsets[:, None] + height - 1) - np.arange(height + width - 1)
    hidden = torch.as_tensor((distances < 0) | (distances >= (window or np.inf)), device=like.device)
    vectors = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)
    mask = vectors.unfold(1, width, 1).unsqueeze(1)
    return mask if like.is_cpu else mask.contiguous()


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, dropout: float, scale: float | None
) -> Tensor:
    groups = query.size(1) // key.size(1)
    # Given grouped keys, torch would fall back to unfused attention: on a GPU, and in older releases on a CPU too.
    if groups > 1 and not (query.is_cpu and _cpu_kernel_takes_groups()):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    causal, grouped = mask is None, groups > 1
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped
    )
    return output.transpose(1, 2)


@functools.cache
def _cpu_kernel_takes_groups() -> bool:
    query, key = (torch.zeros(1, heads, 2, 8, dtype=torch.float32, device="cpu") for heads in (2, 1))
    return torch._fused_sdp_choice(query, key, key, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value
