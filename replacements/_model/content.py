"""Tells which tensors are equal, bit for bit, without comparing every pair."""

import math
import zlib
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_BYTES = 2**27  # Comparing copies its input.


class Content:
    """Some tensors, as a dictionary's key."""

    def __init__(self, tensors: Sequence[Tensor], checksum: Hashable) -> None:
        self.tensors, self._checksum = tensors, checksum
        self.summary = checksum, *((each.shape, each.dtype, each.device) for each in tensors)

    def __hash__(self) -> int:
        return hash(self.summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self.summary != other.summary:
            return False
        return all(torch.equal(_bits(a), _bits(b)) for a, b in zip(self.tensors, other.tensors, strict=True))

    @property
    def fingerprint(self) -> int:
        """Unlike its hash, the same in every process. Other tensors may have it too."""
        return zlib.crc32(repr(self._checksum).encode())

    def copied(self) -> "Content":
        """A slice would keep its whole batch alive."""
        return Content([each.clone() for each in self.tensors], self._checksum)


def contents(tensors: Sequence[Tensor], counts: Sequence[Sequence[int]]) -> list[Content]:
    """One for each item, of which `counts` gives the entries in each tensor.

    All items are compared at once, and copies get one object, which a dictionary need not compare again. Checksums
    are of integers, which add up alike in any order.
    """
    first = _entries(tensors[0])
    sums = np.split(first.sum(1, dtype=first.dtype).cpu().numpy(), np.cumsum(counts[0])[:-1])
    parts = zip(*(each.split(list(own)) for each, own in zip(tensors, counts, strict=True)), strict=True)
    items = [Content(part, own.tobytes()) for part, own in zip(parts, sums, strict=True)]
    firsts: dict[Hashable, int] = {}
    leaders = np.array([firsts.setdefault(item.summary, number) for number, item in enumerate(items)])
    if len(firsts) < len(items):
        unequal = np.concatenate([_unequal(each, own, leaders) for each, own in zip(tensors, counts, strict=True)])
        leaders[unequal] = unequal
    return [items[number] for number in leaders]


def checksum(values: Tensor) -> Tensor:
    """The sum of their bits, taken as the widest integers that fit. It stays on the device."""
    if hasattr(values, "__tensor_flatten__"):  # A quantized or distributed tensor wraps plain ones.
        parts = (getattr(values, name) for name in values.__tensor_flatten__()[0])
        return torch.stack([checksum(each) for each in parts if isinstance(each, Tensor)]).sum()
    flat = values.data.reshape(-1)
    bounds = flat.storage_offset() * flat.element_size(), flat.nbytes
    integers = _INTEGERS[math.gcd(8, *bounds)]
    return flat.view(integers).sum(dtype=integers).long()


def _unequal(values: Tensor, counts: Sequence[int], leaders: NDArray[np.int64]) -> NDArray[np.int64]:
    """The items that differ from their leaders, which have as many entries."""
    owners, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum([0, *counts])
    sources = torch.as_tensor(np.arange(len(owners)) + (starts[leaders] - starts[:-1])[owners], device=values.device)
    entries, step = _entries(values), max(len(values) * _BLOCK_BYTES // max(values.nbytes, 1), 1)
    blocks = zip(entries.split(step), sources.split(step), strict=True)
    differs = torch.cat([(own != entries[theirs]).any(1) for own, theirs in blocks])
    return np.unique(owners[differs.cpu().numpy()])


def _entries(values: Tensor) -> Tensor:
    return _bits(values).unsqueeze(-1).flatten(1)


def _bits(values: Tensor) -> Tensor:
    return values.view(_INTEGERS[values.element_size()])
