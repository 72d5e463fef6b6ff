"""Decides which prompts to record for the model calls that follow, and when to let them go."""

from collections.abc import Callable, Collection, Sequence

import torch

from replacements._packing.record import Record
from replacements._packing.rows import Tokens, common_length

# A start that prompts merely have in common is worth a model call of its own only from this length.
_SHORTEST_RECORDED_START = 64

Upcoming = Sequence[Collection[Tokens]]
"""The prompts of each later model call, in order. Only a hint: a wrong one costs time, never exactness."""

_Fill = Callable[[Record, Record | None], bool]
"""`fill(record, parent)` runs the tokens of `record` that `parent` lacks, or returns False if they do not fit."""


class Shelf:
    def __init__(self) -> None:
        self._records: list[Record] = []

    def record_for(self, prompt: Tokens, upcoming: Upcoming, fill: _Fill) -> Record | None:
        """The longest record that serves `prompt`, after making those that later calls will use too."""
        best = max(self._serving(prompt), key=lambda record: len(record.tokens), default=None)
        for length in _lengths_in_demand(prompt, upcoming):
            gain = length - (len(best.tokens) if best else 0)
            if gain >= (1 if length == len(prompt) - 1 else _SHORTEST_RECORDED_START):
                best = self._make(prompt[:length], best, fill) or best
        return best

    def whole_record(self, prompt: Tokens, fill: _Fill) -> Record | None:
        """A record of all but the prompt's last token, made in one call."""
        whole = (record for record in self._serving(prompt) if len(record.tokens) == len(prompt) - 1)
        return next(whole, None) or self._make(prompt[:-1], None, fill)

    def _serving(self, prompt: Tokens) -> list[Record]:
        trains = torch.is_grad_enabled()
        return [record for record in self._records if record.starts(prompt) and (record.trains or not trains)]

    def _make(self, tokens: Tokens, parent: Record | None, fill: _Fill) -> Record | None:
        record = Record(tokens, trains=torch.is_grad_enabled())
        if not fill(record, parent):
            return None
        self._records.append(record)
        return record

    def settle(self, keep_for: Collection[Tokens] = ()) -> None:
        """Settles every record that starts none of the prompts `keep_for`."""
        # Newest first: a record sends part of its gradient to the one that it extends.
        for record in self._records[::-1]:
            if not any(map(record.starts, keep_for)):
                self._records.remove(record)
                record.settle()

    def discard(self) -> None:
        while self._records:
            self._records.pop().discard()


def _lengths_in_demand(prompt: Tokens, upcoming: Upcoming) -> list[int]:
    """The starts of `prompt` that an unbroken run of later calls needs. A record never waits through a call."""
    lengths, length = set(), len(prompt) - 1
    for prompts in upcoming:
        shared = (min(common_length(prompt, other), len(other) - 1) for other in prompts)
        length = min(length, max(shared, default=0))
        if length < min(len(prompt) - 1, _SHORTEST_RECORDED_START):
            break
        lengths.add(length)
    return sorted(lengths)
