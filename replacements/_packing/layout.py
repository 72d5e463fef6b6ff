"""Lays rows out end to end. A row reuses the start that it has in common with the row before it."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from replacements._packing.record import Record
from replacements._packing.rows import Tokens, common_length

# Less than a whole prompt is worth sharing only from this length: it costs a copy of the keys in every layer.
_SHORTEST_SHARED_START = 16


class Strand(NamedTuple):
    """The tokens that one row needs to have run."""

    tokens: Tokens
    prompt_length: int
    record: Record | None = None
    """Already holds the keys and values of the first tokens."""


class Segment(NamedTuple):
    """Neighbouring packed tokens. They see `record`, then `pieces`, the last of which are their own."""

    length: int
    record: Record | None
    pieces: list[int]


class Layout:
    def __init__(self, strands: Iterable[Strand], *, share: bool) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        # For each strand, the packed ranges that hold its tokens after the record's.
        self._spans: dict[int, list[range]] = {}

        placed: list[tuple[int, Record | None, list[range]]] = []
        previous, spans = Strand((), 0), list[range]()
        for number, strand in sorted(enumerate(strands), key=lambda numbered: numbered[1].tokens):
            recorded = len(strand.record.tokens) if strand.record else 0
            reused = _reusable(previous, strand, recorded) if share else 0
            spans = _first(spans, reused)
            own = range(recorded + reused, len(strand.tokens))
            if own:
                spans.append(range(len(self.tokens), len(self.tokens) + len(own)))
                placed.append((len(own), strand.record, spans))
                self.tokens += strand.tokens[own.start :]
                self.positions += own
            self._spans[number], previous = spans, strand

        # Keys are split once at every edge, and joined for each segment. Slicing them for each segment would
        # cost a gradient of the whole packed length every time.
        edges = sorted({0, *(span.stop for _, _, spans in placed for span in spans)})
        self.piece_lengths = [stop - start for start, stop in pairwise(edges)]
        self.segments = [Segment(length, record, _pieces(spans, edges)) for length, record, spans in placed]

    def packed_indices(self, strand: int) -> list[int]:
        """Where each of a strand's tokens is, from the first one after its record."""
        return [index for span in self._spans[strand] for index in span]

    def model_inputs(self, device: torch.device) -> dict[str, Tensor]:
        input_ids, position_ids = torch.tensor([[self.tokens], [self.positions]], device=device)
        # Without a mask, transformers would look for packed rows in the positions itself.
        return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}


def _reusable(previous: Strand, strand: Strand, recorded: int) -> int:
    if previous.record is not strand.record:
        return 0
    common = common_length(previous.tokens, strand.tokens)
    worthwhile = common >= strand.prompt_length or common - recorded >= _SHORTEST_SHARED_START
    return common - recorded if worthwhile else 0


def _first(spans: list[range], count: int) -> list[range]:
    result = []
    for span in spans:
        if count > 0:
            result.append(span[:count])
        count -= len(span)
    return result


def _pieces(spans: list[range], edges: list[int]) -> list[int]:
    return [piece for span in spans for piece in range(bisect_left(edges, span.start), bisect_left(edges, span.stop))]
