"""What a call's layers keep for the backward pass: the fastest rung that fits. No model or tensor is in sight."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from replacements._probes.memory import Footprint

# While a layer's backward pass runs, its activations have gradients and temporaries beside them.
_WORKING_LAYERS = 3
# That errs on the high side. A rung that is slower than stock is taken only by what has been measured.
_LIKELY_WORKING_LAYERS = 1.25
# About this share of a layer's activations is its MLP's.
_TILED_SHARE = 1 / 2
# Each weight that trains has one tile's gradient, and their sum in float32.
_BYTES_OF_A_TILED_GRADIENT = 6
# Attention's output, in hidden states. Its heads may be wider, and its batches padded.
_ATTENTION_STATES = 2
# A call that is estimated this close to one that ran out of memory would do so too.
_TOO_CLOSE = 0.9


class Rung(NamedTuple):
    """The default is the user's own checkpointing."""

    kept_layers: int = 0
    """The last so many are not recomputed. Their memory is the first that the backward pass frees."""
    keeps_attention: bool = False
    """The others keep its output."""
    tile: int | None = None
    """Position-wise modules run on so many tokens at a time."""
    offloads: bool = False
    """The layers' inputs wait on the host."""

    @property
    def spends(self) -> bool:
        return self.kept_layers > 0 or self.keeps_attention


def peak_bytes(footprint: Footprint, rung: Rung, tokens: float, working_layers: float = _WORKING_LAYERS) -> float:
    layers, state = footprint.layers, footprint.state
    untiled = 1 - _TILED_SHARE * (1 - min((rung.tile or math.inf) / max(tokens, 1), 1))
    working = working_layers * footprint.layer * untiled + 4 * state + footprint.others
    if not footprint.gradient:
        return tokens * working
    kept = max(rung.kept_layers, footprint.never_checkpointed)
    inputs = state * (kept if rung.offloads else layers)
    attention = rung.keeps_attention * (layers - kept) * _ATTENTION_STATES * state
    fixed = kept * footprint.weights + (rung.tile is not None) * _BYTES_OF_A_TILED_GRADIENT * footprint.trained
    return tokens * (working + inputs + attention + kept * footprint.layer) + fixed


def _likely_bytes(footprint: Footprint, rung: Rung, tokens: float) -> float:
    return peak_bytes(footprint, rung, tokens, _LIKELY_WORKING_LAYERS)


class Choice(NamedTuple):
    peak: float
    spent: float
    """Above the peak of the user's own checkpointing."""
    has_lower_rung: bool


@dataclass
class Limits:
    """What running out of memory has taught one trainer, in estimated bytes."""

    spare: float = math.inf
    """The most to spend above the user's own checkpointing."""
    peak: float = math.inf
    largest: Choice | None = None
    """Of the calls in the running attempt."""

    def spend_less(self) -> bool:
        """False if nothing was spent."""
        if self.largest is None or self.largest.spent <= 0:
            return False
        self.spare = self.largest.spent / 2
        return True

    def go_lower(self) -> bool:
        """Below the user's own checkpointing. False if there is no such rung left."""
        if self.largest is None or not self.largest.has_lower_rung:
            return False
        self.peak = _TOO_CLOSE * self.largest.peak
        return True


class Ladder(NamedTuple):
    footprint: Footprint
    rungs: tuple[Rung, ...]
    """The fastest first."""
    room: float
    """The highest peak that speed is worth."""
    free: float
    """Only a call that is likely to be above this goes below the user's own checkpointing."""
    limits: Limits
    allowance: float = math.inf
    """`PATCHER_MAX_MEMORY_MB`, in bytes: the most above what one micro-batch takes on the lowest rung."""
    micro_batch: float = 0
    """The tokens of the largest. Only the allowance needs it."""
    note: str = ""

    def allowed(self, tokens: float) -> float:
        tokens = min(tokens, self.micro_batch)
        return self.allowance + peak_bytes(self.footprint, self._usable(tokens)[-1], tokens)

    def place_for(self, tokens: float) -> int:
        """That of the first rung that fits, or else of the last."""
        usable, own = self._usable(tokens), peak_bytes(self.footprint, Rung(), tokens)
        highest = min(self.limits.peak, self.allowed(tokens))
        for place, rung in enumerate(usable):
            limit = min(highest, self.room, own + self.limits.spare) if rung.spends else highest
            fits = (
                peak_bytes(self.footprint, rung, tokens) <= limit
                and _likely_bytes(self.footprint, rung, tokens) <= self.free
            )
            if fits and not (rung.spends and self.allowance == 0):
                return place
        return len(usable) - 1

    def take(self, place: int, tokens: float) -> Rung:
        peak, own = (peak_bytes(self.footprint, each, tokens) for each in (self.rungs[place], Rung()))
        choice = Choice(peak, peak - own, place < len(self._usable(tokens)) - 1)
        self.limits.largest = max(choice, self.limits.largest or choice)
        return self.rungs[place]

    def most_tokens(self, rung: Rung) -> float:
        """In a merged call on this rung, which does not tile."""
        fixed = peak_bytes(self.footprint, rung, 0)
        return (min(self.room, self.allowed(math.inf)) - fixed) / (peak_bytes(self.footprint, rung, 1) - fixed)

    def tokens_that_fit(self, known: float) -> float:
        """In one call on any rung. Each token is taken to need what it does in a call of `known` tokens."""
        known = max(known, 1)
        return known * _TOO_CLOSE * self.free / min(_likely_bytes(self.footprint, each, known) for each in self.rungs)

    def _usable(self, tokens: float) -> list[Rung]:
        """Without tiles where they would save nothing: in a short call, or beside large weights that train."""
        tiles = Rung(tile=self.rungs[-1].tile)
        pays = _likely_bytes(self.footprint, tiles, tokens) < _likely_bytes(self.footprint, Rung(), tokens)
        return [rung for rung in self.rungs if pays or rung.tile is None]


def rungs(keepable_layers: int, *, keeps_attention: bool, tile: int | None, offloads: bool) -> tuple[Rung, ...]:
    keeping = [Rung(kept, keeps_attention) for kept in range(keepable_layers, -keeps_attention, -1)]
    lower = [Rung(tile=tile)] * (tile is not None) + [Rung(tile=tile, offloads=True)] * offloads
    return *keeping, Rung(), *lower
