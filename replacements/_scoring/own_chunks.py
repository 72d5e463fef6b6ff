"""Scores a model's own logits a chunk at a time. The backward pass computes each chunk again."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from patcher import _flags
from replacements._model.own_head import OwnHead
from replacements._model.swap import ModuleSettings, swapped
from replacements._ops.backends.base import FLOAT_DTYPES
from replacements._ops.head.api import check_targets, checked_activation
from replacements._ops.selected.function import score_positions

# Each chunk reads the whole weight, so it is far larger than a tile. A GPU needs a thousand tokens to hide that.
_CPU_CHUNK_MB, _ACCELERATOR_CHUNK_MB = 128, 640
_HALVES = (torch.bfloat16, torch.float16)


def chunk_bytes(device: torch.device) -> int:
    """Of one chunk's logits, in float32."""
    return int(
        (_flags.current().chunk_mb or (_CPU_CHUNK_MB if device.type == "cpu" else _ACCELERATOR_CHUNK_MB)) * 2**20
    )


def score_in_chunks(
    model: nn.Module, head: OwnHead, states: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, for at least one state."""
    size = max(1, chunk_bytes(states.device) // (4 * head.vocabulary))
    check_targets(targets, head.vocabulary)  # Once, since the host has to wait for it.
    scale = checked_activation(1.0, None, temperature).outer
    modules = head.modules(model) if torch.is_grad_enabled() else []
    sums = _float32_sums(modules) if len(states) > size else {}
    first_time = ModuleSettings([])

    def score(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # A weight that autocast cast once for all chunks would sum their gradients in half precision.
        torch.clear_autocast_cache()
        summing = ((owner, _summing(owner, own_sums)) for owner, own_sums in sums.items())
        with first_time.restored(), swapped("_parameters", summing):
            logits = head.logits(model, states)
        logits = logits if logits.dtype in FLOAT_DTYPES else logits.float()
        every = torch.arange(len(logits), device=logits.device)
        return score_positions(logits.resolve_neg(), every, targets.to(logits.device), scale)

    parts = [
        torch.utils.checkpoint.checkpoint(score, *chunk, use_reentrant=False)
        if torch.is_grad_enabled()
        else score(*chunk)
        for chunk in zip(states.split(size), targets.split(size), strict=True)
    ]
    first_time = ModuleSettings(modules)  # By the backward pass, the caller may have switched adapters or left a mode.
    logprobs, entropy = map(torch.cat, zip(*parts, strict=True))
    return logprobs, entropy


class _Total:
    """Where the chunks' gradients of one half-precision parameter add up, in float32 and in place."""

    def __init__(self, parameter: Tensor) -> None:
        self.gradients: list[Tensor] = []
        """Holds the sum while a backward pass runs."""
        self.link: Tensor = _Sum.apply(parameter, self.gradients)  # type: ignore[no-untyped-call]

    def stand_in(self, parameter: Tensor) -> Tensor:
        values: Tensor = _Share.apply(parameter.detach(), self.link, self.gradients)  # type: ignore[no-untyped-call]
        return values


def _float32_sums(owners: list[nn.Module]) -> dict[nn.Module, dict[str, _Total]]:
    sums: dict[nn.Module, dict[str, _Total]] = {}
    for owner in owners:
        for name, parameter in owner._parameters.items():
            if parameter is not None and parameter.requires_grad and parameter.dtype in _HALVES:
                sums.setdefault(owner, {})[name] = _Total(parameter)
    return sums


def _summing(owner: Any, sums: dict[str, _Total]) -> dict[str, Any]:
    parameters: dict[str, Any] = owner._parameters
    return parameters | {name: total.stand_in(parameters[name]) for name, total in sums.items()}


class _Sum(torch.autograd.Function):
    """Gives a scalar that every chunk depends on. So its backward pass runs after theirs, and hands on the sum."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, gradients: list[Tensor]) -> Tensor:
        ctx.gradients = gradients
        return parameter.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.gradients.pop() if ctx.gradients else None, None


class _Share(torch.autograd.Function):
    """The parameter's values. Their gradient is added to the sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, link: Tensor, gradients: list[Tensor]) -> Tensor:
        ctx.gradients = gradients
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        if ctx.gradients:
            ctx.gradients[0].add_(gradient)
        else:
            ctx.gradients.append(gradient.float())
        return None, gradient.new_zeros(()), None
