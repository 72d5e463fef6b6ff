"""What a back end must do. `csrc/tile.h` states the same contract for the compiled ones."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_GAP = -60.0
"""A logit this far below the largest counts as impossible. See `csrc/row_math.h`."""

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Activation(NamedTuple):
    """A product x has the score `tanh(inner * x)` if capped, else `inner * x`, and the logit `outer * score`.

    `outer` is positive, so the largest score is the largest logit, and scores are subtracted before they
    are scaled, which loses nothing to rounding.
    """

    inner: float
    outer: float
    capped: bool

    @classmethod
    def of(cls, scale: float, softcap: float | None, temperature: float) -> "Activation":
        if softcap is not None:
            return cls(scale / softcap, softcap / temperature, True)
        if scale == 0:
            return cls(0.0, 1.0, False)
        return cls(1.0 if scale > 0 else -1.0, abs(scale) / temperature, False)


class Tile(NamedTuple):
    """A block of `hidden @ weight.T`: some tokens against a range of the vocabulary."""

    products: Tensor
    """[rows, columns], contiguous. The kernels overwrite it."""
    bias: Tensor | None
    """[columns], float32."""
    targets: Tensor
    """[rows], int64."""
    first_column: int
    activation: Activation


class Rows(NamedTuple):
    """Whole rows of a model's own logits, which may lie anywhere in one buffer. They are only read."""

    data: Tensor
    """One-dimensional and contiguous."""
    starts: Tensor
    """[count], int64: where in `data` each row begins."""
    targets: Tensor
    """[count], int64."""
    vocabulary: int
    scale: float
    """1 / temperature."""


class Backend(ABC):
    name: str
    """For the status alone. Code asks what a back end can do."""
    max_columns: int = 16384

    def tile_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """The dtype of the tiles, and so of the matrix products, for inputs of `dtype`."""
        # A CPU has no product that sums half-precision inputs into float32, and most have no fast one at all.
        return torch.float32 if device.type == "cpu" else dtype

    @abstractmethod
    def fold(self, tile: Tile, sums: Tensor, direction: Tensor | None, gain: float) -> None:
        """Adds the tile to each row's running `sums`: float32 [rows, (peak, mass, moment, target)].

        With `gap = outer * (score - peak)` over all columns but the target's, `peak` is the largest score,
        `mass` the sum of `exp(gap)` and `moment` that of `exp(gap) * gap`. `target` is the target's score.

        Given a float32 [rows, hidden] `direction`, this rescales it to the new peak, and overwrites the tile
        with `gain * slope * exp(gap)`, 0 at the target. The slope is `1 - score ** 2` if capped, else 1.
        """

    @abstractmethod
    def differentiate(self, tile: Tile, gradients: Tensor) -> None:
        """Overwrites the tile with its gradient.

        `gradients` is float32 [rows, (peak, log_mass, constant, per_log_p, target)]. With
        `log p = outer * (score - peak) - log_mass`, a column gets `slope * p * (constant + per_log_p * log p)`,
        and the target's column `slope * target`.
        """

    @abstractmethod
    def score_rows(self, rows: Rows) -> Tensor:
        """Float32 [count, (log-probability, entropy, peak, log_mass)]. The last two are as `differentiate` has them."""

    @abstractmethod
    def differentiate_rows(self, rows: Rows, gradients: Tensor, into: Tensor, places: Tensor) -> None:
        """Writes row i's gradient to `into[places[i]]`. `gradients` is as for `differentiate`.

        `into` is [any, vocabulary], contiguous, and of the logits' dtype. No place comes twice.
        """


class RowScores(NamedTuple):
    """Each token's distribution, once the target has joined the other columns."""

    logprobs: Tensor
    entropy: Tensor
    peak: Tensor
    log_mass: Tensor


def row_gradients(rows: RowScores, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, scale: float) -> Tensor:
    """For a logit: d logprob = [is the target] - p, and d entropy = -p * (log p + entropy)."""
    zeros = torch.zeros_like(rows.logprobs)
    of_logprobs = zeros if grad_logprobs is None else grad_logprobs * scale
    of_entropy = zeros if grad_entropy is None else grad_entropy * scale
    target_entropy = rows.logprobs.exp() * (rows.logprobs.clamp(min=2 * SMALLEST_GAP) + rows.entropy)
    target = -of_logprobs * rows.logprobs.expm1() - of_entropy * target_entropy
    constant = -of_logprobs - of_entropy * rows.entropy
    return torch.stack([rows.peak, rows.log_mass, constant, -of_entropy, target], dim=1)
