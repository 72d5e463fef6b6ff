"""Where each TRL release is installed, and the libraries that it runs on. The Makefile installs them."""

import os
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]
NEW, OLD, OLDEST = "1.20.0", "0.24.0", "0.16.1"
OLDER_TRANSFORMERS = ("transformers-5.0", "transformers-5.12")
"""The newest TRL is also trained on these."""
ALL_RELEASES = (ROOT / "requirements" / "trl-releases").read_text().split()
EARLIER_PATCHES = (ROOT / "requirements" / "trl-earlier-patches").read_text().split()


def installed(name):
    folder = ROOT / ".stacks" / name
    if not folder.exists() and "GRPO_TEST_DEVICE" in os.environ:
        pytest.skip(f"the GPU check does without {name}")
    assert folder.exists(), f"{folder} is missing: run `make setup`, or `make matrix` for every release"
    return folder


def trl_folder(release):
    return installed(f"releases/{release}")


def trl_source(release, module="trainer/grpo_trainer"):
    return (trl_folder(release) / "trl" / f"{module}.py").read_text()


def library_folders(release):
    """What goes in front of the environment's own libraries."""
    if Version(release) < Version("0.20"):
        return [installed("trl-0.16")]
    if Version(release) < Version("0.29.1"):
        return [installed("trl-0.24")]
    return [installed("triton")] if release == "1.15.0" else []


def folders_of(release):
    own_trl = release in (NEW, OLD, OLDEST)
    return ([] if own_trl else [trl_folder(release)]) + library_folders(release)


def skip_before_torch_2_6(what):
    """For `make torch-oldest`, where the libraries cannot do this without us either."""
    if Version(version("torch")) < Version("2.6"):
        pytest.skip(f"{what} needs torch 2.6")
