"""Three builds, each into a clean environment. A build is slow, so each one answers several questions."""

import os
import platform
import shutil
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.kernels.tools import required
from tests.support.clean_environment import CleanEnvironment
from tests.support.worker import ROOT

_SCORE = """
import patcher, replacements, torch
scores = replacements.linear_logprobs(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([0]))
print("scored", round(scores.logprobs.exp().item(), 5), patcher.status().backend)
"""
_CUDA_BUILD = "CUDA 13.0 for sm_90 and PTX"
_BUILD_SDIST = "import os, sys, scikit_build_core.build as b; os.chdir(sys.argv[1]); b.build_sdist(sys.argv[2])"

where_pypi_has_nvcc = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no nvcc for this platform"
)


def check_kernels(clean, **options):
    """With `train`, what cibuildwheel runs on each wheel."""
    return clean.run(clean.python, ROOT / "tests" / "installed" / "check_kernels.py", _CUDA_BUILD, **options)


def train(clean):
    for name in ("tests/installed", "tests/support", "benchmarks"):
        shutil.copytree(ROOT / name, clean.folder / name)
    command = ["grpo-patcher", "run", "tests/installed/train.py"]
    return clean.run(*command, PATH=str(clean.python.parent), PATCHER_STRICT="1", CUDA_VISIBLE_DEVICES="")


def with_wheel(wheel, folder):
    """Installs it with no compiler on the PATH."""
    clean = CleanEnvironment(folder)
    clean.pip("install", "--no-index", "--no-compile", wheel, PATH=str(clean.python.parent))
    return clean


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    clean = CleanEnvironment(folder / "environment")
    clean.run(clean.python, "-c", _BUILD_SDIST, ROOT, folder)
    (path,) = folder.glob("*.tar.gz")
    return path


def path_without_nvcc(links):
    links.mkdir()
    for folder in map(Path, os.get_exec_path()):
        for program in folder.glob("*"):
            if program.name not in ("nvcc", "ptxas", "fatbinary") and not (links / program.name).is_symlink():
                (links / program.name).symlink_to(program)
    assert shutil.which("nvcc", path=links) is None
    return str(links)


