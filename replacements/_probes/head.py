"""Measures what a model does to its logits after the last linear layer, and checks our head against it.

No config name is read. The probe puts known values where the layer's output goes, and sees what comes out.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed import sharding
from replacements._distributed.engine import engine_of
from replacements._model.head import LogitRule, head_replaced, runs_in_float32
from replacements._ops.backends.base import Activation
from replacements._ops.head.function import score_tokens
from replacements._probes.harness import plain_batch, probing
from replacements._step_aside import OwnLogits

_REAL = 4  # positions that keep the layer's true output
_PLANTED = 4  # positions that get ours: tiny, huge, and two sweeps
_TINY, _HUGE = 2.0**-20, 2.0**40


class _HeadCall(NamedTuple):
    hidden: Tensor
    dtype: torch.dtype
    products: Tensor


def measure_logit_rule(model: nn.Module, head: nn.Linear, device: torch.device) -> LogitRule:
    """Raises OwnLogits unless the model's logits are a scale and a soft cap of the head's output."""
    calls: list[_HeadCall] = []
    length = _REAL + _PLANTED

    def plant(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.ndim != 3 or output.size(0) != 1 or output.size(1) < length or len(arguments) != 1:
            raise OwnLogits("the model's head is not given one state for each token")
        products = output.to(torch.float32, copy=True)
        products[0, -_PLANTED:] = _planted(output.size(2)).to(output.device)
        calls.append(_HeadCall(arguments[0], output.dtype, products.clone()))
        torch.set_grad_enabled(True)  # From here on, only a parameter can give the logits a gradient.
        return products

    def call_model() -> Any:
        with probing(model, device, "the probe of its head"), sharding.outputs_uncast(model, head):
            return model(**plain_batch(model, device, 1, length), use_cache=False)

    with head.register_forward_hook(plant):
        output = call_model()
    logits: Any = getattr(output, "logits", None)
    if len(calls) != 1 or not isinstance(logits, Tensor) or logits.shape != calls[0].products.shape:
        raise OwnLogits("the model's logits are not the output of one call of its head")
    if logits.requires_grad:
        raise OwnLogits("the model has trainable parameters after its head")

    hidden, dtype, products = calls[0]
    logits = logits[0, -length:].float().to(products.device)
    rule = _fit(tiny=logits[_REAL, 0].item(), huge=logits[_REAL + 1, 0].item())
    if not torch.allclose(logits, rule.apply(products[0, -length:]), rtol=1e-5, atol=1e-7, equal_nan=True):
        raise OwnLogits("the model changes its logits by more than a scale and a soft cap")

    def agreement(_: Tensor) -> tuple[Tensor]:
        return (_agrees(head, rule, hidden[0, -length:-_PLANTED], logits[:_REAL], dtype),)

    # A sharded or offloaded weight exists only during the layer's own call.
    if engine_of(model).joint_forward or head.weight.is_meta:
        with head_replaced(model, head, agreement):
            (agrees,), _ = call_model()
    else:
        (agrees,) = agreement(hidden)
    if not agrees.all():
        raise OwnLogits("our head does not reproduce the model's own logits")
    return rule


def _planted(vocabulary: int) -> Tensor:
    sweep = torch.linspace(-8, 8, vocabulary, dtype=torch.float32, device="cpu").sinh()
    return torch.stack([torch.full_like(sweep, _TINY), torch.full_like(sweep, _HUGE), sweep, 3 - sweep])


def _fit(tiny: float, huge: float) -> LogitRule:
    scale = tiny / _TINY
    if not (math.isfinite(scale) and math.isfinite(huge)) or (scale != 0 and huge == 0):
        raise OwnLogits("the model masks some of its logits")
    return LogitRule(scale, abs(huge) if abs(huge) < abs(scale) * _HUGE / 2 else None)


@torch.no_grad()
def _agrees(head: nn.Linear, rule: LogitRule, hidden: Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Our head, on this device's back end, against the model's true logits."""
    middle = logits[2:].argsort(1)[:, logits.size(1) // 2]  # `median` has no deterministic CUDA kernel.
    targets = torch.stack([logits[0].argmax(), logits[1].argmin(), *middle])
    hidden = hidden.to(head.weight.device, torch.float32 if runs_in_float32(head) else hidden.dtype)
    activation = Activation.of(rule.scale, rule.softcap, 1.0)
    ours, _ = score_tokens(hidden, head.weight, head.bias, targets.to(hidden.device), activation)
    theirs = logits.log_softmax(1).gather(1, targets.unsqueeze(1)).squeeze(1)
    # The model rounds its logits to `dtype`; float32 products may have run as TF32.
    tolerance = 4 * max(torch.finfo(dtype).eps, 2.0**-10) * max(logits.abs().max().item(), 1.0)
    return torch.isclose(ours.to(theirs.device), theirs, rtol=0, atol=tolerance, equal_nan=True)
