"""Float32 functions whose bits do not depend on an element's place in its tensor.

torch promises that for none of its own: a tensor's tail, or a thread's share of it, may take other code than the rest,
and a sum's order follows the shape. These use only single operations that IEEE 754 rounds in one way.
"""

import math

import torch
from torch import Tensor

_LN_2 = (0.693359375, -2.12194440e-4)  # The first part is short, so that its product with an exponent is exact.
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
_ATANH_SERIES = [1 / power for power in (1, 3, 5, 7, 9)]


def exp(x: Tensor) -> Tensor:
    """For x in [-87, 87]."""
    twos = (x * (1 / math.log(2))).round_()
    rest = (twos * -_LN_2[0]).add_(x).sub_(twos * _LN_2[1])
    return _polynomial(_EXP_SERIES, rest).mul_(_power_of_two(twos.int()))


def log1p(x: Tensor) -> Tensor:
    """For x >= 0, by log(1 + rest) = 2 atanh(rest / (2 + rest))."""
    whole = x + 1
    twos = ((whole * math.sqrt(2)).view(torch.int32) >> 23) - 127
    rest = torch.where(twos == 0, x, whole * _power_of_two(-twos) - 1)
    ratio = rest / (rest + 2)
    return _polynomial(_ATANH_SERIES, ratio * ratio) * (2 * ratio) + twos.float() * _LN_2[1] + twos.float() * _LN_2[0]


def sum_rows_(values: Tensor) -> Tensor:
    """[rows, 1], by folding each row in half until one column is left. Overwrites `values`."""
    width = values.size(1)
    while width > 1:
        kept = (width + 1) // 2
        values[:, : width - kept].add_(values[:, kept:width])
        width = kept
    return values[:, :1]


def _polynomial(coefficients: list[float], x: Tensor) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total.add_(coefficient).mul_(x)
    return total.add_(coefficients[0])


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents + 127).bitwise_left_shift_(23).view(torch.float32)
