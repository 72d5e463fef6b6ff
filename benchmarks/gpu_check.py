"""Everything that needs a GPU: the tests on the device, compute-sanitizer, and the benchmarks. Needs no network.

Run as `make gpu-check`. With `--rehearse` the same steps run on the CPU, at toy sizes.
"""

import argparse
import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks import floor, head, heads, measure, offline_model, training
from benchmarks.training_run import LIGER, Setting

ROOT = Path(__file__).parents[1]
_KERNEL_TESTS = ["tests/head/test_accuracy.py", "tests/head/test_against_trl.py", "tests/selected"]
_PARITY_TESTS = [
    "tests/parity/test_training.py",
    "tests/features/test_models.py",
    "tests/features/test_training.py",
    "tests/features/test_merging.py",
    "tests/features/test_invariance.py",
]
# The newest TRL alone, and nothing that is about CPUs: the whole check has ten minutes.
_ON_THE_DEVICE = "not 0.24.0 and not cpu and not any_schedule and not bit_for_bit"
_ON_THE_DEVICE += " and not 0_18 and not free_memory and not cost_of_a_token and not flash_kernel"
_IN_REHEARSAL = "1.20.0 and across_micro_steps and plain"
_SELF_CHECK = """
import sys, torch
from replacements._ops.backends import choice, self_check
device = torch.device(sys.argv[1])
sys.exit(self_check.disagreement(choice.backend_for(device), device))
"""


class Check:
    def __init__(self, rehearse):
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.has_liger = importlib.util.find_spec("liger_kernel") is not None and not rehearse

    def _run(self, *command):
        flags = {"GRPO_TEST_DEVICE": self.device}
        subprocess.run(command, cwd=ROOT, env=os.environ | flags, check=True)

    def _pytest(self, paths, selection):
        self._run(sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=10", *paths, "-k", selection)

    def kernel_tests(self):
        self._pytest(_KERNEL_TESTS, "nan_stays_visible" if self.rehearse else "cuda")

    def parity_tests(self):
        self._pytest(_PARITY_TESTS, _IN_REHEARSAL if self.rehearse else _ON_THE_DEVICE)

    def compute_sanitizer(self):
        sanitizer = shutil.which("compute-sanitizer")
        if sanitizer is None:
            return "not installed"
        for tool in ("memcheck", "racecheck", "synccheck"):
            options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=grpo"]
            # Without torch's pooling, the end of a tensor is the end of an allocation.
            python = ["env", "PATCHER_STRICT=1", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sys.executable]
            self._run(sanitizer, *options, "--target-processes", "all", *python, "-c", _SELF_CHECK, self.device)
        return None

    def head_benchmark(self):
        sizes = (16, 32, 300) if self.rehearse else (8192, 4096, 151_936)
        problem = heads.Problem(*sizes, dtype="bfloat16", device=self.device)
        floor.print_header()
        floor.report(problem, repeats=5)
        print()
        head.print_header()
        names = [heads.OURS, heads.TRL, *([heads.LIGER] if self.has_liger else [])]
        for mode in ["frozen"] if self.rehearse else ["frozen", "trainable"]:
            head.report(names, dataclasses.replace(problem, mode=mode), repeats=5)

    def training_benchmark(self):
        with tempfile.TemporaryDirectory() as folder:
            measure.in_new_process(offline_model.save, folder, "tiny" if self.rehearse else "1.5B", self.device)
            training.print_header()
            for workload in ["rollouts"] if self.rehearse else ["rollouts", "long-prompts", "launch-1x8"]:
                setting = Setting(workload, folder, None, self.device, "bfloat16", 1 if self.rehearse else 4)
                training.report(setting, time_only=True, peers=[LIGER] if self.has_liger else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    check = Check(parser.parse_args().rehearse)
    # With several in sight, transformers would wrap the model in DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not check.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    os.environ |= {"HF_HUB_OFFLINE": "1", "PATCHER_STRICT": "1"}

    print(f"{measure.hardware(check.device)}\n")
    outcomes = []
    steps = [check.kernel_tests, check.compute_sanitizer, check.head_benchmark, check.training_benchmark]
    for step in [*steps, check.parity_tests]:
        name, start = step.__name__.replace("_", " "), time.perf_counter()
        print(f"\n## {name}\n", flush=True)
        try:
            outcome = step() or "passed"
        except Exception:  # noqa: BLE001 (it is printed and fails the check; the other steps still get their turn)
            traceback.print_exc()
            outcome = "FAILED"
        outcomes.append((name, outcome, f"{time.perf_counter() - start:.0f} s"))
    print()
    measure.print_header("step", "outcome", "time")
    for outcome in outcomes:
        measure.print_row(*outcome)
    sys.exit(any(outcome == "FAILED" for _, outcome, _ in outcomes))


if __name__ == "__main__":
    main()
