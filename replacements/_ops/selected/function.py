"""The forward and backward passes over chosen rows of logits, which are read where they lie."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from replacements._ops.backends import choice
from replacements._ops.backends.base import Backend, Rows, RowScores, row_gradients
from replacements._ops.backends.chunks import row_chunks
from replacements._ops.derivatives import first_order_only, require_plain_autograd


def score_positions(logits: Tensor, positions: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies at distinct `positions` of the flattened batch. `targets` must be in range."""
    backend = choice.backend_for(logits.device)
    logprobs, entropy = _Score.apply(logits, positions, targets, scale, backend)  # type: ignore[no-untyped-call]
    return logprobs, entropy


def unravel(positions: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    """As `torch.unravel_index`, which imports sympy on its first call and copies to the device on each."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(positions % size)
        positions = positions // size
    return positions, *reversed(indices)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, positions: Tensor, targets: Tensor, scale: float, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        scores = logits.new_empty(len(positions), 4, dtype=torch.float32)
        for chunk, rows in _located(logits, positions, targets, scale):
            scores[chunk] = backend.score_rows(rows)
        ctx.scale, ctx.backend = scale, backend
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, positions, targets, scores)
        return scores[:, 0].clone(), scores[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        require_plain_autograd(grad_logprobs, grad_entropy)
        logits, positions, targets, scores = ctx.saved_tensors
        with torch.no_grad():
            gradients = row_gradients(RowScores(*scores.unbind(1)), grad_logprobs, grad_entropy, ctx.scale)
            into = logits.new_empty(logits.shape[:-1].numel(), logits.size(-1))
            if len(positions) < len(into):
                into.zero_()
            for chunk, rows in _located(logits, positions, targets, ctx.scale):
                ctx.backend.differentiate_rows(rows, gradients[chunk], into, positions[chunk])
        return first_order_only(into.view(logits.shape), (logits, grad_logprobs, grad_entropy)), None, None, None, None


def _located(logits: Tensor, positions: Tensor, targets: Tensor, scale: float) -> Iterator[tuple[slice, Rows]]:
    """The rows, with no copy even of a slice such as `logits[:, :-1]`, which `reshape` would copy whole."""
    if len(positions) == 0:
        return
    logits, vocabulary = logits.detach().unsqueeze(0), logits.size(-1)  # A single row has no batch dimension.
    indices = unravel(positions, logits.shape[:-1])
    if logits.stride(-1) == 1:
        span = 1 + sum((size - 1) * stride for size, stride in zip(logits.shape, logits.stride(), strict=True))
        starts = torch.zeros_like(positions)
        for index, stride in zip(indices, logits.stride(), strict=False):
            starts.add_(index, alpha=stride)
        yield slice(None), Rows(logits.as_strided((span,), (1,)), starts, targets, vocabulary, scale)
        return
    for chunk in row_chunks(len(positions), vocabulary, logits.device):
        copy = logits[tuple(index[chunk] for index in indices)].contiguous().view(-1)
        starts = torch.arange(0, len(copy), vocabulary, device=copy.device)
        yield chunk, Rows(copy, starts, targets[chunk], vocabulary, scale)
