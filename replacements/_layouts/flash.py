"""Attention over a prefix tree in one launch, with a variable-length flash kernel: the user's own, or torch's.

torch's operator is private, but its arguments have stayed the same while those of the public `varlen_attn` changed with
each release. Each kernel checks itself against the batched route before its first use.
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
_HALF_PRECISION = (torch.bfloat16, torch.float16)
_CAUSAL, _WINDOW = Visibility(), Visibility(window=5)
_TORCH = "torch"
"""Any other kernel goes by its name as an attention implementation of transformers."""


class FlashAttention:
    """Planned once for a model call. Tensors come in and leave as [tokens, heads, size]."""

    def __init__(self, tree: PrefixTree, visibility: Visibility, device: torch.device, kernel: str = _TORCH) -> None:
        segments = list(visibility.trimmed(tree.segments, sys.maxsize))
        self._keys = Gather(np.concatenate([each.keys for each in segments]), tree.cached + len(tree.tokens), device)
        lengths = np.array([(0, 0), *((each.length, len(each.keys)) for each in segments)]).T
        self._offsets = [torch.as_tensor(each.cumsum(), dtype=torch.int32, device=device) for each in lengths]
        self._longest = lengths.max(1).clip(2).tolist()  # At 1 the kernel takes a route that is meant for decoding.
        self._window, self._kernel = visibility.window, kernel

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, dropout: float, scale: float | None) -> Tensor:
        # A flash kernel's causal mask lines a segment's last query up with its last key.
        tensors = query.contiguous(), self._keys(key).contiguous(), self._keys(value).contiguous()
        if self._kernel != _TORCH:
            return self._through_transformers(*tensors, dropout, scale)
        window = {"window_size_left": self._window - 1, "window_size_right": 0} if self._window else {}
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *tensors, *self._offsets, *self._longest, dropout, True, False, scale=scale, **window
        )
        return outputs[0]

    def _through_transformers(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor:
        """transformers loads the kernel, and knows which arguments each version takes."""
        from transformers import modeling_flash_attention_utils as utils

        size = value.size(2)
        if size < query.size(2):  # Latent attention. Not every kernel takes narrower values.
            value = torch.nn.functional.pad(value, (0, query.size(2) - size))
        # Older releases heed the offsets only beside position ids. Newer ones would search those, in every layer.
        is_old = not hasattr(utils, "lazy_import_flash_attention")
        output: Tensor = utils._flash_attention_forward(
            *(each.unsqueeze(0) for each in (query, key, value)),
            attention_mask=None,
            query_length=len(query),
            is_causal=True,
            dropout=dropout,
            position_ids=self._offsets[0].unsqueeze(0) if is_old else None,
            softmax_scale=scale,
            sliding_window=self._window,
            cu_seq_lens_q=self._offsets[0],
            cu_seq_lens_k=self._offsets[1],
            max_length_q=self._longest[0],
            max_length_k=self._longest[1],
            attn_implementation=self._kernel,
        )
        return output.squeeze(0)[..., :size]


def choose(
    implementation: str, query: Tensor, key: Tensor, value: Tensor, dropout: float, visibility: Visibility
) -> str | None:
    """The kernel for a model with this attention implementation, if any serves."""
    if "flash" in implementation and query.dtype in _HALF_PRECISION:
        # A kernel that lacks windows still serves the layers that have none.
        if _passes(implementation, query, key, value, _WINDOW if visibility.window else _CAUSAL):
            return implementation
        _status.fall_back(f"torch's attention runs in place of {implementation}, which failed our self-check")
    return _TORCH if implementation != "eager" and serves(query, key, value, dropout) else None


def serves(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether torch's kernel does."""
    size = query.size(2)
    if size % 8 or size > (_LARGEST_HEAD_WITH_DROPOUT if dropout else _LARGEST_HEAD) or size != value.size(2):
        return False
    if not _has_kernel(query):
        return False
    if not (agrees := all(_passes(_TORCH, query, key, value, each) for each in (_CAUSAL, _WINDOW))):
        _status.fall_back("attention takes several launches a layer, since torch's flash kernel failed our self-check")
    return agrees


def _has_kernel(query: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in _HALF_PRECISION:
        return False
    return bool(torch.backends.cuda.flash_sdp_enabled()) and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _passes(kernel: str, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> bool:
    heads = query.shape[1:], key.shape[1:], value.shape[1:], (query.size(1), value.size(2))
    return _agrees(kernel, query.device, query.dtype, heads, visibility)


@functools.cache
def _agrees(
    kernel: str, device: torch.device, dtype: torch.dtype, heads: tuple[tuple[int, ...], ...], visibility: Visibility
) -> bool:
    """Compares values and gradients with the batched route's in float32.

    `heads` has their number and size for the queries, keys, values and output.
    """
    prompt = tuple(range(9))
    tree = PrefixTree([(*prompt, *range(20, 50)), (*prompt, 60, 61, 62), (70,)], share=True)
    generator = torch.Generator().manual_seed(0)

    def error() -> float:
        shapes = [(len(tree.tokens), *each) for each in heads]
        *inputs, upstream = (torch.randn(shape, generator=generator, device="cpu").to(device) for shape in shapes)
        query, key, value = (each.requires_grad_() for each in inputs)
        rounded = query.to(dtype), key.to(dtype), value.to(dtype)
        flash = FlashAttention(tree, visibility, device, kernel)(*rounded, dropout=0.0, scale=None).float()
        fused = functools.partial(fused_attention, dropout=0.0, scale=None)
        plain = BatchedAttention(tree, visibility, query, needs_mask=False)(query, key, value, fused)
        actual, expected = ([each, *torch.autograd.grad(each, inputs, upstream)] for each in (flash, plain))
        gaps = [(one - other).norm() / other.norm() for one, other in zip(actual, expected, strict=True)]
        return torch.stack(gaps).max().item()

    # This may run inside a checkpointed layer, whose own hooks must not count our saved tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_hooks:
            return error() < _TOLERANCE
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as failure:
        # The kernel is missing, has no backward pass, or cannot run at this size on this GPU. FlashAttention 4 asserts.
        if is_out_of_memory(failure):
            raise
        return False
