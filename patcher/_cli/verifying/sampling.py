"""Watches a trial's real sampling, and holds it to the tokens that stock TRL drew.

After one different draw, two runs would have nothing left to compare. So each draw is made and noted, and then the
row goes on with stock's token.
"""

import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from patcher._cli.verifying.job import Draws, Job
from patcher._replay import meter

_GENERATING_METHODS = ("_generate", "_generate_and_score_completions")
Drawn = list[list[tuple[Tensor, Tensor]]]
"""For each step of each generation: the rows' own draws, and the probabilities of the tokens that they kept."""


class Sampling:
    """Of the last generation batch. The first one has the probes, which draw too."""

    def __init__(
        self, trainer: Any, job: Job, stocks: Drawn | None, before: Callable[[], None], *, has_noise: bool
    ) -> None:
        self.seconds, self.drawn = 0.0, Drawn()
        self._first_step = job.steps - job.steps_per_batch
        # Noise moves torch's own stream, by other amounts in the two runs.
        self._stream = {"generator": torch.Generator(trainer.accelerator.device).manual_seed(0)} if has_noise else {}
        self._trainer, self._stocks, self._before = trainer, stocks, before
        name = next(name for name in _GENERATING_METHODS if hasattr(trainer, name))
        setattr(trainer, name, functools.partial(self._generate, getattr(trainer, name)))

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._trainer.state.global_step < self._first_step:
            return method(*args, **kwargs)
        if not self.drawn:
            self._before()
            torch.manual_seed(0)  # The step before may have drawn other tokens, and more of them.
        self.drawn.append([])
        device = self._trainer.accelerator.device
        start = meter.now(device)
        with mock.patch.object(torch, "multinomial", functools.partial(self._draw, torch.multinomial)):
            result = method(*args, **kwargs)
        self.seconds += meter.now(device) - start
        return result

    def _draw(self, multinomial: Callable[..., Tensor], probabilities: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        own = kept = multinomial(probabilities, *args, **kwargs | self._stream)
        if self._stocks is not None:
            kept = self._stocks[len(self.drawn) - 1][len(self.drawn[-1])][0].to(own.device)
        self.drawn[-1].append((own, probabilities.gather(1, kept)))
        return kept

    def compared(self) -> Draws | None:
        """None for stock TRL itself, and if nothing was drawn at random."""
        if self._stocks is None or not all(self._stocks):
            return None
        ends = torch.tensor(self._trainer.generation_config.eos_token_id or self._trainer.processing_class.eos_token_id)
        same, gaps = [], []
        for ours, theirs in zip(self.drawn, self._stocks, strict=True):
            if len(ours) != len(theirs):
                return Draws(1, 1, math.inf, math.inf)
            (own, chance), (stocks, stocks_chance) = _by_row(ours), _by_row(theirs)
            is_end = torch.isin(stocks, ends).long()
            running = is_end.cumsum(1) == is_end  # A finished row's draws are thrown away.
            same.append((own == stocks)[running])
            # A token at the very edge of top-p or top-k may be ruled out in one run. That counts as another draw.
            gaps.append((chance.log() - stocks_chance.log())[running & (chance != 0)].abs())
        agrees, gap = torch.cat(same), torch.cat(gaps) if any(map(len, gaps)) else torch.tensor([math.inf])
        return Draws(len(agrees), int((~agrees).sum()), float(gap.max()), float(gap.mean()))


def _by_row(steps: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    tokens, probabilities = (torch.cat(each, 1).cpu() for each in zip(*steps, strict=True))
    return tokens, probabilities
