"""Keeps the logged loss stock's where a merged micro-step's loss is NaN or infinite.

transformers logs a sum, and counts such a micro-step as a share of the sum so far. It sees merged micro-steps as one,
so we follow that sum, and hand it what they would have added.
"""

import math
from collections.abc import Iterable

from replacements._step.protocol import Trainer


class LoggedLoss:
    def __init__(self) -> None:
        self._since: tuple[object, int] = None, 0
        self._sum = 0.0

    def count(self, trainer: Trainer, loss: float) -> None:
        """`loss` is being handed to transformers."""
        increase = self.increase_by(trainer, [loss])
        self._sum += increase

    def increase_by(self, trainer: Trainer, losses: Iterable[float]) -> float:
        last_logged = getattr(trainer, "_globalstep_last_logged", 0)
        if self._since[0] is not trainer.state or self._since[1] != last_logged:
            self._since, self._sum = (trainer.state, last_logged), 0.0
        total = self._sum
        for loss in losses:
            total += loss if math.isfinite(loss) else total / max(1 + trainer.state.global_step - last_logged, 1)
        return total - self._sum
