"""Scores a model's own logits a chunk at a time. The backward pass computes each chunk again."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from patcher import _flags
from replacements._model.own_head import OwnHead
from replacements._model.swap import Snapshot, swapped
from replacements._ops.selected.api import score_logits

# Each chunk reads the whole weight, so it is far larger than a CPU's tile.
_CHUNK_MB = 128
_HALVES = (torch.bfloat16, torch.float16)


def score_in_chunks(
    model: nn.Module, head: OwnHead, states: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, for at least one state."""
    size = max(1, int((_flags.current().chunk_mb or _CHUNK_MB) * 2**20) // (4 * head.vocabulary))
    modules = head.modules(model) if torch.is_grad_enabled() else []
    sums = _float32_sums(modules) if len(states) > size else {}
    first_time = Snapshot([])

    def score(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # A weight that autocast cast once for all chunks would sum their gradients in half precision.
        torch.clear_autocast_cache()
        summing = ((owner, _summing(owner, own_sums)) for owner, own_sums in sums.items())
        with first_time.restored(), swapped("_parameters", summing):
            logits = head.logits(model, states)
        return score_logits(logits, targets, temperature)

    parts = [
        checkpoint(score, *chunk, use_reentrant=False) if torch.is_grad_enabled() else score(*chunk)
        for chunk in zip(states.split(size), targets.split(size), strict=True)
    ]
    first_time = Snapshot(modules)  # By the backward pass, the caller may have switched adapters or left a mode.
    logprobs, entropy = map(torch.cat, zip(*parts, strict=True))
    return logprobs, entropy


def _float32_sums(owners: list[nn.Module]) -> dict[nn.Module, dict[str, Tensor]]:
    """For each half-precision parameter that trains, a float32 tensor where the chunks' gradients add up."""
    sums: dict[nn.Module, dict[str, Tensor]] = {}
    for owner in owners:
        for name, parameter in owner._parameters.items():
            if parameter is not None and parameter.requires_grad and parameter.dtype in _HALVES:
                sums.setdefault(owner, {})[name] = _Sum.apply(parameter)  # type: ignore[no-untyped-call]
    return sums


def _summing(owner: Any, sums: dict[str, Tensor]) -> dict[str, Any]:
    parameters: dict[str, Any] = owner._parameters
    shares = {name: _Share.apply(parameters[name].detach(), total) for name, total in sums.items()}  # type: ignore[no-untyped-call]
    return parameters | shares


class _Sum(torch.autograd.Function):
    """Shaped like the parameter, without taking memory. Its gradient goes to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return parameter.new_zeros((), dtype=torch.float32).expand_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Share(torch.autograd.Function):
    """The parameter's values. Their gradient goes to the sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, total: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.float()
