"""Where a run's time goes, by the host's clock. It never waits for a device: TRL does at the end of each phase."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

GENERATION, UPDATE, REWARDS, REST = PHASES = ("generation", "update", "rewards", "the rest")


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str | None, float] = defaultdict(float)
        self.phase: str | None = None
        """None outside `train`."""
        self._since = time.perf_counter()

    @property
    def total(self) -> float:
        return sum(self.seconds[phase] for phase in PHASES)

    def share(self, phase: str) -> float:
        return self.seconds[phase] / (self.total or 1)

    @contextmanager
    def timing(self, phase: str | None) -> Iterator[None]:
        """A phase inside another one takes its time away from that."""
        outer = self.phase
        self._switch_to(phase)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, phase: str | None) -> None:
        now = time.perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
