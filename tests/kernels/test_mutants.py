"""The harness is worth only what it catches, so here it is given faulty copies of the CUDA source."""

import shutil
from contextlib import closing

import pytest
import torch

from tests.head import cases
from tests.kernels import sanitized
from tests.kernels.tools import CSRC

# The file, what it says, what the mutant says, and the report.
FAULTS = {
    "a read past a shared array": (
        "block.h",
        "lane < blockDim.x / kWarp ? per_warp[lane]",
        "lane <= blockDim.x / kWarp ? per_warp[lane]",
        "block.h.*load of address .* with insufficient space|global-buffer-overflow.*'peaks'",
    ),
    "a missing barrier": ("block.h", "__syncthreads();", "", "race: "),
    "a barrier that one warp skips": (
        "block.h",
        "__syncthreads();",
        "if (threadIdx.x >= kWarp) __syncthreads();",
        "deadlock: ",
    ),
    "a tail that is read": ("block.h", "i % Size < columns - start ?", "0 < columns - start ?", "heap-buffer-overflow"),
    "a tail that counts": ("block.h", "i == target || i >= end", "i == target", "^logprobs: "),
    "a misaligned wide load": ("block.h", "(row) % 16 == 0 && columns % Size == 0", "(row) != 0", "misaligned address"),
}
# The first is wide enough for a full block, and ends in a part of a pack. The second's rows are not aligned.
_CASES = (cases.Case(tokens=2, vocabulary=16384 + 5), cases.Case(tokens=2, vocabulary=33))


def run_cases(backend):
    for case in _CASES:
        cases.check_case(backend, "cpu", case, torch.float32)


def test_the_source_as_it_is_passes(emulated):
    run_cases(emulated)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(emulated, tmp_path, name):
    file, right, wrong, report = FAULTS[name]
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    source = csrc / "cuda" / file
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    for built in emulated.kernels.program.parent.glob("*.o"):
        if built.name != "kernels.cu.o":  # Only the tile kernels run here.
            shutil.copy(built, tmp_path)

    with (
        closing(sanitized.emulated_cuda(tmp_path, csrc)) as mutant,
        pytest.raises((sanitized.KernelFault, AssertionError), match=f"(?s){report}"),
    ):
        run_cases(mutant)
