"""Sends rows to other ranks, and their results back, in one all-to-all for each tensor."""

from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


class Exchange:
    """All ranks' rows are numbered, rank by rank. Each has a home, and a host that runs it.

    A host gets its rows in the order of their numbers.
    """

    def __init__(self, homes: NDArray[np.int64], hosts: NDArray[np.int64], device: torch.device) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        destinations = hosts[homes == rank]
        self._order = np.argsort(destinations, kind="stable").tolist()
        self._sent = np.bincount(destinations, minlength=ranks).tolist()
        self._received = np.bincount(homes[hosts == rank], minlength=ranks).tolist()
        self._device = device

    def send(self, values: Tensor) -> Tensor:
        """`values` has an entry for each row at home."""
        return self._all_to_all(values[self._order], self._sent, self._received)

    def send_ragged(self, values: Tensor, counts: list[int]) -> Tensor:
        """`counts` says how many entries of `values` each row has."""
        parts, arriving = values.split(counts), self.send(torch.tensor(counts)).tolist()
        sent, received = _sums([counts[row] for row in self._order], self._sent), _sums(arriving, self._received)
        return self._all_to_all(torch.cat([parts[row] for row in self._order]), sent, received)

    def send_home(self, values: Tensor) -> Tensor:
        """The inverse of `send`."""
        return self._all_to_all(values, self._received, self._sent)[np.argsort(self._order).tolist()]

    def _all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty((sum(received), *values.shape[1:]), device=self._device)  # As NCCL needs it.
        dist.all_to_all_single(result, values.to(self._device).contiguous(), received, sent)
        return result.to(values.device)


def _sums(counts: list[int], runs: list[int]) -> list[int]:
    return [sum(counts[start:stop]) for start, stop in pairwise([0, *accumulate(runs)])]
