import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.kernels.tools import required
from tests.support.worker import ROOT, environment

_SCORE_FROM = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in finder.__module__]
sys.path.insert(0, sys.argv[1])
sys.modules["_grpo_kernels"] = None  # The development environment has its own.
import patcher, replacements, torch
assert replacements.__file__.startswith(sys.argv[1])
scores = replacements.linear_logprobs(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([0]))
print(round(scores.logprobs.exp().item(), 5), patcher.status().backend)
"""
_DESCRIBE = """
import _grpo_kernels as kernels
print(len(kernels.cpu_kernels()) > 0, kernels.cuda_kernels() is not None, kernels.cuda_build)
"""

where_pypi_has_nvcc = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no nvcc for this platform"
)


def install(target, **variables):
    """Returns what the build printed."""
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--target", target, ROOT]
    inherited = {name: value for name, value in environment().items() if not name.startswith("CUDA")}
    result = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def describe(target):
    # Without site-packages, the only extension in sight is the one in `target`.
    return subprocess.check_output([sys.executable, "-S", "-c", _DESCRIBE], cwd=target, text=True).strip()


def path_without_nvcc(links):
    links.mkdir()
    for folder in map(Path, os.get_exec_path()):
        for program in folder.glob("*"):
            if program.name not in ("nvcc", "ptxas", "fatbinary") and not (links / program.name).is_symlink():
                (links / program.name).symlink_to(program)
    assert shutil.which("nvcc", path=links) is None
    return str(links)


@where_pypi_has_nvcc
def test_without_a_toolkit_pip_gets_nvcc_and_builds_the_cuda_kernels(tmp_path):
    required("g++")
    hidden = {"PATH": path_without_nvcc(tmp_path / "bin"), "CUDA_HOME": str(tmp_path / "missing")}
    log = install(tmp_path / "site", CUDAARCHS="90", **hidden)  # One architecture, to save time.
    assert "nvidia/cu13/bin/nvcc" in log
    assert describe(tmp_path / "site") == "True True CUDA 13.0 for sm_90 and PTX"


@where_pypi_has_nvcc
def test_when_nvcc_rejects_the_host_compiler_the_cpu_kernels_install_with_the_reason(tmp_path):
    too_new = tmp_path / "g++"
    too_new.write_text(f'#!/bin/sh\nexec {required("g++")} -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    install(tmp_path / "site", CUDAHOSTCXX=str(too_new), CUDAARCHS="90")
    description = describe(tmp_path / "site")
    assert description.startswith("True False ")
    assert "unsupported GNU version" in description


@pytest.mark.parametrize(
    ("system", "machine", "count"),
    [
        ("linux", "x86_64", 5),
        ("linux", "aarch64", 5),
        ("linux", "ppc64le", 0),
        ("darwin", "x86_64", 0),
        ("win32", "AMD64", 0),
    ],
)
def test_nvcc_is_asked_for_only_where_it_can_be_had(system, machine, count):
    tomllib = pytest.importorskip("tomllib")
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"])
    markers = [each.marker for each in requirements if each.name.startswith("nvidia")]
    assert sum(marker.evaluate({"sys_platform": system, "platform_machine": machine}) for marker in markers) == count


def test_without_a_compiler_it_installs_and_says_that_torch_runs(tmp_path):
    install(tmp_path, CXX=str(tmp_path / "missing"), CC=str(tmp_path / "missing"))
    assert not list(tmp_path.glob("_grpo_kernels*"))

    result = subprocess.run([sys.executable, "-c", _SCORE_FROM, tmp_path], capture_output=True, text=True)
    assert result.stdout.split() == ["0.25", "torch"], result.stderr
    assert "running on the torch back end: the kernels were not built" in result.stderr
