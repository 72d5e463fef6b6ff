"""The head's forward and backward passes.

Matrix products: 1 without a gradient, 2 with a frozen head, 4 with a trainable one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from replacements._ops.backends import choice
from replacements._ops.backends.base import SMALLEST_GAP, Activation, Backend, RowScores, row_gradients
from replacements._ops.derivatives import first_order_only, require_plain_autograd
from replacements._ops.head import products
from replacements._ops.head.tiling import Tiling

# Lifts small probabilities clear of float16's underflow. A power of two, so it costs no precision.
_FLOAT16_GAIN = 2.0**14


class _Settings(NamedTuple):
    backend: Backend
    dtype: torch.dtype
    activation: Activation
    keep_direction: bool


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    activation: Activation,
    *,
    entropy_will_train: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of [tokens, hidden size] states. `targets` must be in range.

    `entropy_will_train` is only a hint: it spares a product that the backward pass would have to repeat.
    """
    device = hidden.device
    backend = choice.backend_for(device)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    keep_direction = torch.is_grad_enabled() and hidden.requires_grad and frozen and not entropy_will_train
    settings = _Settings(backend, backend.tile_dtype(dtype, device), activation, keep_direction)
    count = len(hidden)
    if filler := -count % products.row_multiple(device, settings.dtype):
        hidden, targets = (torch.cat([each, each[-1:].expand(filler, *each.shape[1:])]) for each in (hidden, targets))
    with torch.autocast(device.type, enabled=False):
        logprobs, entropy = _Head.apply(hidden, weight, bias, targets, settings)  # type: ignore[no-untyped-call]
    return (logprobs[:count], entropy[:count]) if filler else (logprobs, entropy)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        backend, dtype, activation, keep_direction = settings
        tiling = Tiling(backend, dtype, hidden, weight, bias, targets, activation)
        gain = _FLOAT16_GAIN if dtype == torch.float16 else 1.0
        sums = hidden.new_zeros(len(hidden), 4, dtype=torch.float32)
        sums[:, 0] = torch.finfo(torch.float32).min
        direction = hidden.new_zeros(hidden.shape, dtype=torch.float32) if keep_direction else None
        for columns, strip in tiling.strips():
            for rows, tile in tiling.tiles(columns, strip):
                backend.fold(tile, sums[rows], None if direction is None else direction[rows], gain)
                if direction is not None:
                    products.accumulate(direction[rows], tile.products, strip)

        result = _finish(sums, activation)
        if direction is not None:
            target_weights = weight.index_select(0, targets).to(dtype)
            _finish_direction(direction, target_weights, sums, result.logprobs, activation, gain)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, targets, direction, *result)
        return result.logprobs, result.entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        require_plain_autograd(grad_logprobs, grad_entropy)
        saved = ctx.saved_tensors
        gradients = _gradients(saved, ctx.settings, ctx.needs_input_grad[:3], grad_logprobs, grad_entropy)
        return *(first_order_only(each, (*saved[:3], grad_logprobs, grad_entropy)) for each in gradients), None, None


@torch.no_grad()
def _gradients(
    saved: tuple[Any, ...],
    settings: _Settings,
    needs: tuple[bool, ...],
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Those of the hidden states, the weight and the bias."""
    hidden, weight, bias, targets, direction, *scores = saved
    if direction is not None and grad_entropy is None and grad_logprobs is not None:
        return (direction * grad_logprobs.unsqueeze(1)).to(hidden.dtype), None, None

    backend, dtype, activation, _ = settings
    gradients = row_gradients(RowScores(*scores), grad_logprobs, grad_entropy, activation.inner * activation.outer)
    needs_hidden, needs_weight, needs_bias = needs
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needs_hidden else None
    grad_weight = weight.new_empty(weight.shape) if needs_weight else None
    grad_bias = bias.new_zeros(bias.shape, dtype=torch.float32) if needs_bias else None
    with torch.autocast(hidden.device.type, enabled=False):
        tiling = Tiling(backend, dtype, hidden, weight, bias, targets, activation)
        _recompute(backend, tiling, gradients, grad_hidden, grad_weight, grad_bias)
    return grad_hidden, grad_weight, grad_bias


def _finish(sums: Tensor, activation: Activation) -> RowScores:
    others_peak, mass, moment, target = sums.unbind(1)
    peak = torch.maximum(others_peak, target)
    target_gap = (target - peak) * activation.outer
    others_gap = ((others_peak - peak) * activation.outer).clamp(min=2 * SMALLEST_GAP)
    others_weight, target_weight = others_gap.exp(), target_gap.exp()
    # One of the two weights is exactly 1, so this is the whole mass less 1, with nothing cancelled.
    excess = torch.where(target_gap == 0, mass * others_weight, (mass - 1) + target_weight)
    log_mass = excess.log1p()
    moment = others_weight * (moment + mass * others_gap) + target_weight * target_gap.clamp(min=2 * SMALLEST_GAP)
    return RowScores(target_gap - log_mass, log_mass - moment / (1 + excess), peak, log_mass)


def _finish_direction(
    direction: Tensor,
    target_weights: Tensor,
    sums: Tensor,
    logprobs: Tensor,
    activation: Activation,
    gain: float,
) -> None:
    """Turns the others' weighted sum into d logprob / d hidden = (1 - p) * (target's weights - others' mean)."""
    _, mass, _, target = sums.unbind(1)
    factor = -logprobs.expm1() * (activation.inner * activation.outer)
    slope = 1 - target * target if activation.capped else 1.0
    direction.mul_((-factor / (gain * mass.clamp(min=1))).unsqueeze(1))
    direction.addcmul_(target_weights, (factor * slope).unsqueeze(1))


def _recompute(
    backend: Backend,
    tiling: Tiling,
    gradients: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """Fills the gradients that are wanted. `grad_weight` starts empty, and the others at zero."""
    scratch = None
    if grad_weight is not None and len(gradients) == 0:
        grad_weight.zero_()
        return
    if grad_weight is not None and grad_weight.dtype != torch.float32:
        scratch = gradients.new_empty(tiling.columns, grad_weight.size(1))
    for columns, strip in tiling.strips():
        strip_total = None
        if grad_weight is not None:
            strip_total = grad_weight[columns] if scratch is None else scratch[: len(strip)]
        for rows, tile in tiling.tiles(columns, strip):
            backend.differentiate(tile, gradients[rows])
            if grad_hidden is not None:
                products.accumulate(grad_hidden[rows], tile.products, strip)
            if strip_total is not None:
                products.accumulate(strip_total, tile.products.T, tiling.hidden[rows], first=rows.start == 0)
            if grad_bias is not None:
                grad_bias[columns] += tile.products.sum(0, dtype=torch.float32)
        if grad_weight is not None and scratch is not None:
            grad_weight[columns] = scratch[: len(strip)]
