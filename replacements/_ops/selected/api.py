"""`selected_logprobs` checks its arguments, and chooses the rows to score."""

import torch
from torch import Tensor

from replacements._ops.backends.base import FLOAT_DTYPES
from replacements._ops.derivatives import require_plain_autograd
from replacements._ops.head.api import (
    IGNORED_TARGET,
    INTEGER_DTYPES,
    check_one_device,
    check_targets,
    checked_activation,
    spread,
)
from replacements._ops.selected.function import score_positions, unravel


def selected_logprobs(
    logits: Tensor, targets: Tensor, *, rows: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`logits.log_softmax(-1)` at each target, with no temporary the size of the logits.

    On one machine and back end, a row's result is the same bits whatever the batch, the row's place in it or in
    memory, the thread count and `rows`.

    Args:
        logits: [..., vocabulary], in float32, bfloat16 or float16, with any strides.
        targets: [...] token ids. A target of -100 gives 0 and no gradient; any other out of range is an error.
        rows: Indices into the flattened batch, in any order, with or without repeats. Other rows and their targets
            are not read. They give 0, or stay as they were in `out`.
        out: [...], in float64 or any dtype of `logits`. It gets the float32 result, cast, and no gradient.

    Returns:
        `out`, or else a differentiable float32 tensor shaped like `targets`.
    """
    _check_tensors(logits, targets, rows=rows, out=out)
    require_plain_autograd(logits)
    chosen = torch.arange(targets.numel(), device=targets.device) if rows is None else _distinct(rows, targets.numel())
    if out is None:
        positions, logprobs, _ = _score(logits, targets, chosen, 1.0)
        return spread(logprobs, positions, targets)

    if out.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(f"out must have the dtype float64, float32, bfloat16 or float16, not {out.dtype}")
    if out.requires_grad:
        raise ValueError("out must not require a gradient. Leave it out for a differentiable result")
    positions, logprobs, _ = _score(logits.detach(), targets, chosen, 1.0)
    batch = out.unsqueeze(0)
    batch[unravel(chosen, batch.shape)] = spread(logprobs, positions, targets).view(-1)[chosen].to(out.dtype)
    return out


def score_logits(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of a model's own `logits / temperature`, scored as by `selected_logprobs`."""
    logits = logits if logits.dtype in FLOAT_DTYPES else logits.float()
    scale, targets = checked_activation(1.0, None, temperature).outer, targets.to(logits.device)
    positions, logprobs, entropy = _score(logits, targets, torch.arange(targets.numel(), device=targets.device), scale)
    return spread(logprobs, positions, targets), spread(entropy, positions, targets)


def _score(logits: Tensor, targets: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the `chosen` positions that have a target, with their log-probabilities and entropies."""
    flat_targets = targets.reshape(-1).long()
    positions = chosen[flat_targets[chosen] != IGNORED_TARGET]
    ids = flat_targets[positions]
    check_targets(ids, logits.size(-1))
    return positions, *score_positions(logits.resolve_neg(), positions, ids, scale)


def _distinct(rows: Tensor, count: int) -> Tensor:
    """A row that is named twice is scored once, and so gets its gradient once."""
    if rows.dtype not in INTEGER_DTYPES:
        raise TypeError(f"rows must have an integer dtype, not {rows.dtype}")
    if rows.ndim != 1:
        raise ValueError(f"rows must have one dimension, not the shape {list(rows.shape)}")
    distinct: Tensor = rows.long().unique()
    outside = (distinct < 0) | (distinct >= count)
    if outside.any():
        raise IndexError(f"row {distinct[outside][0].item()} is out of range for a batch of {count} rows")
    return distinct


def _check_tensors(logits: Tensor, targets: Tensor, **optional: Tensor | None) -> None:
    given = {"logits": logits, "targets": targets}
    given |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    check_one_device(given)

    if logits.ndim == 0 or logits.size(-1) == 0:
        raise ValueError(f"logits must have the shape [..., vocabulary > 0], not {list(logits.shape)}")
    for name in ("targets", "out"):
        if name in given and given[name].shape != logits.shape[:-1]:
            raise ValueError(
                f"{name} has the shape {list(given[name].shape)}, but logits {list(logits.shape)} "
                f"call for {list(logits.shape[:-1])}"
            )
    if logits.dtype not in FLOAT_DTYPES:
        raise TypeError(f"logits must have the dtype float32, bfloat16 or float16, not {logits.dtype}")
    if targets.dtype not in INTEGER_DTYPES:
        raise TypeError(f"targets must have an integer dtype, not {targets.dtype}")
