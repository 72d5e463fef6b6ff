"""The compilers that the kernels' tests need, and the script that builds the CUDA kernels."""

import importlib.util
import os
import shutil

import pytest

from tests.support.worker import ROOT

CSRC = ROOT / "csrc"

_spec = importlib.util.spec_from_file_location("cuda_build", CSRC / "cuda" / "build.py")
cuda_build = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(cuda_build)


def need(present, what):
    """Skips the test without `what`. In CI it fails, since a skip there would pass for proof."""
    if not present:
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(f"this test needs {what}")


def required(program):
    path = shutil.which(program)
    need(path, program)
    return path
