"""The steps of the GPU check. `benchmarks.gpu_check` runs each in a process of its own."""

import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import patcher
from benchmarks import budget, decoding, floor, head, heads, layers, measure, offline_model, training
from benchmarks.training_run import GRAPHS, LEAST_MEMORY, LIGER, Setting
from benchmarks.workloads import DECODING, LAYERS

ROOT = Path(__file__).parents[1]
NOT_RUN = 77
"""A step's exit code if a tool that it needs is missing."""
_KERNEL_TESTS = ["tests/head/test_accuracy.py", "tests/head/test_against_trl.py", "tests/selected"]
TRAINING_TESTS = ["tests/parity/test_training.py", "tests/features/test_models.py", "tests/features/test_training.py"]
TRAINING_TESTS += [f"tests/features/test_{name}.py" for name in ("merging", "invariance", "probes", "routes")]
# Nothing that is about CPUs. Tests of other TRL releases skip, unless those are installed.
ON_THE_DEVICE = "not 0.24.0 and not cpu and not any_schedule and not bit_for_bit"
ON_THE_DEVICE += " and not 0_18 and not free_memory and not cost_of_a_token and not flash_kernel"
_SELF_CHECK = """
import sys, torch
from replacements._ops.backends import choice, self_check
device = torch.device(sys.argv[1])
sys.exit(self_check.disagreement(choice.backend_for(device), device))
"""


