"""`make gpu-check` has to work the first time that it meets a GPU. So all of it runs here, on the CPU."""

import os
import re
import subprocess
import sys
import time
from unittest import mock

import pytest

from benchmarks import gpu_check, gpu_steps
from tests.support.stacks import installed
from tests.support.worker import ROOT, environment, run_python

# Drops its own options, and runs the program.
_STAND_IN_SANITIZER = '#!/bin/sh\necho "sanitizer $2"\nshift 10\nexec "$@"\n'
_HANGING_SANITIZER = "#!/bin/sh\necho hanging\nsleep 600\n"


def start(folder, sanitizer, *arguments):
    (folder / "compute-sanitizer").write_text(sanitizer)
    (folder / "compute-sanitizer").chmod(0o755)
    paths = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(installed("triton"))}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--output", folder, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment(**paths), **output)


def test_a_rehearsal_runs_every_step_and_prints_the_tables(tmp_path):
    check = start(tmp_path, _STAND_IN_SANITIZER, "--seconds", "2000", "all")
    printed, _ = check.communicate()
    assert check.returncode == 0, printed
    assert (tmp_path / "log.md").read_text() == printed
    assert re.findall(r"\| (\w+) \| passed \|", (tmp_path / "summary.md").read_text()) == gpu_steps.NAMES
    assert "| plain | bfloat16 | patched " in printed
    assert "sanitizer racecheck" in printed
    assert "Back end: cpu." in printed
    assert re.search(r"\| frozen \| 16 \| TRL 1.20 \| .* s \| 1.00× \|", printed)
    assert "| frozen | 16 | grpo-patcher, with Triton |" in printed
    assert re.search(r"\| True \| 256 \| \d+ MB \| \d+ MB \|", printed)
    assert "| made up | grpo-patcher, with graphs |" in printed
    errors = re.findall(r"\| (?:rollouts|launch-1x8) \| grpo-patcher \|.*\| (\S+) \|$", printed, re.MULTILINE)
    assert [0 < float(error) < 0.2 for error in errors] == [True, True]


def test_a_step_that_hangs_fails_alone_and_a_run_that_is_cut_short_leaves_its_summary(tmp_path):
    check = start(tmp_path, _HANGING_SANITIZER, "--seconds", "45", "sanitizer", "head", "step")
    for line in check.stdout:
        if line == "## head\n":
            break
    time.sleep(1)
    check.terminate()
    assert "passed" not in check.communicate(timeout=30)[0]
    assert re.findall(r"^\| (\w+) \| ([^|]+) \|", (tmp_path / "summary.md").read_text(), re.MULTILINE)[1:] == [
        ("self_check", "passed"),
        ("sanitizer", "FAILED: out of time or memory"),
        ("head", "cut short"),
        ("step", "not reached"),
    ]
    assert "\nsanitizer: passed" in start(tmp_path, _STAND_IN_SANITIZER, "sanitizer").communicate()[0]
    assert re.search(r"sanitizer \| passed.*\n\| head \| cut short", (tmp_path / "summary.md").read_text())
    assert (tmp_path / "log.md").read_text().count("## sanitizer") == 2


def test_after_a_failed_self_check_the_other_steps_take_tritons_kernels(tmp_path, monkeypatch):
    backends, limits = {}, {}

    def run_step(name, rehearse, seconds, *ignored):
        backends[name] = os.environ.get("PATCHER_BACKEND"), environment().get("PATCHER_BACKEND")
        limits[name] = seconds
        return "FAILED" if name == "self_check" else "passed"

    monkeypatch.setattr(gpu_check, "run_step", run_step)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--output", str(tmp_path)])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    assert backends == {"self_check": (None, None)} | dict.fromkeys(gpu_steps.DEFAULT, ("triton", "triton"))
    assert limits["flash"] < limits["decoding"] < limits["step"] < 540  # Each has what the ones before have left.


def test_an_unknown_step_is_named(tmp_path):
    check = start(tmp_path, "", "flush")
    assert "there is no step flush. Choose from self_check, flash, " in check.communicate()[0]
    assert check.returncode == 2


def test_workers_keep_the_libraries_that_came_by_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "carried.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_python("import carried").returncode == 0


def test_the_selection_for_the_device_holds_packing_and_sharing():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *gpu_steps.TRAINING_TESTS]
    result = subprocess.run([*command, "-k", gpu_steps.ON_THE_DEVICE], cwd=ROOT, capture_output=True, text=True)
    assert "test_packed_and_shared_rows_equal_each_row_alone[1.20.0-sdpa]" in result.stdout
    assert "test_a_prompt_runs_once_across_micro_steps[1.20.0-reentrant]" in result.stdout
    assert "0.24.0" not in result.stdout
