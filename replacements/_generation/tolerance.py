"""How far rounding may move a row's logits or states."""

import torch
from torch import Tensor

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Relative to their spread. Another row's or another position's differ by about 1."""
# In half precision, rounding may send a few tokens to another expert.
_SHARE_THAT_MUST_AGREE = 0.7


def typical(errors: Tensor, precision: torch.dtype) -> float:
    """The one of several tokens' errors that is held to the tolerance."""
    share = 1.0 if precision == torch.float32 else _SHARE_THAT_MUST_AGREE
    return float(errors.nan_to_num(torch.inf).quantile(share, interpolation="nearest"))
