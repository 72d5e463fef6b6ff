"""Tells which tensors are equal, bit for bit, without comparing every pair."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Content:
    """Some tensors, as a dictionary's key."""

    def __init__(self, tensors: Sequence[Tensor], checksum: Hashable) -> None:
        self.tensors, self._checksum = tensors, checksum
        self._summary = checksum, *((each.shape, each.dtype, each.device) for each in tensors)

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self._summary != other._summary:
            return False
        return all(torch.equal(_bits(a), _bits(b)) for a, b in zip(self.tensors, other.tensors, strict=True))

    def copied(self) -> "Content":
        """A slice would keep its whole batch alive."""
        return Content([each.clone() for each in self.tensors], self._checksum)


def contents(groups: Sequence[Sequence[Tensor]]) -> list[Content]:
    """Each group's first tensor gives its checksum. Integers add up alike in any order, and floats do not."""
    sums = torch.stack([bits.sum(dtype=bits.dtype) for bits in (_bits(group[0]) for group in groups)])
    return [Content(group, checksum) for group, checksum in zip(groups, sums.tolist(), strict=True)]


def _bits(values: Tensor) -> Tensor:
    return values.view(_INTEGERS[values.element_size()])
