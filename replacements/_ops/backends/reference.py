"""The torch back end: the reference for the compiled kernels, and the fallback on every device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from replacements._ops.backends import invariant_math
from replacements._ops.backends.base import SMALLEST_GAP, Activation, Backend, Rows, Tile
from replacements._ops.backends.chunks import row_chunks


class TorchBackend(Backend):
    name = "torch"

    def fold(self, tile: Tile, sums: Tensor, direction: Tensor | None, gain: float) -> None:
        old_peak, mass, moment, target_score = sums.split(1, dim=1)
        outer = tile.activation.outer
        scores = _scores(tile)
        slopes = _slopes(tile, scores) if direction is not None else None
        column, inside = _target_columns(tile)
        at_column = scores.gather(1, column)
        target_score.copy_(torch.where(inside, at_column, target_score))
        scores.scatter_(1, column, at_column.masked_fill(inside, -torch.inf))

        peak = torch.maximum(old_peak, scores.amax(1, keepdim=True))
        gaps = scores.sub_(peak).mul_(outer).clamp_(min=SMALLEST_GAP)
        weights = _weights(gaps)
        shift = ((old_peak - peak) * outer).clamp_(min=SMALLEST_GAP)
        decay = _weights(shift)
        moment.copy_(decay * (moment + mass * shift) + gaps.mul_(weights).sum(1, keepdim=True))
        mass.copy_(decay * mass + weights.sum(1, keepdim=True))
        old_peak.copy_(peak)
        if direction is not None:
            direction.mul_(decay)
            tile.products.copy_(weights.mul_(gain if slopes is None else slopes.mul_(gain)))

    def differentiate(self, tile: Tile, gradients: Tensor) -> None:
        peak, log_mass, constant, per_log_p, target = gradients.split(1, dim=1)
        scores = _scores(tile)
        slopes = _slopes(tile, scores)
        log_p = scores.sub_(peak).mul_(tile.activation.outer).sub_(log_mass).clamp_(min=SMALLEST_GAP)
        result = _weights(log_p).mul_(log_p.mul_(per_log_p).add_(constant))
        column, inside = _target_columns(tile)
        result.scatter_(1, column, torch.where(inside, target, result.gather(1, column)))
        tile.products.copy_(result if slopes is None else result.mul_(slopes))

    def score_rows(self, rows: Rows) -> Tensor:
        sums = rows.data.new_empty(len(rows.starts), 5, dtype=torch.float32)
        for chunk, logits in _copies(rows):
            column = rows.targets[chunk].unsqueeze(1)
            peak = logits.amax(1, keepdim=True)
            gaps = logits.sub_(peak).mul_(rows.scale)
            target_gap = gaps.gather(1, column)
            weights = invariant_math.exp(gaps.clamp_(min=SMALLEST_GAP)).masked_fill_(gaps <= SMALLEST_GAP, 0)
            moment = invariant_math.sum_rows_(gaps.mul_(weights))
            target_weight = weights.gather(1, column)
            mass = invariant_math.sum_rows_(weights.scatter_(1, column, 0.0))
            sums[chunk] = torch.cat([peak, mass, moment, target_gap, target_weight], dim=1)

        peak, mass, moment, target_gap, target_weight = sums.unbind(1)
        # The peak's weight is exactly 1, so this is the whole mass less 1, with nothing cancelled.
        excess = torch.where(target_gap == 0, mass, (mass - 1) + target_weight)
        log_mass = invariant_math.log1p(excess)
        return torch.stack([target_gap - log_mass, log_mass - moment / (1 + excess), peak, log_mass], dim=1)

    def differentiate_rows(self, rows: Rows, gradients: Tensor, into: Tensor, places: Tensor) -> None:
        activation = Activation(1.0, rows.scale, False)
        for chunk, logits in _copies(rows):
            self.differentiate(Tile(logits, None, rows.targets[chunk], 0, activation), gradients[chunk])
            into.index_copy_(0, places[chunk], logits.to(into.dtype))


def _copies(rows: Rows) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, in float32."""
    every_row = rows.data.unfold(0, rows.vocabulary, 1)
    for chunk in row_chunks(len(rows.starts), rows.vocabulary, rows.data.device):
        yield chunk, every_row[rows.starts[chunk]].float()


def _scores(tile: Tile) -> Tensor:
    """In float32, and in the tile's own memory if it has that dtype."""
    scores = tile.products.float()
    if tile.bias is not None:
        scores.add_(tile.bias)
    if tile.activation.inner != 1:
        scores.mul_(tile.activation.inner)
    return scores.tanh_() if tile.activation.capped else scores


def _slopes(tile: Tile, scores: Tensor) -> Tensor | None:
    return scores.square().neg_().add_(1) if tile.activation.capped else None


def _weights(gaps: Tensor) -> Tensor:
    return gaps.exp().masked_fill_(gaps <= SMALLEST_GAP, 0)


def _target_columns(tile: Tile) -> tuple[Tensor, Tensor]:
    """A column of the tile for each row, and whether that is the row's target."""
    column = (tile.targets - tile.first_column).unsqueeze(1)
    nearest = column.clamp(0, tile.products.size(1) - 1)
    return nearest, nearest == column
