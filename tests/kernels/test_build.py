"""How an install picks its nvcc and its architectures. tests/test_install.py runs the real thing."""

import os
import sys

import _grpo_kernels
import pytest

from tests.kernels import tools
from tests.kernels.tools import cuda_build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA kernels are built on Linux only")

_NVCC = """#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.0" ;;
  --list-gpu-code) echo {knows} ;;
  *--dryrun*) echo '#$ LIBRARIES=  "-L{top}/lib64/stubs" "-L{top}/lib64"'; echo '#$ TOP={top}' ;;
  *) echo "$@" > "{top}/arguments"; {compiling} ;;
esac
"""


def toolkit(top, release="13.0", knows="sm_75 sm_80 sm_90 sm_120", compiling="true", library="lib64"):
    for folder in ("bin", library):
        (top / folder).mkdir(parents=True)
    (top / library / "libcudart_static.a").touch()
    (top / "bin" / "nvcc").write_text(_NVCC.format(top=top, release=release, knows=knows, compiling=compiling))
    (top / "bin" / "nvcc").chmod(0o755)
    return top


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds with no toolkit in sight but those that the test makes."""
    for name in [name for name in os.environ if name.startswith("CUDA")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "local toolkit"))
    monkeypatch.setenv("PATH", str(tmp_path / "on path" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    return lambda: cuda_build.first_that_builds("c++", tmp_path)


@pytest.fixture
def from_pypi(tmp_path):
    return toolkit(tmp_path / "site" / "nvidia" / "cu13", library="lib")


@pytest.mark.parametrize("place", ["local toolkit", "on path"])
def test_a_local_cuda_12_comes_first_and_builds_what_it_knows(build, tmp_path, from_pypi, place):
    local = toolkit(tmp_path / place, "12.4", "sm_70 sm_75 sm_80 sm_86 sm_87 sm_89 sm_90")
    files, description = build()
    assert description == "CUDA 12.4 for sm_75, sm_80, sm_86, sm_89, sm_90 and PTX"
    assert files[-1] == local / "lib64" / "libcudart_static.a"
    assert "arch=compute_75,code=compute_75" in (local / "arguments").read_text()


@pytest.mark.parametrize(
    "fault", [{"release": "11.8"}, {"compiling": "exit 1"}, {"library": "elsewhere"}, {"knows": "sm_70"}]
)
def test_a_local_toolkit_that_fails_gives_way_to_pypis(build, tmp_path, from_pypi, fault):
    toolkit(tmp_path / "local toolkit", **fault)
    files, _ = build()
    assert files[-1] == from_pypi / "lib" / "libcudart_static.a"


def test_an_nvcc_that_was_asked_for_is_the_only_one_tried(build, tmp_path, from_pypi, monkeypatch):
    monkeypatch.setenv("CUDACXX", str(tmp_path / "missing"))
    assert build() == ([], f"{tmp_path / 'missing'}: No such file or directory")


def test_cudaarchs_replaces_the_list(build, tmp_path, from_pypi, monkeypatch):
    monkeypatch.setenv("CUDAARCHS", "70;80-real")
    assert "does not know sm_70, which CUDAARCHS asks for" in build()[1]
    toolkit(tmp_path / "local toolkit", "12.4", "sm_70 sm_75 sm_80")
    assert build()[1] == "CUDA 12.4 for sm_70, sm_80 and PTX"


def test_without_any_nvcc_there_is_nothing_to_link(build):
    assert build() == ([], "no nvcc was found")


def test_the_default_build_covers_every_architecture():
    tools.need(_grpo_kernels.cuda_build.startswith("CUDA 13"), "kernels built with CUDA 13")
    assert _grpo_kernels.cuda_build.endswith("for sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120 and PTX")


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_tool_fails_in_ci_and_skips_elsewhere(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="needs nvcc") as raised:
        tools.required("nvcc")
    assert raised.type is outcome
