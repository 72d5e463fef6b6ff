"""What comparing has found out about an untested TRL's scoring."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

_FIRST_INTERVAL, _LATER_INTERVAL = 10, 100


class Check:
    """Costs too much for every step. It is due at once, 10 optimizer steps later, and then every 100."""

    def __init__(self) -> None:
        self._passed_at: int | None = None
        self._interval = 0

    def is_due(self, step: int) -> bool:
        return self._passed_at is None or not 0 <= step - self._passed_at < self._interval

    def passed(self, step: int) -> None:
        self._passed_at, self._interval = step, _LATER_INTERVAL if self._interval else _FIRST_INTERVAL


@dataclass
class Observed:
    other_scoring: str | None = None
    """Why this TRL's scoring is not ours. It holds for the rest of the trainer's life."""
    is_comparing: bool = False
    """TRL's own scoring is running, to be compared with ours."""
    scores_padding: bool | None = None
    """Whether TRL's own scoring gives a padded position anything but 0."""
    entropy_gradient: dict[Hashable, bool] = field(default_factory=dict)
    """For each kind of scoring call, whether TRL's own entropy has one."""
    checks: defaultdict[Hashable, Check] = field(default_factory=lambda: defaultdict(Check))
