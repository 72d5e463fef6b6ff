"""The head's matrix products, each by the fastest route that torch has."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from replacements._ops.out_of_memory import is_out_of_memory

_ONEDNN_ROWS = 32
# In multiplications. A smaller product takes less time than oneDNN needs to find its kernel.
_ONEDNN_LEAST_WORK = 2**22


def row_multiple(device: torch.device, dtype: torch.dtype) -> int:
    """oneDNN compiles and keeps a kernel for each shape, so it must see few. Tiles have a multiple of this in rows."""
    return _ONEDNN_ROWS if device.type == "cpu" and dtype == torch.float32 and onednn_is_faster() else 1


def aligned(tensor: Tensor) -> Tensor:
    """How a matrix product rounds can depend on its operands' addresses. torch's own are multiples of 64."""
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


def project(hidden: Tensor, strip: Tensor, buffer: Tensor) -> Tensor:
    """`hidden @ strip.T`, contiguous, in `buffer` where the operator allows."""
    if _goes_to_onednn(hidden, len(strip)):
        return _onednn_linear(hidden, strip)
    rows, columns = len(hidden), len(strip)
    return torch.mm(hidden, strip.T, out=buffer[: rows * columns].view(rows, columns))


def accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool = False) -> None:
    """`total += left @ right` in float32; `total = left @ right` if `first`.

    The product is never rounded to half precision on the way: tile after tile, that biases training.
    """
    beta = 0 if first else 1
    if _goes_to_onednn(left, right.size(1)):
        product = _onednn_linear(left, right.T)
        total.copy_(product) if first else total.add_(product)
    elif left.dtype != torch.float32 and not left.is_cpu and _has_widening_product(left.device, left.dtype):
        torch.addmm(total, left, right, beta=beta, out_dtype=torch.float32, out=total)
    else:
        # TF32 has every digit of a half-precision number, and is eight times as fast as float32.
        with nullcontext() if left.dtype == torch.float32 else _tf32(left.device):
            torch.addmm(total, left.float(), right.float(), beta=beta, out=total)


@contextmanager
def _tf32(device: torch.device) -> Iterator[None]:
    """From torch 2.9 it is an error to mix the two ways to set it."""
    settings = {"cuda": torch.backends.cuda.matmul, "xpu": torch.backends.mkldnn}.get(device.type)
    newer = device.type == "cuda" and hasattr(settings, "fp32_precision")
    name, on = ("fp32_precision", "tf32") if newer else ("allow_tf32", True)
    before = getattr(settings, name, None)
    if before in (None, on):
        yield
        return
    setattr(settings, name, on)
    try:
        yield
    finally:
        setattr(settings, name, before)


@functools.cache
def _has_widening_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Tried, not looked up: it depends on torch's release, and for bfloat16 on the GPU's generation."""
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    total = torch.full((8, 8), 2.0**-12, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return bool((total == 8 + 2.0**-12).all())


def _goes_to_onednn(left: Tensor, columns: int) -> bool:
    is_served = left.is_cpu and left.dtype == torch.float32
    return is_served and left.numel() * columns >= _ONEDNN_LEAST_WORK and onednn_is_faster()


@functools.cache
def onednn_is_faster() -> bool:
    """MKL, behind `torch.mm`, leaves AVX-512 unused on AMD processors. oneDNN does not.

    A rule and not a timing, so that a machine gives the same bits in every run.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return product
