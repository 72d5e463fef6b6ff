"""Follows the bytes that tensors hold, as CUDA's allocator reports them, on any device."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Counts those made inside it. Resident size would count the holes that a growing cache leaves in the heap."""

    def __init__(self):
        super().__init__()
        self._bytes = self._peak = 0

    def megabytes(self):
        return self._peak / 2**20

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = _owners((args, kwargs))
        for address, (owner, size) in _owners(result).items():
            if address not in given:
                self._add(size)
                weakref.finalize(owner, self._add, -size)
        return result

    def _add(self, count):
        self._bytes += count
        self._peak = max(self._peak, self._bytes)


def _owners(value):
    """By address: what holds each tensor's memory, and its size. A weight that oneDNN has packed has no storage."""
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    storages = (each.untyped_storage() for each in tensors if not each.is_mkldnn)
    packed = {id(each): (each, each.numel() * each.element_size()) for each in tensors if each.is_mkldnn}
    return {each.data_ptr(): (each, each.nbytes()) for each in storages} | packed
