"""Updates of a long run with little to share, skip or merge: what cheaper layers gain, and the memory that they take.

Run as `python -m benchmarks.layers`. Each run is configured for 2,000 steps, and starts with an empty compiler cache.
"""

import argparse
import contextlib
import dataclasses
import io
import os
import statistics
import tempfile

import numpy as np
import torch

import patcher
from benchmarks import measure, training, training_run
from benchmarks.decoding import COLD_STEPS, PLANNED_STEPS, long_run_options
from benchmarks.phases import Generation, watching_generation
from benchmarks.training_run import FAIR, LEAST_MEMORY, OURS, UNCOMPILED, workload_of
from benchmarks.workloads import BY_NAME, LAYERS


@dataclasses.dataclass
class Run:
    measured: training_run.Result
    compile_seconds: float
    features: dict
    phases: list
    """For each step: the seconds of generation, and those until the optimizer steps."""

    @property
    def warm_seconds(self):
        return statistics.median(self.measured.step_seconds[COLD_STEPS:])


def train(who, setting, count_operators, turn=None, planned_steps=PLANNED_STEPS):
    from transformers import TrainerCallback

    phases = []

    class Stop(TrainerCallback):
        def on_step_begin(self, *ignored, **also_ignored):
            self.start = np.array([generation.seconds, measure.now(setting.device)])

        def on_pre_optimizer_step(self, *ignored, **also_ignored):
            phases.append(np.array([generation.seconds, measure.now(setting.device)]) - self.start)

        def on_step_end(self, args, state, control, **ignored):
            control.should_training_stop = state.global_step == setting.steps

    training_run.become(who, setting, turn)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = folder
        trainer = training_run.build_trainer(dataclasses.replace(setting, steps=planned_steps), folder)
        generation = watching_generation(trainer) if workload_of(setting).generated_tokens else Generation()
        trainer.add_callback(Stop())
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained).detach()
        with turn or contextlib.nullcontext():
            measured = training_run.measured_training(trainer, setting, count_operators, turn)
    measured.update = (torch.nn.utils.parameters_to_vector(trained).detach() - before).float().cpu().numpy()
    state = vars(trainer).get("_patcher_state")
    return Run(measured, state.compile_seconds if state else 0, patcher.status(trainer).features, phases)


def print_header():
    figures = "a warm step", "speed", "memory above idle", "matrix FLOPs", "compiling", "update error"
    measure.print_header("workload", "by", *figures, "activations")


def report(setting, peers, *, time_only):
    """Memory and FLOPs come from shorter runs of their own, since their meters slow a run."""
    contestants, briefly = [FAIR, OURS, *peers], dataclasses.replace(setting, steps=COLD_STEPS + 1)
    if setting.device == "cpu":
        threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} if workload_of(setting).launch_bound else {}
        timed = measure.taking_turns(train, [(who, setting, False) for who in contestants], threads)
    else:
        timed = [measure.in_new_process(train, who, setting, False) for who in contestants]
    metered = [None if time_only else _metered(who, briefly) for who in contestants]
    stock = timed[0]
    for who, run, meters in zip(contestants, timed, metered, strict=True):
        megabytes = run.measured.megabytes if setting.device != "cpu" else meters and meters.megabytes
        stocks = stock.measured.megabytes if setting.device != "cpu" else meters and metered[0].megabytes
        error = np.linalg.norm(run.measured.update - stock.measured.update) / np.linalg.norm(stock.measured.update)
        measure.print_row(
            setting.workload if isinstance(setting.workload, str) else "made up",
            who,
            f"{run.warm_seconds:.3f} s",
            f"{stock.warm_seconds / run.warm_seconds:.2f}×",
            f"{megabytes:,.0f} MB ({megabytes / stocks:.2f}×)" if megabytes else "",
            f"{meters.step_flops[-1] / metered[0].step_flops[-1]:.2f}×" if meters and meters.flops else "",
            f"{run.compile_seconds:.0f} s" if run.compile_seconds else "",
            *(("", "") if run is stock else (f"{error:.0e}", run.features["activations"].reason)),
        )
    return timed


def _metered(who, setting):
    """The counter of FLOPs does not see into compiled layers."""
    return measure.in_new_process(train, who, setting, who != OURS, environment=measure.FOR_MEMORY).measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BY_NAME, help="may be repeated")
    training.add_setting_options(parser)
    parser.add_argument("--time-only", action="store_true", help="leave out the runs for memory and FLOPs")
    parser.add_argument("--defaults-only", action="store_true", help=f"leave out {UNCOMPILED} and {LEAST_MEMORY}")
    options = long_run_options(parser)
    print_header()
    for workload in options.workload or LAYERS:
        peers = [] if options.defaults_only else [UNCOMPILED, LEAST_MEMORY]
        report(training.setting_for(workload, options), peers, time_only=options.time_only)


if __name__ == "__main__":
    main()
