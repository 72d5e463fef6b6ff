"""Whole steps of a long run, in which decoding sets the pace, patched beside stock TRL on default flags.

Run as `python -m benchmarks.decoding`. Each run starts with an empty compiler cache.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import math
import os
import re
import statistics
import tempfile
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import patcher
from benchmarks import measure, training, training_run
from benchmarks.phases import watching_generation
from benchmarks.training_run import FAIR, GRAPHS, OURS, workload_of
from benchmarks.workloads import DECODING

PLANNED_STEPS, STEPS, SHORT_RUN = 2000, 7, 4
COLD_STEPS = 2  # The first has the probes, and the second compiles.
_MEAN_LENGTH_OF_LIMIT = 1 / 2
# A launch in inductor's C++ wrapper, or in its Python one.
_LAUNCH = re.compile(
    r"^ +(cpp_fused\w*\(|call_triton\w*\(|AOTI_TORCH_ERROR_CODE_CHECK\(aoti_torch_(cpu|cuda)_"
    r"|triton\w*\.run\(|extern_kernels\.|(buf\d+ = )?torch\.ops\.)",
    re.MULTILINE,
)
_NO_KERNEL = ("aten::empty", "aten::_unsafe_view", "aten::_local_scalar_dense")


@dataclasses.dataclass
class Run:
    step_seconds: list[float]
    generation_seconds: list[float]
    decode_steps: list[int]
    completions: list
    kernels: int
    compile_seconds: float
    status: str

    def warm(self, seconds):
        """The median, for each decode step."""
        return statistics.median(
            [each / steps for each, steps in zip(seconds, self.decode_steps, strict=True)][COLD_STEPS:]
        )


class _Kernels(TorchDispatchMode):
    """Counts the operators that launch a kernel on a GPU, and the launches inside compiled layers."""

    def __init__(self):
        super().__init__()
        self.count, self._launches = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or function.name().startswith(_NO_KERNEL))
        return function(*args, **(kwargs or {}))

    def reading_compiled_code(self):
        from torch._inductor import compile_fx

        def reading(*args, compile_fx_inner=compile_fx.compile_fx_inner, **kwargs):
            compiled = compile_fx_inner(*args, **kwargs)
            self._launches[compiled.current_callable] = len(_LAUNCH.findall(compiled.source_code))
            return compiled

        return mock.patch.object(compile_fx, "compile_fx_inner", reading)

    def of_a_token(self, trainer):
        """From one draw to the next, in the middle of a short `generate`."""
        from replacements._model.inductor import Kernel

        def launch(kernel, inputs, call=Kernel.__call__):
            self.count += self._launches[kernel._run]
            with _disable_current_modes():
                return call(kernel, inputs)

        def draw(*args, multinomial=torch.multinomial, **kwargs):
            counts.append(self.count)
            return multinomial(*args, **kwargs)

        counts = []
        with (
            mock.patch.object(Kernel, "__call__", launch),
            mock.patch.object(torch, "multinomial", draw),
            mock.patch.object(trainer.generation_config, "max_new_tokens", 6),
            self,
        ):
            trainer._generate(trainer.train_dataset["prompt"][:1] * trainer.args.generation_batch_size)
        return counts[-2] - counts[-3]


def train(who, setting, planned_steps, turn=None):
    from transformers import TrainerCallback

    training_run.become(who, setting, turn)
    workload, generating, longest = workload_of(setting), [0.0], []

    class Progress(TrainerCallback):
        def on_step_end(self, args, state, control, **ignored):
            generating.append(generation.seconds)
            longest.append(max(map(len, generation.completions[-args.generation_batch_size :])))
            control.should_training_stop = state.global_step == setting.steps

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = folder
        trainer = training_run.build_trainer(dataclasses.replace(setting, steps=planned_steps), folder)
        # A random model draws its end token as rarely as any other.
        odds = trainer.model.config.vocab_size / (_MEAN_LENGTH_OF_LIMIT * workload.generated_tokens)
        trainer.generation_config.sequence_bias = [[[trainer.processing_class.eos_token_id], math.log(odds)]]
        generation, kernels = watching_generation(trainer), _Kernels()
        trainer.add_callback(Progress())
        with kernels.reading_compiled_code(), turn or contextlib.nullcontext():
            timed = training_run.measured_training(trainer, setting, False, turn)
        status, completions = patcher.status(trainer).features["generation"].reason, list(generation.completions)
        count = 0 if who == GRAPHS else kernels.of_a_token(trainer)
    state = vars(trainer).get("_patcher_state")
    seconds = state.compile_policy.compilation.seconds if state else 0
    each_generation = [later - earlier for earlier, later in itertools.pairwise(generating)]
    return Run(timed.step_seconds, each_generation, longest, completions, count, seconds, status)


def runs(contestants, setting, planned_steps):
    calls = [(who, setting, planned_steps) for who in contestants]
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} if workload_of(setting).launch_bound else {}
    return measure.taking_turns(train, calls, threads)


def repaid_at(run, stock):
    """The step from which the run has taken less time than stock TRL's, by its warm speed."""
    behind = sum(run.step_seconds[:COLD_STEPS]) - stock.warm(stock.step_seconds) * sum(run.decode_steps[:COLD_STEPS])
    gain = (stock.warm(stock.step_seconds) - run.warm(run.step_seconds)) * statistics.mean(run.decode_steps)
    return COLD_STEPS + max(math.ceil(behind / gain), 0) if gain > 0 else "never"