class Steps:
    def __init__(self, rehearse):
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.has_liger = importlib.util.find_spec("liger_kernel") is not None and not rehearse

    def self_check(self):
        """The CUDA kernels' self-check. It always runs first, and if it fails the other steps take Triton's."""
        self._say_which_back_end()

    def flash(self):
        """Parity with stock TRL in half precision, through flash attention."""
        selection = "bfloat16 and plain" if self.rehearse else ""
        self._pytest(["tests/parity/test_half_precision.py", "-s"], selection, in_a_rehearsal_too=True)

    def sanitizer(self):
        """The kernels' self-check under compute-sanitizer's memcheck, racecheck and synccheck."""
        # Without torch's pooling, the end of a tensor is the end of an allocation.
        program = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", f"PATCHER_BACKEND={self.device}"]
        program += [sys.executable, "-c", _SELF_CHECK, self.device]
        sanitizer = shutil.which("compute-sanitizer")
        if sanitizer is None:
            self._run(*program)
            print("compute-sanitizer is not installed, so the self-check ran without it.")
            sys.exit(0 if self.rehearse else NOT_RUN)
        for tool in ("memcheck", "racecheck", "synccheck"):
            options = [
                "--tool",
                tool,
                "--error-exitcode",
                "1",
                "--kernel-name",
                "kns=grpo",
                "--target-processes",
                "all",
            ]
            self._run(sanitizer, *options, "--require-cuda-init", "no" if self.rehearse else "yes", *program)

    def launch(self):
        """The launch-bound benchmark, beside a warm TRL."""
        self._benchmark("", ["launch-1x8"] if self.rehearse else ["launch-1x8", "launch-8x2", "launch-32x1"])

    def arithmetic(self):
        """The arithmetic-bound benchmark, beside a warm TRL, on a random model of 1.5B."""
        with self._model() as folder:
            self._benchmark(folder, ["rollouts"] if self.rehearse else ["rollouts", "long-prompts", "nothing-to-save"])

    def budget(self):
        """The budget's estimates against real memory and time, and a step on a device that is nearly full."""
        with self._model() as folder:
            sizes = [128, 256] if self.rehearse else [512, 2048, 8192, 16384]
            if problems := budget.report(folder, self.device, sizes):
                sys.exit("\n".join(problems))

    def sampling(self):
        """Real sampling against stock TRL's: traced layers, half precision, and the cases that toy rows miss."""
        tests = [f"tests/generation/test_{name}.py" for name in ("same_samples", "setups", "pitfalls")]
        on_the_device = "(every_part or half_precision or test_pitfalls) and not 0.24.0 and not flash_attention"
        self._pytest(tests, on_the_device)

    def graphs(self):
        """The same with decode steps replayed as CUDA graphs, of traced and of compiled layers."""
        tests = [f"tests/generation/test_{name}.py" for name in ("same_samples", "compiled")]
        on_the_device = "(test_graphs or hybrids or tool_loop or other_parts) and not 0.24.0"
        self._pytest(tests, on_the_device)

    def compiled(self):
        """Compiled layers: stock's tokens, one compilation for a run, inductor's cache, and adapters' dropout."""
        tests = [f"tests/generation/test_{name}.py" for name in ("compiled", "dropout")]
        on_the_device = "(one_compilation or resumed or stocks_distribution or as_they_were) and not 0.24.0"
        self._pytest(tests, on_the_device)

    def setups(self):
        """Compiled layers of a hybrid, of experts, with a window, and under autocast."""
        tests = [f"tests/generation/test_{name}.py" for name in ("compiled", "setups")]
        self._pytest(tests, "test_other_layers or cast_once")

    def ladder(self):
        """Stock's update on every rung: kept layers, kept attention, tiles, and inputs on the host."""
        self._pytest(["tests/features/test_activations.py"], "(every_rung or bfloat16 or offloading) and not 0.24.0")

    def fusion(self):
        """Compiled layers in training: every rung, bfloat16, dropout, and the ratio of two passes."""
        self._pytest(["tests/fusion"], "one_compilation or every_rung or bfloat16 or dropout")

    def layers(self):
        """Long rows in a long run beside TRL, on a random model of 1.5B: by default, and with the least memory."""
        layers.print_header()
        workload = dataclasses.replace(LAYERS["long-rows"], qwen3=None)
        with self._model() as folder:
            setting = Setting(workload, folder, None, self.device, "bfloat16", 3 if self.rehearse else 5)
            _, ours, _ = layers.report(setting, [LEAST_MEMORY], time_only=True)
        # A rehearsal's run is too small to compile.
        if off := [name for name in ["activations", "fusion"][: 2 - self.rehearse] if not ours.features[name].active]:
            sys.exit(f"It ran without {off[0]}: {ours.features[off[0]].reason}")

    def decoding(self):
        """Whole launch-bound steps of a long run beside TRL, compiled, and compiled with graphs."""
        self._decode("lora", "", [GRAPHS])

    def step(self):
        """Whole steps of 64 rows that end early, with new prompts in each, beside TRL on a random model of 1.5B."""
        with self._model() as folder:
            self._decode("64-rows", folder, [])

    def kernels(self):
        """The accuracy of the CUDA and Triton kernels."""
        self._pytest(_KERNEL_TESTS, "nan_stays_visible" if self.rehearse else "cuda")

    def head(self):
        """The head's speed and memory, beside its bare products and TRL's head, compiled and with Triton."""
        sizes = (16, 32, 300) if self.rehearse else (8192, 4096, 151_936)
        problem = heads.Problem(*sizes, dtype="bfloat16", device=self.device)
        floor.print_header()
        floor.report(problem, repeats=5)
        print()
        head.print_header()
        names = [heads.OURS, heads.TRL, *[heads.LIGER] * self.has_liger]
        names += [heads.OURS_WITH_TRITON] * (importlib.util.find_spec("triton") is not None)
        with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if self.rehearse else {}):
            for mode in ["frozen"] if self.rehearse else ["frozen", "trainable"]:
                head.report(names, dataclasses.replace(problem, mode=mode), repeats=5)

    def parity(self):
        """The training tests in float32: every loss, feature and probe, and batch invariance."""
        several = ["--numprocesses", "4", "--dist", "loadfile"] if (os.cpu_count() or 1) >= 8 else []
        self._pytest(TRAINING_TESTS + several, ON_THE_DEVICE)

    def _say_which_back_end(self):
        from replacements._ops.backends.choice import backend_for

        name = backend_for(torch.empty(0, device=self.device).device).name
        print(f"Back end: {name}. {patcher.status().features['native'].reason}\n")

    def _run(self, *command):
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {"GRPO_TEST_DEVICE": self.device})
        if done.returncode:
            sys.exit(f"{Path(command[0]).name} exited with {done.returncode}")

    def _pytest(self, arguments, selection, *, in_a_rehearsal_too=False):
        """A rehearsal only checks that the selection has tests: `make test` runs them on the CPU already."""
        arguments = [*arguments, *["--collect-only", "-qq"] * (self.rehearse and not in_a_rehearsal_too)]
        self._run(sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=10", *arguments, "-k", selection)

    def _model(self):
        folder = tempfile.TemporaryDirectory()
        measure.in_new_process(offline_model.save, folder.name, "tiny" if self.rehearse else "1.5B", self.device)
        return folder

    def _decode(self, workload, model, peers):
        decoding.print_header()
        if self.rehearse:  # Its update would take a minute to compile, and its completions are too short for that.
            os.environ["PATCHER_COMPILE"] = "0"
            workload = dataclasses.replace(DECODING[workload], generated_tokens=6, accumulation=1, lora_dropout=None)
        runs = decoding.report(
            Setting(workload, model, None, self.device, "bfloat16", 3 if self.rehearse else 4), peers
        )
        wanted = (
            ["the static cache"] if self.rehearse else ["compiled layers", *["dropping finished rows"] * bool(model)]
        )
        for run in runs[1:]:
            print(f"generation: {run.status}")
            if missing := [part for part in wanted if part not in run.status.partition(";")[0]]:
                sys.exit(f"It ran without {', '.join(missing)}")

    def _benchmark(self, model, workloads):
        training.print_header()
        for workload in workloads:
            setting = Setting(workload, model, None, self.device, "bfloat16", 1 if self.rehearse else 4)
            training.report(setting, time_only=True, peers=[LIGER] * self.has_liger)


NAMES = [name for name in vars(Steps) if not name.startswith("_")]
TIMED = ["launch", "arithmetic", "budget", "layers", "decoding", "step", "head"]
"""Each has the machine to itself. The others run side by side."""
DEFAULT = ["flash", "sampling", "graphs", "compiled", "setups", "ladder", "fusion", "kernels", "decoding", "step"]
"""These are meant to fit into one command."""
