"""Micro-batches that share a backward pass. The first scoring call runs all their rows; later calls get their part."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from replacements._scoring.plan import Plan
from replacements._scoring.request import Scored
from replacements._step.arguments import ROUTER_LOSS, Arguments
from replacements._step.protocol import Inputs

Returned = list[tuple[Any, ...]]
"""What each call of the logprob method gave one micro-batch."""
_Run = Callable[[], Scored]
_Prepare = Callable[[Arguments, Inputs], _Run]


@dataclass
class RunningChunk:
    merged: Inputs | None
    """The rows of all its micro-batches, if there are several."""
    needs_backward: bool
    plan: Plan | None = None
    """For its call with a gradient, if that is known to be the one that the whole step was planned for."""
    hosted_rows: int | None = None
    """Set if balancing has brought the rows here. The others are fillers, which do not run."""
    running: Inputs = field(default_factory=dict)
    """The micro-batch whose loss is running."""
    returned: list[Returned] = field(default_factory=list)
    """For each micro-batch so far."""
    _scored: dict[int, tuple[Arguments, list[Scored]]] = field(default_factory=dict)
    """By the call's place within a loss: TRL 0.18 scores the reference there too."""

    def begin(self, inputs: Inputs) -> None:
        """The loss of this micro-batch is about to run."""
        self.running = dict(inputs)
        self.returned.append([])

    def serve(self, asked: Arguments, prepare: _Prepare) -> _Run | None:
        """A function that gives the running micro-batch's scores, or None if the call is not the one expected."""
        if self.merged is None or not self._passes_its_own(asked):
            return None
        running, place, size = len(self.returned) - 1, len(self.returned[-1]), len(asked.input_ids)
        if running > 0 and place not in self._scored:
            return None
        whole = self._scored[place][0] if running else asked.for_rows(self.merged)
        if not whole.holds(asked, running * size):
            return None
        run = None if running else prepare(whole, self.merged)

        def served() -> Scored:
            if run is not None:
                self._scored[place] = whole, _split(run(), size)
            own, width = self._scored[place][1][running], asked.completion_width
            # Copies, which the loss may change in place.
            return own._replace(logprobs=own.logprobs[:, :width].clone(), entropy=own.entropy[:, :width].clone())

        return served

    def _passes_its_own(self, asked: Arguments) -> bool:
        """A subclass's loss may show the model other pictures than the batch has."""
        given = {name: value for name, value in asked.optional.items() if value is not None and name != ROUTER_LOSS}
        return all(value is self.running.get(name) for name, value in given.items())


def _split(whole: Scored, size: int) -> list[Scored]:
    parts = list(zip(whole.logprobs.split(size), whole.entropy.split(size), strict=True))
    losses = [None] * len(parts) if whole.router_losses is None else torch.split(whole.router_losses, 1)
    works = [whole.work, *[Counter[str]()] * len(parts)]
    return [Scored(*part, losses[at], works[at]) for at, part in enumerate(parts)]
