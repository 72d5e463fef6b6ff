from contextlib import closing

import pytest

from replacements._ops.head import tiling
from tests.kernels import sanitized


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    with closing(sanitized.emulated_cuda(tmp_path_factory.mktemp("emulated"))) as backend:
        yield backend


@pytest.fixture(
    scope="session", params=["emulated cuda", 4, 8, 16], ids=lambda p: f"cpu, {p} lanes" if isinstance(p, int) else p
)
def backend(request, tmp_path_factory):
    """The CUDA source, and the CPU source at the width of each instruction set."""
    if request.param == "emulated cuda":
        yield request.getfixturevalue("emulated")
    else:
        with closing(sanitized.sanitized_cpu(tmp_path_factory.mktemp("cpu"), request.param)) as built:
            yield built


@pytest.fixture(autouse=True)
def _tiles_as_wide_as_on_a_gpu(monkeypatch):
    """The tensors are on the CPU, whose narrow tiles would never fill a block."""
    monkeypatch.setattr(tiling, "_CPU_COLUMNS", 2**30)
