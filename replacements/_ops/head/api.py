"""`linear_logprobs`: checks its arguments, and leaves out the masked tokens."""

import sys
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from patcher import _flags
from replacements._ops.backends.base import FLOAT_DTYPES, Activation
from replacements._ops.derivatives import require_plain_autograd
from replacements._ops.head.function import score_tokens

IGNORED_TARGET = -100
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    entropy: bool = False,
) -> TokenScores:
    """The log-probability of each target, and optionally the entropy, without ever holding full logits.

    The logits are `cap(logit_scale * (hidden @ weight.T + bias)) / temperature`, where
    `cap(z) = softcap * tanh(z / softcap)`. Under `PATCHER_BATCH_INVARIANT`, each sequence (the last dimension of
    `targets`) is scored on its own.

    Args:
        hidden: [..., hidden size], in float32, bfloat16 or float16.
        weight: [vocabulary, hidden size], of the same dtype unless autocast is on. So is `bias`.
        targets: [...] token ids. A target of -100 is masked; any other out of range is an error.
        mask: [...], zero where a position is masked. Such a position gives 0 and gets no gradient.

    Returns:
        `.logprobs` and `.entropy` (None unless asked for): float32, shaped like `targets`.
    """
    _check_tensors(hidden, weight, targets, bias, mask)
    require_plain_autograd(hidden, weight, bias)
    activation = checked_activation(logit_scale, softcap, temperature)
    flat_targets = targets.reshape(-1).long()
    scored = flat_targets != IGNORED_TARGET
    if mask is not None:
        scored &= mask.reshape(-1) != 0
    positions = scored.nonzero().squeeze(1)
    chosen = flat_targets[positions]
    check_targets(chosen, weight.size(0))

    rows = hidden.reshape(flat_targets.numel(), hidden.size(-1))
    if len(positions) < len(rows):
        rows = rows.index_select(0, positions)
    counts = [len(rows)]
    if _flags.current().batch_invariant and targets.ndim > 1 and len(rows) > 0:
        counts = [count for count in scored.view(-1, targets.size(-1)).sum(1).tolist() if count]
    parts = [
        score_tokens(states, weight, bias, ids, activation)
        for states, ids in zip(rows.split(counts), chosen.split(counts), strict=True)
    ]
    logprobs, entropies = map(torch.cat, zip(*parts, strict=True))
    return TokenScores(spread(logprobs, positions, targets), spread(entropies, positions, targets) if entropy else None)


def spread(values: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
    """Shaped like `targets`, with `values` at these flat positions and 0 elsewhere."""
    return values.new_zeros(targets.numel()).index_copy(0, positions, values).view(targets.shape)


def check_one_device(given: dict[str, Tensor]) -> None:
    """All must be tensors, on the device of the first."""
    first = next(iter(given))
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != given[first].device:
            raise ValueError(f"{name} is on the device {tensor.device}, but {first} is on {given[first].device}")


def check_targets(targets: Tensor, vocabulary: int) -> None:
    outside = (targets < 0) | (targets >= vocabulary)
    if outside.any():
        raise IndexError(f"target {targets[outside][0].item()} is out of range for a vocabulary of {vocabulary}")


def _check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, mask: Tensor | None) -> None:
    given = {"hidden": hidden, "weight": weight, "targets": targets}
    given |= {name: tensor for name, tensor in (("bias", bias), ("mask", mask)) if tensor is not None}
    check_one_device(given)

    if weight.ndim != 2 or weight.size(0) == 0:
        raise ValueError(f"weight must have the shape [vocabulary > 0, hidden size], not {list(weight.shape)}")
    shapes = {
        "hidden": [*targets.shape, weight.size(1)],
        "bias": [weight.size(0)],
        "mask": list(targets.shape),
    }
    for name, shape in shapes.items():
        if name in given and list(given[name].shape) != shape:
            raise ValueError(
                f"{name} has the shape {list(given[name].shape)}, but weight {list(weight.shape)} "
                f"and targets {list(targets.shape)} call for {shape}"
            )

    if targets.dtype not in INTEGER_DTYPES:
        raise TypeError(f"targets must have an integer dtype, not {targets.dtype}")
    for name in ("hidden", "weight", "bias"):
        dtype = given.get(name, hidden).dtype
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must have the dtype float32, bfloat16 or float16, not {dtype}")
        if dtype != hidden.dtype and not torch.is_autocast_enabled(hidden.device.type):
            raise TypeError(f"{name} has the dtype {dtype}, but hidden has {hidden.dtype}, and autocast is off")


def checked_activation(logit_scale: float, softcap: float | None, temperature: float) -> Activation:
    positive = {"temperature": temperature} | ({} if softcap is None else {"softcap": softcap})
    for name, value in ({"logit_scale": logit_scale} | positive).items():
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        if not abs(value) <= sys.float_info.max:  # Unlike `isfinite`, this takes an integer of any size.
            raise ValueError(f"{name} must be finite, not {value}")
        if name in positive and value <= 0:
            raise ValueError(f"{name} must be positive, not {value}")
    activation = Activation.of(float(logit_scale), None if softcap is None else float(softcap), float(temperature))
    if not 1e-30 < activation.outer < 1e30 or abs(activation.inner) > 1e30:
        raise ValueError(f"logit_scale={logit_scale}, softcap={softcap} and temperature={temperature} overflow float32")
    return activation
