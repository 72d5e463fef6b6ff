"""Picks the back end for a device, and reports it."""

import functools

import torch

from patcher import _flags, _status
from replacements._ops.backends import cuda_trust
from replacements._ops.backends.base import Backend
from replacements._ops.backends.compiled import CpuBackend, CudaBackend
from replacements._ops.backends.reference import TorchBackend

_TORCH = TorchBackend()


def backend_for(device: torch.device) -> Backend:
    flags = _flags.current()
    if "native" in flags.disable:
        return _use_torch(_status.SWITCHED_OFF)
    if flags.backend == _TORCH.name:
        return _use_torch("PATCHER_BACKEND is torch")
    compiled = _compiled_for(device)
    if isinstance(compiled, str):
        if flags.backend != "auto":
            raise RuntimeError(f"PATCHER_BACKEND={flags.backend} cannot be honoured: {compiled}")
        _status.fall_back(f"running on the torch back end: {compiled}")
        return _use_torch(compiled)
    if flags.backend not in ("auto", compiled.name):
        raise RuntimeError(f"PATCHER_BACKEND={flags.backend} cannot be honoured: the tensors are on {device}")
    _status.report_backend(compiled.name)
    _status.report_on("native")
    return compiled


def _use_torch(reason: str) -> Backend:
    _status.report_backend(_TORCH.name)
    _status.report_off(reason, "native")
    return _TORCH


@functools.cache
def _compiled_for(device: torch.device) -> Backend | str:
    """The compiled back end for `device`, or why there is none."""
    try:
        import _grpo_kernels
    except ModuleNotFoundError:
        return "the kernels were not built. Install GCC or Clang and Python's headers, and reinstall grpo-patcher"
    except ImportError as error:
        return f"the kernels do not load ({error}). Reinstall grpo-patcher on this machine"

    if device.type == "cpu":
        return CpuBackend(_grpo_kernels.cpu_kernels()[0])
    if not CudaBackend.serves(device):
        return f"there are no compiled kernels for {device.type} devices of this kind"
    kernels = _grpo_kernels.cuda_kernels()
    if kernels is None:
        return cuda_trust.not_built(_grpo_kernels.cuda_build)
    cuda = CudaBackend(kernels)
    return cuda_trust.objection(cuda, device, _grpo_kernels.cuda_build) or cuda
