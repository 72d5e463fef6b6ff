"""GRPO updates with LoRA and gradient checkpointing, patched beside stock TRL.

Run as `python -m benchmarks.training`. Completions are replayed, so generation takes no time. `benchmarks.step` has
whole steps.
"""

import argparse
import dataclasses

import numpy as np

from benchmarks import measure
from benchmarks.training_run import (
    AS_IT_IS,
    FAIR,
    INVARIANT,
    OLD,
    OLD_STACK,
    OURS,
    OURS_ON_OLD,
    Setting,
    train,
    workload_of,
)
from benchmarks.workloads import OTHER_MODELS, WORKLOADS
from patcher._replay.rollouts import RolloutsError, read_rollouts


def timed_runs(contestants, setting):
    """On a CPU the contestants take turns, step by step. A GPU may not hold them all at once."""
    if setting.device != "cpu":
        return [measure.in_new_process(train, who, setting, False) for who in contestants]
    # One thread launches the operators, as for a GPU.
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} if workload_of(setting).launch_bound else {}
    return measure.taking_turns(train, [(who, setting, False) for who in contestants], threads)


def metered(who, setting, timed, *, time_only):
    """Memory, operators and FLOPs come from a run of their own, since their meters slow it."""
    if time_only:
        megabytes = None if setting.device == "cpu" else timed.megabytes
        return dataclasses.replace(timed, megabytes=megabytes, flops=None, operators=None)
    # The probes are part of the peak memory. Only a launch-bound run, which is about operators, leaves them out.
    setting = dataclasses.replace(setting, warm_up=workload_of(setting).launch_bound)
    counted = measure.in_new_process(train, who, setting, True, environment=measure.FOR_MEMORY)
    return dataclasses.replace(timed, megabytes=counted.megabytes, operators=counted.operators, flops=counted.flops)


def print_result(workload, who, result, baseline):
    def against(name, unit, scale=1):
        value = getattr(result, name)
        return (
            ""
            if value is None
            else f"{value / scale:,.{int(scale > 1)}f}{unit} ({value / (getattr(baseline, name) or 1):.2f}×)"
        )

    error = np.linalg.norm(result.update - baseline.update) / np.linalg.norm(baseline.update)
    measure.print_row(
        workload,
        who,
        f"{result.seconds:.1f} s",
        f"{baseline.seconds / result.seconds:.2f}×",
        against("megabytes", " MB"),
        against("tokens", ""),
        f"{result.calls:.1f}",
        against("operators", ""),
        against("flops", "", 1e12),
        "" if result is baseline else f"{error:.0e}",
    )


def print_header():
    counts = "tokens run", "model calls a step", "operators a step", "TFLOP"
    measure.print_header("workload", "by", "time", "speed", "memory above idle", *counts, "update error")


def report(setting, *, time_only, peers, stock=FAIR, ours=OURS):
    contestants, results = [stock, ours, *peers], {}
    runs = timed_runs(contestants, dataclasses.replace(setting, warm_up=True))
    for who, timed in zip(contestants, runs, strict=True):
        results[who] = metered(who, setting, timed, time_only=time_only or who in peers)
        print_result(setting.workload, who, results[who], results[stock])


def add_setting_options(parser):
    parser.add_argument("--rollouts", metavar="FILE", help="recorded groups to use in place of synthetic ones")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, help="optimizer steps, in place of each workload's own")


def check_setting_options(parser, options, *, needs_old_trl):
    """Before minutes are spent."""
    if needs_old_trl and not OLD_STACK.exists():
        parser.error("TRL 0.24 is not installed: run `make setup`")
    if options.rollouts:
        try:
            read_rollouts(options.rollouts)
        except RolloutsError as error:
            parser.error(str(error))


def setting_for(workload, options):
    return Setting(workload, options.model, options.rollouts, options.device, options.dtype, options.steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS | OTHER_MODELS, help="may be repeated")
    parser.add_argument("--other-models", action="store_true", help="hybrids, experts, Gemma 4 and pictures")
    add_setting_options(parser)
    parser.add_argument("--time-only", action="store_true", help="leave out the runs for memory, operators and FLOPs")
    parser.add_argument("--as-it-is", action="store_true", help="also time TRL with its CPU head scoring padding")
    parser.add_argument("--invariant", action="store_true", help="also time PATCHER_BATCH_INVARIANT=1")
    parser.add_argument("--old-trl", action="store_true", help="also measure TRL 0.24, stock and patched")
    options = parser.parse_args()
    check_setting_options(parser, options, needs_old_trl=options.old_trl)

    print(f"{measure.hardware(options.device)}, {options.model}, {options.dtype}\n")
    print_header()
    peers = [INVARIANT] * options.invariant + [AS_IT_IS] * options.as_it_is
    for workload in options.workload or (OTHER_MODELS if options.other_models else WORKLOADS):
        setting = setting_for(workload, options)
        report(setting, time_only=options.time_only, peers=peers)
        if options.old_trl:
            report(setting, time_only=options.time_only, peers=[], stock=OLD, ours=OURS_ON_OLD)


if __name__ == "__main__":
    main()
