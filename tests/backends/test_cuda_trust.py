"""Whatever keeps the CUDA kernels from a GPU gives Triton's, or else torch's with a warning that names the fix."""

import ctypes.util
import re
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import _grpo_kernels
import pytest
import torch

import patcher
from replacements._ops.backends import choice, self_check
from replacements._ops.backends.compiled import CudaBackend
from replacements._ops.backends.reference import TorchBackend
from tests.kernels.tools import need

_TRITON = "replacements._ops.backends.triton_backend"
GPUS = (torch.device("cuda", 0), torch.device("cuda", 1))


@pytest.fixture(autouse=True)
def _torch_believes_in_a_gpu(monkeypatch):
    monkeypatch.setattr(CudaBackend, "running_on", lambda self, device: nullcontext(0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setitem(sys.modules, _TRITON, None)


@pytest.fixture
def triton(monkeypatch, kernels):
    """A Triton back end that is really torch's."""
    backend = type("StandIn", (TorchBackend,), {"name": "triton"})
    monkeypatch.setitem(sys.modules, _TRITON, SimpleNamespace(TritonBackend=backend))
    return backend


@pytest.fixture
def kernels(monkeypatch):
    """CUDA kernels that are really the CPU's, and a self-check that runs there."""
    kernels = mock.Mock(max_columns=2048, **{"obstacle.return_value": None})
    cpu, check = _grpo_kernels.cpu_kernels()[0], self_check.disagreement
    for name in (name for name in dir(cpu) if not name.startswith("_") and name != "name"):
        getattr(kernels, name).side_effect = getattr(cpu, name)
    monkeypatch.setattr(_grpo_kernels, "cuda_kernels", lambda: kernels)
    monkeypatch.setattr(CudaBackend, "running_on", lambda self, device: nullcontext(1))
    monkeypatch.setattr(self_check, "disagreement", lambda backend, device: check(backend, torch.device("cpu")))
    return kernels


def the_one_warning():
    with pytest.warns(patcher.FallbackWarning) as caught:
        assert [choice.backend_for(device).name for device in GPUS * 2] == ["torch"] * 4
    assert len(caught) == 1
    assert patcher.status().features["native"].reason in str(caught[0].message)
    return str(caught[0].message)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_the_real_runtime_without_a_driver():
    need(_grpo_kernels.cuda_kernels(), "the CUDA kernels")
    warning = the_one_warning()
    assert (
        f"too old for the CUDA kernels (cudaErrorInsufficientDriver; built with {_grpo_kernels.cuda_build}" in warning
    )
    assert "Update the driver" in warning


def test_right_kernels_are_checked_once_and_used_in_silence(kernels):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert choice.backend_for(GPUS[0]).name == "cuda"
        calls = kernels.fold.call_count
        assert choice.backend_for(GPUS[0]).name == "cuda"
    assert kernels.fold.call_count == calls > 0


@pytest.mark.parametrize("error", ["cudaErrorNoKernelImageForDevice", "cudaErrorUnsupportedPtxVersion"])
def test_an_unknown_architecture(kernels, error):
    kernels.obstacle.return_value = error
    warning = the_one_warning()
    assert f"no code for this GPU ({error}" in warning
    assert "Set CUDAARCHS=70" in warning
    assert not kernels.fold.called


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda *_: None, "differ from torch's"), (RuntimeError("cudaErrorLaunchOutOfResources"), "OutOfResources")],
)
def test_a_failed_self_check(kernels, fault, cause):
    kernels.differentiate.side_effect = fault
    warning = the_one_warning()
    assert all(part in warning for part in ("failed their self-check", cause, "CUDACXX", "PATCHER_BACKEND=torch"))


def test_any_other_error_of_the_runtime_is_named(kernels):
    kernels.obstacle.return_value = "cudaErrorDevicesUnavailable"
    assert "cudaErrorDevicesUnavailable" in the_one_warning()


def test_kernels_that_were_not_built(monkeypatch):
    monkeypatch.setattr(_grpo_kernels, "cuda_kernels", lambda: None)
    monkeypatch.setattr(_grpo_kernels, "cuda_build", "nvcc: unsupported GNU version")
    warning = the_one_warning()
    assert "not built (nvcc: unsupported GNU version)" in warning
    assert "CUDAHOSTCXX" in warning


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("cudaErrorMemoryAllocation")])
def test_a_full_gpu_is_not_held_against_the_kernels(kernels, error):
    kernels.obstacle.side_effect = ["cudaErrorMemoryAllocation", None, None]
    right, kernels.fold.side_effect = kernels.fold.side_effect, error
    for expected in (torch.OutOfMemoryError, type(error)):
        with pytest.raises(expected):
            choice.backend_for(GPUS[0])
    kernels.fold.side_effect = right
    assert choice.backend_for(GPUS[0]).name == "cuda"


def test_strict_makes_it_an_error(kernels, monkeypatch):
    monkeypatch.setenv("PATCHER_STRICT", "1")
    kernels.obstacle.return_value = "cudaErrorInsufficientDriver"
    with pytest.raises(RuntimeError, match=r"PATCHER_STRICT.*Update the driver"):
        choice.backend_for(GPUS[0])


def test_the_compiled_kernels_come_before_tritons(triton):
    assert choice.backend_for(GPUS[0]).name == "cuda"


@pytest.mark.parametrize("where", ["an old driver", "ROCm", "XPU"])
def test_triton_serves_the_gpus_that_they_cannot(kernels, triton, monkeypatch, where):
    monkeypatch.setenv("PATCHER_STRICT", "1")
    kernels.obstacle.return_value = "cudaErrorInsufficientDriver" if where == "an old driver" else None
    monkeypatch.setattr(torch.version, "hip", "6.2" if where == "ROCm" else None)
    assert choice.backend_for(torch.device("xpu" if where == "XPU" else "cuda", 0)).name == "triton"
    active, note, _ = patcher.status().features["native"]
    assert (patcher.status().backend, active) == ("triton", True)
    assert note.startswith("Triton's kernels run, since ")


def test_a_failed_self_check_is_still_warned_of(kernels, triton):
    kernels.differentiate.side_effect = lambda *_: None
    with pytest.warns(patcher.FallbackWarning, match="Triton's kernels run, since the CUDA kernels failed"):
        assert choice.backend_for(GPUS[0]).name == "triton"


@pytest.mark.parametrize("fault", [lambda *_: None, OSError("no C compiler")], ids=["wrong", "does not build"])
def test_triton_has_to_pass_the_self_check_too(kernels, triton, monkeypatch, fault):
    kernels.obstacle.return_value = "cudaErrorInsufficientDriver"
    triton.differentiate = mock.Mock(side_effect=fault)
    assert re.search(
        "Update the driver.*Triton's kernels fail on this machine .*(differ|no C compiler)", the_one_warning()
    )
    monkeypatch.setenv("PATCHER_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="PATCHER_BACKEND=triton cannot be honoured: Triton's kernels fail"):
        choice.backend_for(GPUS[0])


def test_triton_can_be_demanded_but_not_for_a_cpu(triton, monkeypatch):
    monkeypatch.setenv("PATCHER_BACKEND", "triton")
    assert choice.backend_for(GPUS[0]).name == "triton"
    with pytest.raises(RuntimeError, match="Triton serves GPUs, and the tensors are on cpu"):
        choice.backend_for(torch.device("cpu"))
