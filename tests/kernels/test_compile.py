"""What nvcc makes of the CUDA source, with the flags that an install uses."""

import re
import subprocess
from typing import NamedTuple

import pytest

from tests.kernels.tools import cuda_build, need, required

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
_STRICT = ["--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-Xptxas=-v,-warn-spills,-warn-lmem-usage"]


class Compiled(NamedTuple):
    log: str
    kernels: dict
    """The PTX of each."""


@pytest.fixture(scope="module", params=cuda_build.SOURCES, ids=lambda source: source.name)
def compiled(request, tmp_path_factory):
    nvcc = required("nvcc")
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
    need("sm_120" in known, "an nvcc of CUDA 12.8 or later")
    folder = tmp_path_factory.mktemp("nvcc")
    command = [
        nvcc,
        *cuda_build.flags(request.param, list(cuda_build.ARCHITECTURES)),
        *_STRICT,
        "--keep",
        "-c",
        request.param,
    ]
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    (ptx,) = folder.glob("*compute_75.ptx")
    kernels = {body.partition("(")[0]: body for body in ptx.read_text().split(".entry ")[1:]}
    assert kernels
    return Compiled(result.stdout, kernels)


def test_every_kernel_compiles_for_every_architecture_with_no_warning(compiled):
    assert "warning" not in compiled.log
    entries = re.findall(r"Compiling entry function '(\w+)' for 'sm_(\d+)'", compiled.log)
    assert set(entries) == {(name, str(number)) for name in compiled.kernels for number in ARCHITECTURES}


def test_nothing_is_spilled_or_kept_in_local_memory(compiled):
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", compiled.log)
    assert usage == [("0", "0", "0")] * (len(compiled.kernels) * len(ARCHITECTURES))


def test_two_full_blocks_fit_a_multiprocessor(compiled):
    registers = max(map(int, re.findall(r"Used (\d+) registers", compiled.log)))
    threads = max(int(re.search(r"\.maxntid (\d+)", ptx)[1]) for ptx in compiled.kernels.values())
    assert 2 * threads * registers <= 65536


def test_every_kernel_loads_16_bytes_at_a_time(compiled):
    for name, ptx in compiled.kernels.items():
        assert re.search(r"ld\.global(\.nc)?\.v4\.[buf]32", ptx), name


def test_the_compiler_has_no_choice_in_how_a_rows_score_is_rounded(compiled):
    """ptxas may fuse only those products and sums that name no rounding."""
    for name, ptx in compiled.kernels.items():
        assert bool(re.search(r"\s(mul|add|sub)\.f32", ptx)) == ("row_kernel" not in name), name


def test_there_are_no_atomics_and_no_fast_math(compiled):
    for name, ptx in compiled.kernels.items():
        # Fast math flushes every product to zero. The precise expf and tanhf use approximations inside.
        assert not re.search(r"\s(atom|red)\.|mul(\.rn)?\.ftz|tanh\.approx|div\.approx", ptx), name
