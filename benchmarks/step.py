"""Whole GRPO steps, in which the model really samples, patched beside stock TRL.

Run as `python -m benchmarks.step`. Only the rewards are replayed.
"""

import argparse
import dataclasses

import numpy as np

from benchmarks import measure, training
from benchmarks.live_tensors import LiveTensors
from benchmarks.training_run import FAIR, GRAPHS, OURS, train, workload_of
from benchmarks.workloads import WHOLE_STEPS


def print_header():
    times = "step", "generation", "update", "for each sampled token", "speed", "of generation", "of the update"
    counts = "same completions", "tokens prefilled", "encodings a step", "memory above idle", "update error"
    measure.print_header("workload", "by", *times, *counts)


def _phases(result):
    return np.array([result.seconds, result.generation.seconds, result.seconds - result.generation.seconds])


def _print_result(setting, who, result, stock):
    steps, ours, theirs = setting.steps or workload_of(setting).steps, result.generation, stock.generation
    # In half precision the two may sample other tokens, and other numbers of them.
    speeds = (_phases(stock) / theirs.sampled) / (_phases(result) / ours.sampled)
    same = sum(one == other for one, other in zip(ours.completions, theirs.completions, strict=True))
    error = np.linalg.norm(result.update - stock.update) / np.linalg.norm(stock.update)
    measure.print_row(
        setting.workload,
        who,
        *(f"{seconds / steps:.2f} s" for seconds in _phases(result)),
        f"{1000 * result.seconds / ours.sampled:.2f} ms",
        *(f"{speed:.2f}×" for speed in speeds),
        f"{same} of {len(ours.completions)}",
        f"{ours.prefilled:,} ({ours.prefilled / theirs.prefilled:.2f}×)",
        f"{ours.encodings / steps:g}",
        "" if result.megabytes is None else f"{result.megabytes:,.0f} MB",
        f"{error:.0e}" if result is not stock and same == len(ours.completions) else "",
    )


def peak_of_tensors(who, setting):
    tensors = LiveTensors()
    train(who, setting, False, watch=tensors)
    return tensors.megabytes()


def _with_memory(who, setting, timed, *, time_only):
    """On a CPU it takes a run of its own: one step, with the probes."""
    if setting.device != "cpu":
        return timed
    if time_only:
        return dataclasses.replace(timed, megabytes=None)
    one_step = dataclasses.replace(setting, steps=1)
    return dataclasses.replace(timed, megabytes=measure.in_new_process(peak_of_tensors, who, one_step))


def report(setting, *, time_only, peers=()):
    contestants, results = [FAIR, OURS, *peers], []
    runs = training.timed_runs(contestants, dataclasses.replace(setting, warm_up=True))
    for who, timed in zip(contestants, runs, strict=True):
        results.append(_with_memory(who, setting, timed, time_only=time_only))
        _print_result(setting, who, results[-1], results[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WHOLE_STEPS, help="may be repeated")
    training.add_setting_options(parser)
    parser.add_argument("--time-only", action="store_true", help="leave out the runs for memory")
    parser.add_argument("--graphs", action="store_true", help="also time PATCHER_GRAPHS=1, which gains only on a GPU")
    options = parser.parse_args()
    training.check_setting_options(parser, options, needs_old_trl=False)

    print(f"{measure.hardware(options.device)}, {options.model}, {options.dtype}\n")
    print_header()
    for workload in options.workload or WHOLE_STEPS:
        report(training.setting_for(workload, options), time_only=options.time_only, peers=[GRAPHS] * options.graphs)


if __name__ == "__main__":
    main()
