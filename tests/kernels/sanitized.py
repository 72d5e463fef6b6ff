"""A back end whose kernels run in `server.cpp`, under AddressSanitizer and UBSan."""

import os
import re
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import _grpo_kernels
import torch

from replacements._ops.backends.compiled import CompiledBackend
from tests.kernels.tools import CSRC, required

HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class KernelFault(Exception):
    """The server stopped. The message is its report."""


def _compile(folder, sources, *flags):
    """Objects that `folder` already holds are not compiled again."""
    command = [required("g++"), *_FLAGS, *flags]

    def compiled(source):
        output = folder / f"{source.name}.o"
        if not output.exists():
            subprocess.run([*command, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sources))
    subprocess.run([*command, *objects, "-o", folder / "server"], check=True)
    return folder / "server"


def emulated_cuda(folder, csrc=CSRC):
    sources = [*sorted(csrc.glob("cuda/*.cu")), HERE / "server.cpp", HERE / "emulation" / "scheduler.cpp"]
    program = _compile(folder, sources, f"-I{csrc}", f"-I{HERE / 'emulation'}", "-fno-strict-aliasing")
    max_columns = int(re.search(r"kMaxColumns = (\d+)", (csrc / "cuda" / "kernels.h").read_text())[1])
    return SanitizedBackend(program, half_tiles=True, max_columns=max_columns)


def sanitized_cpu(folder, lanes):
    """With no flag for an instruction set, the compiler splits a wide vector, so any processor runs any width."""
    sources = [CSRC / "cpu" / "kernels.cpp", HERE / "server.cpp"]
    variant = ["-DGRPO_VARIANT=sanitized", f"-DGRPO_LANES={lanes}", "-Wno-psabi"]
    if lanes == 8 and "avx2" in [kernels.name for kernels in _grpo_kernels.cpu_kernels()]:
        variant += ["-mavx2", "-mfma", "-mf16c"]  # This variant has a few intrinsics of its own.
    return SanitizedBackend(_compile(folder, sources, f"-I{CSRC}", "-fopenmp", *variant), half_tiles=False)


class SanitizedBackend(CompiledBackend):
    name = "sanitized"

    def __init__(self, program, half_tiles, max_columns=CompiledBackend.max_columns):
        super().__init__(RemoteKernels(program))
        self.half_tiles = half_tiles
        self.max_columns = max_columns

    def tile_dtype(self, dtype, device):
        return dtype if self.half_tiles else torch.float32

    def running_on(self, device):
        return nullcontext(0)

    def close(self):
        self.kernels.stop()


class RemoteKernels:
    """Stands in for `_grpo_kernels.Kernels`. After a fault, the next call starts a new server."""

    def __init__(self, program):
        self.program = program
        self._process = None

    def fold(self, tile, bias, targets, first_column, activation, sums, direction, gain, where):
        tile, _, _, _, direction = arrays = _tensors(tile, bias, targets, sums, direction)
        hidden_size = 0 if direction is None else direction.size(1)
        self._call([0, _DTYPES.index(tile.dtype), *tile.shape, first_column, *activation, hidden_size, gain], arrays)

    def differentiate(self, tile, bias, targets, first_column, activation, gradients, where):
        tile, *_ = arrays = _tensors(tile, bias, targets, gradients)
        self._call([1, _DTYPES.index(tile.dtype), *tile.shape, first_column, *activation], arrays)

    def score_rows(self, data, starts, targets, vocabulary, scale, scores, where):
        data, starts, *_ = arrays = _tensors(data, starts, targets, scores)
        self._call([2, _DTYPES.index(data.dtype), len(data), len(starts), vocabulary, scale], arrays)

    def differentiate_rows(self, data, starts, targets, vocabulary, scale, gradients, into, places, where):
        data, starts, _, _, into, _ = arrays = _tensors(data, starts, targets, gradients, into, places)
        self._call([3, _DTYPES.index(data.dtype), len(data), len(starts), vocabulary, scale, len(into)], arrays)

    def _call(self, numbers, arrays):
        if self._process is None:
            self._start()
        views = [None if array is None else array.view(-1).view(torch.uint8).numpy() for array in arrays]
        request = [struct.pack(f"=q{len(numbers)}dq", len(numbers), *numbers, len(arrays))]
        for array, view in zip(arrays, views, strict=True):
            header = (-1, 0) if array is None else (len(view), array.data_ptr() % 16)
            request += [struct.pack("=2q", *header), b"" if array is None else view]
        self._process.stdin.writelines(request)
        self._process.stdin.flush()
        for view in views:
            if view is not None:
                self._process.stdout.readinto(view)
        if self._process.stdout.read(1) != b".":
            raise KernelFault(self.stop())

    def _start(self):
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`stop` closes it)
        # Kernels allocate nothing, and the leak checker cannot run in many containers.
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        environment |= {"OMP_WAIT_POLICY": "passive"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._report}
        self._process = subprocess.Popen([self.program], env=environment, **pipes)

    def stop(self):
        """Returns what the server reported."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.communicate(timeout=60)
        with self._report as report:
            report.seek(0)
            return report.read()


def _tensors(*capsules):
    return [None if capsule is None else torch.from_dlpack(capsule) for capsule in capsules]
