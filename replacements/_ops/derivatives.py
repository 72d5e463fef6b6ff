"""Our kernels give first derivatives in reverse mode. Any other is refused, where torch would give a wrong number."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_ADVICE = "Use log_softmax on full logits for that"


def require_plain_autograd(*tensors: Tensor | None) -> None:
    """Takes an operator's inputs, or in its backward pass the upstream gradients."""
    present = [each for each in tensors if each is not None]
    if torch._C._are_functorch_transforms_active() or any(map(torch._C._functorch.is_legacy_batchedtensor, present)):
        raise RuntimeError(f"grpo-patcher's operators do not run under a torch.func transform or vmap. {_ADVICE}")
    if any(forward_ad.unpack_dual(each).tangent is not None for each in present):
        raise RuntimeError(f"grpo-patcher's operators have no forward-mode derivative. {_ADVICE}")


def first_order_only(gradient: Tensor | None, sources: Iterable[Tensor | None]) -> Tensor | None:
    """Under `create_graph`, makes it an error to differentiate `gradient` with respect to anything behind `sources`.

    torch's `once_differentiable` does so only for the upstream gradients, and takes the inputs for constants.
    """
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    guarded: Tensor = _NoDerivative.apply(gradient, *sources)  # type: ignore[no-untyped-call]
    return guarded


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(f"grpo-patcher's operators have no second derivative. {_ADVICE}")