def print_header():
    times = "a step, for each decode step", "of that, generation", "speed", "of generation"
    measure.print_header("workload", "by", *times, "kernels a token", "compiling", "repaid at step", "same completions")


def report(setting, peers=()):
    contestants = [FAIR, OURS, *peers]
    results = runs(contestants, setting, PLANNED_STEPS)
    stock = results[0]
    for who, run in zip(contestants, results, strict=True):
        ours, theirs = ([it.warm(it.step_seconds), it.warm(it.generation_seconds)] for it in (run, stock))
        same = sum(one == other for one, other in zip(run.completions, stock.completions, strict=True))
        measure.print_row(
            setting.workload if isinstance(setting.workload, str) else "made up",
            who,
            *(f"{1000 * each:.2f} ms" for each in ours),
            *(f"{stocks / own:.2f}×" for own, stocks in zip(ours, theirs, strict=True)),
            f"{run.kernels:,}" if run.kernels else "",
            *(("", "") if run is stock else (f"{run.compile_seconds:.1f} s", repaid_at(run, stock))),
            f"{same} of {len(run.completions)}",
        )
    return results


def report_short_run(setting):
    """Probes and all. With dropout the two draw other lengths, so the speed is by decode step."""
    stock, ours = runs([FAIR, OURS], dataclasses.replace(setting, steps=SHORT_RUN), SHORT_RUN)
    theirs, own = (sum(each.step_seconds) / sum(each.decode_steps) for each in (stock, ours))
    seconds = (f"{sum(each.step_seconds):.1f} s" for each in (stock, ours))
    measure.print_row(setting.workload, *seconds, f"{theirs / own:.2f}×", f"{ours.compile_seconds:.0f} s")


def long_run_options(parser):
    """Parses and checks them, and prints the hardware."""
    options = parser.parse_args()
    training.check_setting_options(parser, options, needs_old_trl=False)
    if options.steps is not None and options.steps <= COLD_STEPS:
        parser.error(f"--steps must leave a warm step, after the first {COLD_STEPS}")
    options.steps = options.steps or STEPS

    print(f"{measure.hardware(options.device)}, {options.dtype}\n")
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=DECODING, help="may be repeated")
    training.add_setting_options(parser)
    parser.add_argument("--graphs", action="store_true", help="also time PATCHER_GRAPHS=1, which gains only on a GPU")
    parser.add_argument("--short", action="store_true", help=f"time whole runs of {SHORT_RUN} steps instead")
    options = long_run_options(parser)
    if options.short:
        measure.print_header("workload", FAIR, OURS, "speed", "compiling")
    else:
        print_header()
    for workload in options.workload or [name for name, each in DECODING.items() if each.launch_bound]:
        setting = training.setting_for(workload, options)
        if options.short:
            report_short_run(setting)
        else:
            report(setting, peers=[GRAPHS] * options.graphs)


if __name__ == "__main__":
    main()
