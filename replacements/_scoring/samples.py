"""The scores that generation has seen, for rows whose scores are only logged."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from replacements._ops.selected.function import score_positions
from replacements._packing.prefix_tree import Tokens
from replacements._scoring.schedule import Row


class Samples:
    """Those of one `generate`."""

    def __init__(self, temperature: float, has_pictures: bool) -> None:
        self.temperature, self._has_pictures = temperature, has_pictures
        self.are_stale: Callable[[], bool] = lambda: True
        """Whether the model has changed since. That reads all its weights, so ask only where scores would be used."""
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._rows: dict[tuple[int, Tokens], int | None] = {}
        self._scores = torch.empty(2, 0, 0)

    def add_step(self, logits: Tensor, tokens: Tensor) -> None:
        """`logits` are the model's own, before any processor. A finished row's token may lie outside them."""
        logits = logits.float() if logits.dtype == torch.float64 else logits  # No kernel takes those.
        targets = tokens.to(logits.device).clamp(0, logits.size(1) - 1)
        rows = torch.arange(len(logits), device=logits.device)
        self._steps.append(score_positions(logits, rows, targets, 1 / self.temperature))

    def finish(self, prompts: list[list[int]], completions: list[list[int]]) -> None:
        self._scores = torch.stack([torch.stack(each, 1) for each in zip(*self._steps, strict=True)])
        self._steps = []
        for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            key = len(prompt), (*prompt, *completion)
            self._rows[key] = None if self._has_pictures and key in self._rows else number  # Their pictures may differ.

    def source_of(self, row: Row) -> int | None:
        """The generated row with these very tokens."""
        return self._rows.get((row.prompt_length, row.tokens))

    def scores_of(self, rows: Sequence[Row], width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Indices into the flattened [batch, completion], and the log-probabilities and entropies that go there."""
        columns = np.concatenate([np.arange(len(row.targets)) for row in rows])
        pairs = np.repeat([(self.source_of(row), row.number) for row in rows], [len(row.targets) for row in rows], 0)
        places = np.stack([pairs[:, 0] * self._scores.size(2) + columns, pairs[:, 1] * width + columns])
        sources, destinations = torch.as_tensor(places, device=device)
        logprobs, entropy = self._scores.to(device).flatten(1)[:, sources]
        return destinations, logprobs, entropy
