"""Packs token sequences into one row, in which a prefix that several have in common appears once."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = tuple[int, ...]
Indices = NDArray[np.int64]


class Segment(NamedTuple):
    """Consecutive packed tokens of one sequence."""

    keys: Indices
    """The packed tokens that they attend to, in order: their prefix, and then themselves."""
    length: int

    @property
    def prefix_length(self) -> int:
        return len(self.keys) - self.length


class PrefixTree:
    """With `share`, the sequences ABC and ABD become the row ABCD, and the segments ABC and D.

    `cached` tokens at the start of every sequence are in a KV cache. They have packed indices, and do not run.
    """

    def __init__(self, sequences: Sequence[Tokens], *, share: bool, cached: int = 0) -> None:
        self.cached = cached
        self.tokens: list[int] = []
        self.segments: list[Segment] = []
        self.paths: dict[int, Indices] = {}
        """Each sequence's packed indices. A layer that needs whole sequences can gather them with these."""
        previous: Tokens = ()
        path = np.arange(cached)
        for number in sorted(range(len(sequences)), key=lambda number: sequences[number] if share else number):
            sequence = sequences[number]
            reused = max(cached, common_prefix(previous, sequence) if share else 0)
            added = cached + len(self.tokens) + np.arange(len(sequence) - reused)
            self.paths[number] = path = np.concatenate([path[:reused], added])
            self.tokens += sequence[reused:]
            self.segments += [Segment(path, len(added))] if len(added) else []
            previous = sequence

    def model_inputs(self, device: torch.device) -> dict[str, Tensor]:
        positions = np.concatenate([np.arange(each.prefix_length, len(each.keys)) for each in self.segments])
        input_ids, position_ids = torch.as_tensor(np.array([[self.tokens], [positions]]), device=device)
        # Without a mask, transformers would look for packed rows in the positions itself.
        return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}


class TreeSize:
    """The number of tokens in a shared `PrefixTree`, kept up to date as sequences are added."""

    def __init__(self) -> None:
        self.tokens = 0
        self.keys = 0.0
        """Those that all its tokens attend to, counted for each token."""
        self._sorted: list[Tokens] = []

    def add(self, sequence: Tokens) -> None:
        at = bisect_left(self._sorted, sequence)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        reused = max((common_prefix(sequence, each) for each in neighbours), default=0)
        self.tokens += len(sequence) - reused
        self.keys += (len(sequence) ** 2 - reused**2) / 2
        self._sorted.insert(at, sequence)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
