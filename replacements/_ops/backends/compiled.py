"""The back ends that call the extension in `csrc/`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from replacements._ops.backends.base import Backend, Rows, Tile

if TYPE_CHECKING:
    from _grpo_kernels import CudaKernels, Kernels


class CompiledBackend(Backend):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    @abstractmethod
    def running_on(self, device: torch.device) -> AbstractContextManager[int]:
        """Readies the device, and gives the kernels' `where` argument."""

    def fold(self, tile: Tile, sums: Tensor, direction: Tensor | None, gain: float) -> None:
        with self.running_on(sums.device) as where:
            self.kernels.fold(*_tile_arguments(tile), _capsule(sums), _capsule(direction), gain, where)

    def differentiate(self, tile: Tile, gradients: Tensor) -> None:
        with self.running_on(gradients.device) as where:
            self.kernels.differentiate(*_tile_arguments(tile), _capsule(gradients), where)

    def score_rows(self, rows: Rows) -> Tensor:
        scores = rows.data.new_empty(len(rows.starts), 4, dtype=torch.float32)
        with self.running_on(scores.device) as where:
            self.kernels.score_rows(*_rows_arguments(rows), _capsule(scores), where)
        return scores

    def differentiate_rows(self, rows: Rows, gradients: Tensor, into: Tensor, places: Tensor) -> None:
        with self.running_on(into.device) as where:
            self.kernels.differentiate_rows(
                *_rows_arguments(rows), _capsule(gradients), _capsule(into), _capsule(places), where
            )


class CpuBackend(CompiledBackend):
    name = "cpu"

    def running_on(self, device: torch.device) -> AbstractContextManager[int]:
        return nullcontext(torch.get_num_threads())


class CudaBackend(CompiledBackend):
    name = "cuda"
    kernels: CudaKernels

    def __init__(self, kernels: CudaKernels) -> None:
        super().__init__(kernels)
        self.max_columns = kernels.max_columns

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and torch.version.hip is None

    @contextmanager
    def running_on(self, device: torch.device) -> Iterator[int]:
        with torch.cuda.device(device):
            yield torch.cuda.current_stream(device).cuda_stream


def _capsule(tensor: Tensor | None) -> object:
    # Unlike `Tensor.__dlpack__`, this never makes one stream wait for another.
    return None if tensor is None else to_dlpack(tensor)


def _tile_arguments(tile: Tile) -> tuple[object, object, object, int, tuple[float, float, bool]]:
    products, bias, targets, first_column, activation = tile
    return _capsule(products), _capsule(bias), _capsule(targets), first_column, activation


def _rows_arguments(rows: Rows) -> tuple[object, object, object, int, float]:
    return _capsule(rows.data), _capsule(rows.starts), _capsule(rows.targets), rows.vocabulary, rows.scale
