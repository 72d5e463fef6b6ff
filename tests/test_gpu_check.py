"""`make gpu-check` has to work the first time that it meets a GPU. So all of it runs here, on the CPU."""

import os
import re
import subprocess
import sys

from benchmarks import gpu_check
from tests.support.worker import ROOT, environment

# Drops its own options, and runs the program.
_STAND_IN_SANITIZER = '#!/bin/sh\necho "sanitizer $2"\nshift 8\nexec "$@"\n'


def test_a_rehearsal_runs_every_step_and_prints_the_tables(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(_STAND_IN_SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    variables = environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| passed |") == 5
    assert "sanitizer racecheck" in result.stdout
    assert re.search(r"\| frozen \| 16 \| TRL 1.20 \| .* s \| 1.00× \|", result.stdout)
    (update_error,) = re.findall(r"\| rollouts \| grpo-patcher \|.*\| (\S+) \|$", result.stdout, re.MULTILINE)
    assert 0 < float(update_error) < 0.1


def test_the_selection_for_the_device_holds_packing_and_sharing():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *gpu_check._PARITY_TESTS]
    result = subprocess.run([*command, "-k", gpu_check._ON_THE_DEVICE], cwd=ROOT, capture_output=True, text=True)
    assert "test_packed_and_shared_rows_equal_each_row_alone[1.20.0-sdpa]" in result.stdout
    assert "test_a_prompt_runs_once_across_micro_steps[1.20.0-reentrant]" in result.stdout
    assert "0.24.0" not in result.stdout
