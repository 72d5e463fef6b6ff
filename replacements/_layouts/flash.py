"""Attention over a prefix tree in one launch, with torch's variable-length flash kernel.

That operator is private, but its arguments have stayed the same while those of the public `varlen_attn` changed with
each release. It checks itself against the batched route before its first use.
"""

import functools
import sys

import numpy as np
import torch
from torch import Tensor

from patcher import _status
from replacements._layouts.batched import BatchedAttention, fused_attention
from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import PrefixTree
from replacements._layouts.visibility import Visibility
from replacements._ops.out_of_memory import is_out_of_memory

_LARGEST_HEAD, _LARGEST_HEAD_WITH_DROPOUT = 256, 192
_TOLERANCE = 0.03


class FlashAttention:
    """Planned once for a model call. Tensors come in and leave as [tokens, heads, size]."""

    def __init__(self, tree: PrefixTree, visibility: Visibility, device: torch.device) -> None:
        segments = list(visibility.trimmed(tree.segments, sys.maxsize))
        self._keys = Gather(np.concatenate([each.keys for each in segments]), tree.cached + len(tree.tokens), device)
        lengths = np.array([(0, 0), *((each.length, len(each.keys)) for each in segments)]).T
        self._offsets = [torch.as_tensor(each.cumsum(), dtype=torch.int32, device=device) for each in lengths]
        self._longest = lengths.max(1).clip(2).tolist()  # At 1 the kernel takes a route that is meant for decoding.
        window = visibility.window
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, dropout: float, scale: float | None) -> Tensor:
        # Its causal mask lines a segment's last query up with its last key.
        tensors = query.contiguous(), self._keys(key).contiguous(), self._keys(value).contiguous()
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *tensors, *self._offsets, *self._longest, dropout, True, False, scale=scale, **self._window
        )
        return outputs[0]


def serves(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    size = query.size(2)
    if size % 8 or size > (_LARGEST_HEAD_WITH_DROPOUT if dropout else _LARGEST_HEAD) or size != value.size(2):
        return False
    if not _has_kernel(query):
        return False
    if not (agrees := _agrees(query.device, query.dtype, query.size(1), key.size(1), size)):
        _status.fall_back("attention takes several launches a layer, since torch's flash kernel failed our self-check")
    return agrees


def _has_kernel(query: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    return bool(torch.backends.cuda.flash_sdp_enabled()) and torch.cuda.get_device_capability(query.device) >= (8, 0)


@functools.cache
def _agrees(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """Compares values and gradients with the batched route's in float32, with and without a window."""
    prompt = tuple(range(9))
    tree = PrefixTree([(*prompt, *range(20, 50)), (*prompt, 60, 61, 62), (70,)], share=True)
    generator = torch.Generator().manual_seed(0)

    def error(visibility: Visibility) -> float:
        shapes = [(len(tree.tokens), count, size) for count in (heads, key_heads, key_heads, heads)]
        *inputs, upstream = (torch.randn(shape, generator=generator, device="cpu").to(device) for shape in shapes)
        query, key, value = (each.requires_grad_() for each in inputs)
        rounded = query.to(dtype), key.to(dtype), value.to(dtype)
        flash = FlashAttention(tree, visibility, device)(*rounded, dropout=0.0, scale=None).float()
        kernel = functools.partial(fused_attention, dropout=0.0, scale=None)
        plain = BatchedAttention(tree, visibility, query, needs_mask=False)(query, key, value, kernel)
        actual, expected = ([each, *torch.autograd.grad(each, inputs, upstream)] for each in (flash, plain))
        gaps = [(one - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
        return torch.stack(gaps).max().item()

    # This may run inside a checkpointed layer, whose own hooks must not count our saved tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_hooks:
            return all(error(visibility) < _TOLERANCE for visibility in (Visibility(), Visibility(window=5)))
    except RuntimeError as failure:  # This build of torch lacks the kernel, or this GPU cannot run it at this size.
        if is_out_of_memory(failure):
            raise
        return False