def install_from_git_and_train(sdist, tmp_path):
    required("nvcc")
    clean = CleanEnvironment(tmp_path / "environment")
    with tarfile.open(sdist) as archive:  # The working tree, less what git ignores, whether or not it is committed.
        archive.extractall(tmp_path, filter="data")
    repository = tmp_path / sdist.name.removesuffix(".tar.gz")
    (repository / "PKG-INFO").unlink()
    git = [required("git"), "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        clean.run(*git, *arguments, GIT_CONFIG_GLOBAL=os.devnull)

    too_new = tmp_path / "g++"
    too_new.write_text(f'#!/bin/sh\nexec {required("g++")} -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    unoptimised = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "CUDAARCHS": "90"}  # To save time.
    clean.pip("install", "--no-build-isolation", f"git+{repository.as_uri()}", CUDAHOSTCXX=str(too_new), **unoptimised)
    return check_kernels(clean, succeeds=False), train(clean)


@pytest.fixture(scope="module")
def from_git(sdist, tmp_path_factory):
    """Runs beside the wheel's build, since most of either uses one core."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(install_from_git_and_train, sdist, tmp_path_factory.mktemp("git"))


@pytest.fixture(scope="module")
def wheel_and_log(sdist, from_git, tmp_path_factory):
    """Built as pip does by default, in isolation, on a machine without a CUDA toolkit."""
    required("g++")
    folder = tmp_path_factory.mktemp("wheel")
    hidden = {"PATH": path_without_nvcc(folder / "bin"), "CUDA_HOME": str(folder / "missing")}
    build = ["wheel", "--verbose", "--no-deps", "--wheel-dir", folder, sdist]
    wanted = {"GRPO_REQUIRE_KERNELS": "1", "CUDAARCHS": "90"}  # One architecture, to save time.
    log = CleanEnvironment(folder / "environment").pip(*build, **wanted, **hidden)
    (wheel,) = folder.glob("*.whl")
    return wheel, log


@where_pypi_has_nvcc
def test_a_wheel_from_the_sdist_has_cuda_kernels_without_a_toolkit_and_trains(wheel_and_log, tmp_path):
    wheel, log = wheel_and_log
    assert "nvidia/cu13/bin/nvcc" in log
    with zipfile.ZipFile(wheel) as archive:
        assert {"patcher/py.typed", "replacements/py.typed", "_grpo_kernels.pyi"} <= set(archive.namelist())
    clean = with_wheel(wheel, tmp_path)
    assert f"portable and {_CUDA_BUILD}" in check_kernels(clean)
    assert "trained on cpu" in train(clean)


def test_a_wheel_holds_the_notices_of_what_it_links(wheel_and_log):
    with zipfile.ZipFile(wheel_and_log[0]) as archive:
        notices = b"".join(archive.read(name) for name in archive.namelist() if ".dist-info/licenses/" in name)
    for line in (b"Apache License", b"Redistributions in binary form must reproduce", b"MIT License"):
        assert line in notices


@where_pypi_has_nvcc
def test_an_openmp_that_is_not_torchs_fails_the_release_and_a_missing_one_leaves_torch_to_run(wheel_and_log, tmp_path):
    clean = with_wheel(wheel_and_log[0], tmp_path)
    (module,) = clean.site.glob("_grpo_kernels*.so")
    runtime = Path(clean.run(required("g++"), "-print-file-name=libgomp.so.1").strip())
    # As auditwheel bundles a library: under another name.
    for source, copy in ((module, module), (runtime, tmp_path / "libcopy.so.1")):
        copy.write_bytes(source.read_bytes().replace(b"libgomp.so.1", b"libcopy.so.1"))
    assert "a second OpenMP runtime" in check_kernels(clean, succeeds=False, LD_LIBRARY_PATH=str(tmp_path))
    printed = clean.run(clean.python, "-c", _SCORE)
    assert "scored 0.25 torch" in printed
    assert "the kernels do not load (libcopy.so.1: cannot open" in printed


@pytest.mark.parametrize(
    ("variable", "value", "lack"),
    [
        ("CXX", "/missing", "No C++ compiler"),
        ("CMAKE_ARGS", "-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON", "No OpenMP"),
        ("CUDACXX", "/missing", "No CUDA kernels"),
    ],
)
def test_a_release_does_not_build_without_its_kernels(sdist, tmp_path, variable, value, lack):
    required("g++")
    tomllib = pytest.importorskip("tomllib")
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]["environment"]
    variables = {"GRPO_REQUIRE_KERNELS": release["GRPO_REQUIRE_KERNELS"], variable: value}
    build = ["wheel", "--no-build-isolation", "--no-cache-dir", "--no-deps", sdist]
    log = CleanEnvironment(tmp_path).pip(*build, succeeds=False, **variables)
    assert f"{lack}, and GRPO_REQUIRE_KERNELS is set" in log


def test_installing_leaves_the_users_libraries_alone_however_old(wheel_and_log, tmp_path):
    clean = CleanEnvironment(tmp_path, only=("pip", "libcst", "packaging", "pyyaml"))
    records = [clean.site / f"{name}-0.1.dist-info" / "METADATA" for name in ("torch", "transformers", "trl")]
    for record in records:
        record.parent.mkdir()
        record.write_text(f"Metadata-Version: 2.1\nName: {record.parent.name.partition('-')[0]}\nVersion: 0.1\n")
    # Without an index, pip fails if it wants any other release. Even an eager upgrade must not look at them.
    log = clean.pip("install", "--no-index", "--upgrade", "--upgrade-strategy", "eager", wheel_and_log[0])
    assert "Installing collected packages: grpo-patcher\n" in log
    assert not [name for name in ("torch", "transformers", "trl") if f"satisfied: {name}" in log]
    assert all(record.exists() for record in records)


def test_from_a_git_url_with_a_compiler_that_nvcc_rejects_it_trains_on_the_cpu_kernels(from_git):
    faults, training = from_git.result()
    assert "the CUDA kernels are missing" in faults
    assert "unsupported GNU version" in faults
    assert "trained on cpu" in training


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


def test_without_a_compiler_it_installs_and_says_that_torch_runs(sdist, tmp_path):
    clean, missing = CleanEnvironment(tmp_path), str(tmp_path / "missing")
    clean.pip("install", "--no-build-isolation", "--no-cache-dir", sdist, CXX=missing, CC=missing)
    assert not list(clean.site.glob("_grpo_kernels*"))
    printed = clean.run(clean.python, "-c", _SCORE)
    assert "scored 0.25 torch" in printed
    assert "running on the torch back end: the kernels were not built" in printed
