"""The compiled kernels. Tensors are DLPack capsules; `where` is a thread count (CPU) or a stream (CUDA)."""

from typing import type_check_only

@type_check_only
class Kernels:
    def fold(
        self,
        tile: object,
        bias: object | None,
        targets: object,
        first_column: int,
        activation: tuple[float, float, bool],
        sums: object,
        direction: object | None,
        gain: float,
        where: int,
    ) -> None: ...
    def differentiate(
        self,
        tile: object,
        bias: object | None,
        targets: object,
        first_column: int,
        activation: tuple[float, float, bool],
        gradients: object,
        where: int,
    ) -> None: ...
    def score_rows(
        self, data: object, starts: object, targets: object, vocabulary: int, scale: float, scores: object, where: int
    ) -> None: ...
    def differentiate_rows(
        self,
        data: object,
        starts: object,
        targets: object,
        vocabulary: int,
        scale: float,
        gradients: object,
        into: object,
        places: object,
        where: int,
    ) -> None: ...

class CpuKernels(Kernels):
    @property
    def name(self) -> str: ...

class CudaKernels(Kernels):
    @property
    def max_columns(self) -> int: ...
    def obstacle(self) -> str | None:
        """The name of the CUDA error that keeps the kernels from running on the current device."""

cuda_build: str
"""What the CUDA kernels were built with and for, or why they were not built."""

def cpu_kernels() -> list[CpuKernels]:
    """The variants that this processor can run, fastest first."""

def cuda_kernels() -> CudaKernels | None:
    """None if they were not built."""
