"""Cuts `hidden @ weight.T` into tiles that share one buffer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from patcher import _flags
from replacements._ops.backends.base import Activation, Backend, Tile
from replacements._ops.head import products

# A CPU's tile stays in its cache. A GPU's is large enough to keep cuBLAS near its peak.
_CPU_TILE_MB = 8
_ACCELERATOR_TILE_MB = 128
_CPU_COLUMNS = 2048
_COLUMN_MULTIPLE = 64


def tile_shape(tokens: int, vocabulary: int, capacity: int, max_columns: int, row_multiple: int = 1) -> tuple[int, int]:
    """The rows and columns of a tile of at most `capacity` elements. `tokens` is a multiple of `row_multiple`."""
    # Wide rather than square: a row's sums and direction are touched once for each tile across.
    columns = min(vocabulary, max_columns, capacity, max(2 * math.isqrt(capacity), capacity // max(tokens, 1)))
    if _COLUMN_MULTIPLE < columns < vocabulary:
        columns -= columns % _COLUMN_MULTIPLE
    step = row_multiple if row_multiple <= capacity // columns else 1
    passes = max(1, math.ceil(tokens / (capacity // columns // step * step)))
    return max(1, math.ceil(tokens / passes / step) * step), columns


class Tiling:
    """Walks the vocabulary in strips, and the tokens within each, so that a weight is cast only once."""

    def __init__(
        self,
        backend: Backend,
        dtype: torch.dtype,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        activation: Activation,
    ) -> None:
        self.hidden = products.aligned(hidden.detach().to(dtype).contiguous())
        self._weight = weight.detach()
        self._bias = None if bias is None else bias.detach().float().contiguous()
        self._targets = targets.contiguous()
        self._activation = activation

        on_cpu = hidden.device.type == "cpu"
        megabytes = _flags.current().chunk_mb or (_CPU_TILE_MB if on_cpu else _ACCELERATOR_TILE_MB)
        capacity = max(1, int(megabytes * 2**20) // dtype.itemsize)
        max_columns = min(backend.max_columns, _CPU_COLUMNS) if on_cpu else backend.max_columns
        multiple = products.row_multiple(hidden.device, dtype)
        self.rows, self.columns = tile_shape(len(hidden), len(weight), capacity, max_columns, multiple)
        self._buffer = self.hidden.new_empty(self.rows * self.columns)

    def strips(self) -> Iterator[tuple[slice, Tensor]]:
        """Each range of the vocabulary, with its weights in the tiles' dtype."""
        if len(self.hidden) == 0:
            return
        as_it_is = self._weight.dtype == self.hidden.dtype and self._weight.is_contiguous()
        cast = None if as_it_is else self.hidden.new_empty(self.columns, self.hidden.size(1))
        for start in range(0, len(self._weight), self.columns):
            strip = self._weight[start : start + self.columns]
            yield slice(start, start + len(strip)), strip if cast is None else cast[: len(strip)].copy_(strip)

    def tiles(self, columns: slice, strip: Tensor) -> Iterator[tuple[slice, Tile]]:
        """Each range of tokens, with its tile. The next tile overwrites it."""
        bias = None if self._bias is None else self._bias[columns]
        for start in range(0, len(self.hidden), self.rows):
            rows = slice(start, start + self.rows)
            tile = products.project(self.hidden[rows], strip, self._buffer)
            yield rows, Tile(tile, bias, self._targets[rows], columns.start, self._activation)
