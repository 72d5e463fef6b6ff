"""Copies packed tokens into the order that a kernel or a module needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._layouts.prefix_tree import Indices


class Gather:
    """Selects along the first dimension, which has `count` entries. Selecting them all in order copies nothing."""

    def __init__(self, indices: Indices, count: int, device: torch.device) -> None:
        in_order = np.array_equal(indices, np.arange(count))
        self._indices = None if in_order else torch.as_tensor(indices, device=device)
        self._repeats = len(indices) > count or np.bincount(indices, minlength=1).max() > 1

    def __call__(self, states: Tensor) -> Tensor:
        if self._indices is None:
            return states
        indices = self._indices.to(states.device)  # A model's layers may be on several.
        if not self._repeats:
            return states.index_select(0, indices)
        selected: Tensor = _Select.apply(states, indices)  # type: ignore[no-untyped-call]
        return selected


class _Select(torch.autograd.Function):
    """`index_select`, with its gradient summed in float32: a shared prompt gets a term from each completion.

    It saves no tensor. One would set off a layer's recomputation earlier than on a rank that gathers nothing, and under
    ZeRO-3 the two would then wait for each other.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, indices: Tensor) -> Tensor:
        ctx.indices, ctx.shape = indices, states.shape
        return states.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.promote_types(gradient.dtype, torch.float32))
        return total.index_add_(0, ctx.indices, gradient.to(total.dtype)), None
