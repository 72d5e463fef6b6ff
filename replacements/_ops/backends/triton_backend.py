"""The back end for GPUs that the compiled kernels cannot serve. Importing it imports Triton."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from replacements._ops.backends import triton_kernels as kernels
from replacements._ops.backends.base import Backend, Rows, Tile


class TritonBackend(Backend):
    name = "triton"

    def fold(self, tile: Tile, sums: Tensor, direction: Tensor | None, gain: float) -> None:
        rescaled = (sums, -1) if direction is None else (direction, direction.size(1))
        _launch(kernels.fold, len(sums), *_tile_arguments(tile, sums), sums, *rescaled, gain)

    def differentiate(self, tile: Tile, gradients: Tensor) -> None:
        _launch(kernels.differentiate, len(gradients), *_tile_arguments(tile, gradients), gradients)

    def score_rows(self, rows: Rows) -> Tensor:
        scores = rows.data.new_full((len(rows.starts), 4), torch.nan, dtype=torch.float32)
        _launch(kernels.score_rows, len(scores), *_rows_arguments(rows), scores)
        return scores

    def differentiate_rows(self, rows: Rows, gradients: Tensor, into: Tensor, places: Tensor) -> None:
        _launch(kernels.differentiate_rows, len(places), *_rows_arguments(rows), gradients, into, len(into), places)


def _launch(kernel: Any, rows: int, *arguments: Any) -> None:
    """On torch's current stream, for the device of the first argument."""
    if not all(each.is_contiguous() for each in arguments if isinstance(each, Tensor)):
        raise ValueError("the Triton kernels take contiguous tensors")
    device = arguments[0].device
    if rows:
        with nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
            kernel[(rows,)](*arguments, num_warps=kernels.WARPS)


def _tile_arguments(tile: Tile, unread: Tensor) -> tuple[Any, ...]:
    """Without a bias the kernel gets `unread`, any float32 tensor, so that one compiled variant serves both cases."""
    products, bias, targets, first_column, (inner, outer, capped) = tile
    biased = (unread, 0) if bias is None else (bias, 1)
    return products, products.size(1), *biased, targets, first_column, inner, outer, int(capped)


def _rows_arguments(rows: Rows) -> tuple[Any, ...]:
    return rows.data, len(rows.data), rows.starts, rows.targets, rows.vocabulary, rows.scale
