"""The README's figures: where a step's time goes in each common set-up, and its memory, beside stock TRL.

Run as `python -m benchmarks.set_ups`. With all the workloads it also draws the README's chart.
"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from benchmarks import charts, layers, measure, training
from benchmarks.decoding import COLD_STEPS, PLANNED_STEPS
from benchmarks.ranks import on_ranks
from benchmarks.training_run import FAIR, LEAST_MEMORY, OURS, workload_of
from benchmarks.workloads import SET_UPS

_ROOT = Path(__file__).parents[1]
_TITLES = {
    "generate-launch": "Plain generate, launch-bound",
    "generate-smollm2": "Plain generate, SmolLM2-135M",
    "long-completions": "Long completions, replayed",
    "qlora-launch": "QLoRA, launch-bound",
    "qlora-smollm2": "QLoRA, SmolLM2-135M, replayed",
    "two-ranks": "Two ranks, replayed",
}
_LONG_RUNS = ("generate-launch", "long-completions", "qlora-launch")
"""They are configured for 2,000 steps, and so compile. The others end after their own few."""
_MEMORY_STEPS = {"generate-smollm2": 1, "qlora-smollm2": 2, "two-ranks": 6}


def _runs(contestants, setting, *, for_memory):
    """For each contestant, its ranks' runs."""
    name, workload = setting.workload, workload_of(setting)
    train = functools.partial(layers.train, planned_steps=PLANNED_STEPS if name in _LONG_RUNS else setting.steps)
    variables = measure.FOR_MEMORY if for_memory else {}
    if name == "two-ranks":
        on_cpus = dataclasses.replace(setting, device="cpu")
        return [on_ranks(train, who, on_cpus, False, environment=variables) for who in contestants]
    variables = variables | ({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} if workload.launch_bound else {})
    if for_memory or setting.device != "cpu":
        return [[measure.in_new_process(train, who, setting, False, environment=variables)] for who in contestants]
    return [[run] for run in measure.taking_turns(train, [(who, setting, False) for who in contestants], variables)]


def _phases(run, cold):
    """The mean seconds of a warm step's generation, update and rest."""
    generation, before_optimizer = np.mean(run.phases[cold:], 0)
    return [generation, before_optimizer - generation, np.mean(run.measured.step_seconds[cold:]) - before_optimizer]


def report(setting, *, time_only):
    name = setting.workload
    contestants, cold = (
        [FAIR, OURS, *[LEAST_MEMORY] * (name == "long-completions")],
        COLD_STEPS if name in _LONG_RUNS else 1,
    )
    timed = _runs(contestants, setting, for_memory=False)
    briefly = dataclasses.replace(setting, steps=_MEMORY_STEPS.get(name, COLD_STEPS + 1))
    metered = timed if time_only or setting.device != "cpu" else _runs(contestants, briefly, for_memory=True)
    phases = {who: _phases(ranks[0], cold) for who, ranks in zip(contestants, timed, strict=True)}
    megabytes = [max(run.measured.megabytes for run in ranks) for ranks in metered]
    stock = timed[0][0].measured.update
    for who, (run, *_), memory in zip(contestants, timed, megabytes, strict=True):
        measure.print_row(
            name,
            who,
            *(f"{seconds:.2f} s" for seconds in phases[who]),
            f"{sum(phases[FAIR]) / sum(phases[who]):.2f}×",
            "" if time_only and setting.device == "cpu" else f"{memory:,.0f} MB ({memory / megabytes[0]:.2f}×)",
            f"{run.compile_seconds:.0f} s" if run.compile_seconds else "",
            "" if who == FAIR else f"{np.linalg.norm(run.measured.update - stock) / np.linalg.norm(stock):.0e}",
        )
    return {who: phases[who] for who in (FAIR, OURS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=SET_UPS, help="may be repeated")
    training.add_setting_options(parser)
    parser.add_argument("--time-only", action="store_true", help="leave out the runs for memory")
    parser.add_argument("--chart", type=Path, default=_ROOT / "docs" / "charts" / "step.png", metavar="FILE")
    parser.add_argument("--figures", type=Path, default=_ROOT / "build" / "figures" / "step.json", metavar="FILE")
    options = parser.parse_args()
    training.check_setting_options(parser, options, needs_old_trl=False)
    if options.steps is not None and options.steps <= COLD_STEPS:
        parser.error(f"--steps must leave a warm step, after the first {COLD_STEPS}")

    print(f"{(hardware := measure.hardware(options.device))}, {options.dtype}\n")
    times = "generation", "update", "the rest", "speed"
    measure.print_header("workload", "by", *times, "memory above idle", "compiling", "update error")
    options.figures.parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(options.figures.read_text()) if options.figures.exists() else {}
    figures = kept.setdefault(hardware, {})  # The workloads may be run one by one.
    for name in options.workload or SET_UPS:
        setting = dataclasses.replace(training.setting_for(name, options), steps=options.steps or SET_UPS[name].steps)
        figures[name] = report(setting, time_only=options.time_only)
        options.figures.write_text(json.dumps(kept))
    if figures.keys() >= SET_UPS.keys():
        charts.time_of_a_step({_TITLES[name]: figures[name] for name in SET_UPS}, hardware, options.chart)


if __name__ == "__main__":
    main()
