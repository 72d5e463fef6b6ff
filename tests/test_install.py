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

# It does not import patcher: `grpo-patcher run` has to.
_TRAIN = """
import sys
sys.path.insert(0, "support")
from tests.support import training
run = training.train(training.Scenario(config={"max_steps": 1}))
ours = [sys.modules[name].__file__ for name in ("patcher", "replacements", "_grpo_kernels")]
assert all(path.startswith(sys.argv[1]) for path in ours), ours
assert run.stock_scoring_calls == 0 and all(change.any() for change in run.update.values())
print("trained on", run.status.backend)
"""
_SCORE = """
import patcher, replacements, torch
scores = replacements.linear_logprobs(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([0]))
print("scored", round(scores.logprobs.exp().item(), 5), patcher.status().backend)
"""
_DESCRIBE = """
import _grpo_kernels as kernels
print(len(kernels.cpu_kernels()) > 0, kernels.cuda_kernels() is not None, kernels.cuda_build)
"""
_BUILD_SDIST = "import os, sys, scikit_build_core.build as b; os.chdir(sys.argv[1]); b.build_sdist(sys.argv[2])"

where_pypi_has_nvcc = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no nvcc for this platform"
)


def describe(clean):
    return clean.run(clean.python, "-c", _DESCRIBE).strip()


def train(clean):
    shutil.copytree(ROOT / "tests" / "support", clean.folder / "support" / "tests" / "support")
    (clean.folder / "train.py").write_text(_TRAIN)
    command = [clean.folder / "bin" / "grpo-patcher", "run", "train.py", clean.site]
    return clean.run(*command, PATCHER_STRICT="1", CUDA_VISIBLE_DEVICES="")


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
    return describe(clean), train(clean)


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
    log = CleanEnvironment(folder / "environment").pip(*build, CUDAARCHS="90", **hidden)  # One, to save time.
    (wheel,) = folder.glob("*.whl")
    return wheel, log


@where_pypi_has_nvcc
def test_a_wheel_from_the_sdist_has_cuda_kernels_without_a_toolkit_and_trains(wheel_and_log, tmp_path):
    wheel, log = wheel_and_log
    assert "nvidia/cu13/bin/nvcc" in log
    with zipfile.ZipFile(wheel) as archive:
        assert {"patcher/py.typed", "replacements/py.typed", "_grpo_kernels.pyi"} <= set(archive.namelist())
    clean = CleanEnvironment(tmp_path)
    clean.pip("install", "--no-index", wheel)
    assert describe(clean) == "True True CUDA 13.0 for sm_90 and PTX"
    assert "trained on cpu" in train(clean)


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
    description, training = from_git.result()
    assert description.startswith("True False ")
    assert "unsupported GNU version" in description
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
