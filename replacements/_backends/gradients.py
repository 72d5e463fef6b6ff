"""Turns the gradients of log-probabilities and entropies into what a back end differentiates with."""

from typing import NamedTuple

import torch
from torch import Tensor

from replacements._backends.base import SMALLEST_GAP


class RowScores(NamedTuple):
    """Each token's distribution, once the target has joined the other columns."""

    logprobs: Tensor
    entropy: Tensor
    peak: Tensor
    log_mass: Tensor


def row_gradients(rows: RowScores, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, scale: float) -> Tensor:
    """For a logit: d logprob = [is the target] - p, and d entropy = -p * (log p + entropy)."""
    zeros = torch.zeros_like(rows.logprobs)
    of_logprobs = zeros if grad_logprobs is None else grad_logprobs * scale
    of_entropy = zeros if grad_entropy is None else grad_entropy * scale
    target_entropy = rows.logprobs.exp() * (rows.logprobs.clamp(min=2 * SMALLEST_GAP) + rows.entropy)
    target = -of_logprobs * rows.logprobs.expm1() - of_entropy * target_entropy
    constant = -of_logprobs - of_entropy * rows.entropy
    return torch.stack([rows.peak, rows.log_mass, constant, -of_entropy, target], dim=1)
