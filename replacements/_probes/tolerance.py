"""How far rounding may move a result. The probes of the head and of the state keep bounds of their own."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    """Relative errors. Another row's or another position's values differ by about 1."""

    layer: float
    """Of one layer's output, given the same input."""
    output: float
    """Of the whole model's."""
    gradient: float


# In bfloat16 a layer of SmolLM2 rounds by up to 0.005, and a position that is off by one moves it by 0.03 or more.
TOLERANCE = {
    torch.float32: Tolerance(1e-4, 1e-4, 3e-4),
    torch.float16: Tolerance(4e-3, 1e-2, 3e-2),
    torch.bfloat16: Tolerance(1.6e-2, 5e-2, 1e-1),
}
BIAS = 1 / 5
"""Rounding mostly cancels and a wrong factor does not, so a mean error is held to this share of the tolerance."""
WORST_OVER_TYPICAL = 10
TIMES_OWN_NOISE = 3
"""A model with sharper weights than usual rounds worse, and is held to this multiple of its own rounding."""
GROSS = 0.2
"""No rounding gets this far, even through a deep model in half precision."""
# In half precision, rounding may send a few tokens to another expert.
_SHARE_THAT_MUST_AGREE = 0.7


def relative_errors(actual: Tensor, expected: Tensor, floor: float = 0.0) -> Tensor:
    """For each row. `floor` is the share of the mean row's norm below which a row is not held to its own."""
    norms = expected.float().norm(dim=1)
    errors: Tensor = (actual.float() - expected.float()).norm(dim=1) / norms.clamp(min=floor * norms.mean() + 1e-30)
    return errors.nan_to_num(nan=1e30, posinf=1e30)


def logit_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row, relative to its spread. Tokens that both rule out do not count."""
    possible = torch.maximum(actual, expected) > torch.finfo(torch.float16).min
    actual, expected = (each.float().where(possible, 0) for each in (actual, expected))
    return relative_errors(actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True))


def typical(errors: Tensor, precision: torch.dtype) -> float:
    """The one of several tokens' errors that is held to the tolerance."""
    share = 1.0 if precision == torch.float32 else _SHARE_THAT_MUST_AGREE
    return float(errors.nan_to_num(torch.inf).quantile(share, interpolation="nearest"))


def worst_run(errors: Tensor, length: int) -> Tensor:
    """The largest median of any run of so many tokens: rounding may send one or two to another expert."""
    return errors.flatten().unfold(0, length, length).quantile(0.5, dim=1, interpolation="lower").max()
