"""Measures grpo-patcher beside stock TRL, prints the tables, and draws the manual's charts.

Run as `python -m benchmarks.evidence`, or `make evidence`.
"""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks import charts, learning, measure, training
from benchmarks.training_run import FAIR, FEATURE_BY_FEATURE, OLD, OURS, train
from benchmarks.workloads import CONTEXTS

_ROOT = Path(__file__).parents[1]
_COMPARED = (OLD, FAIR, OURS)


def _megabytes(who, setting):
    return measure.in_new_process(train, who, setting, False, environment=measure.FOR_MEMORY).megabytes


def speed(options):
    setting = training.setting_for("rollouts", options)
    training.print_header()
    compared, results = (FAIR, OURS, OLD), {}
    # All of them at once would take over 20 GB.
    groups = [compared, *([who] for who in FEATURE_BY_FEATURE)]
    runs = (each for group in groups for each in zip(group, training.timed_runs(group, setting), strict=True))
    for who, timed in runs:
        results[who] = training.metered(who, setting, timed, time_only=True)
        if who in _COMPARED:
            results[who].megabytes = _megabytes(who, setting)
        training.print_result("rollouts", who, results[who], results[FAIR])
    return {
        "seconds": {who: result.seconds for who, result in results.items()},
        "megabytes": {who: results[who].megabytes for who in _COMPARED},
        "subject": f"{options.model}, LoRA, {Path(options.rollouts or 'synthetic').stem} groups, replayed",
    }


def context(options):
    measure.print_header("tokens in each row", *_COMPARED)
    megabytes = {who: [] for who in _COMPARED}
    for length, workload in CONTEXTS.items():
        for who in _COMPARED:
            setting = dataclasses.replace(training.setting_for(workload, options), steps=None)
            megabytes[who].append(_megabytes(who, setting))
        measure.print_row(f"{length:,}", *(f"{values[-1]:,.0f} MB" for values in megabytes.values()))
    return {"lengths": list(CONTEXTS), "megabytes": megabytes, "subject": f"{options.model}, LoRA, two rows"}


def reward(options):
    steps = options.learning_steps
    rewards = {who: measure.in_new_process(learning.rewards_by_step, who == OURS, steps) for who in (FAIR, OURS)}
    measure.print_header("by", "first reward", "last reward", "steps before the rewards first differ")
    same = next((step for step, (one, other) in enumerate(zip(*rewards.values(), strict=True)) if one != other), steps)
    for who, values in rewards.items():
        measure.print_row(who, f"{values[0]:.3f}", f"{values[-1]:.3f}", same if who == OURS else "")
    return {"rewards": rewards, "subject": "A two-layer Llama with real generation"}


PARTS = {
    "speed": (speed, charts.speed_and_memory),
    "context": (context, charts.memory_by_context),
    "reward": (reward, charts.learning_curves),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    training.add_setting_options(parser)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated; default: all")
    parser.add_argument("--learning-steps", type=int, default=150)
    parser.add_argument("--charts", type=Path, default=_ROOT / "docs" / "charts", metavar="FOLDER")
    parser.add_argument("--figures", type=Path, default=_ROOT / "build" / "figures", metavar="FOLDER")
    parser.add_argument("--redraw", action="store_true", help="draw the last run's figures, and measure nothing")
    options = parser.parse_args(arguments)
    training.check_setting_options(parser, options, needs_old_trl=not options.redraw)

    for folder in (options.charts, options.figures):
        folder.mkdir(parents=True, exist_ok=True)
    for name in options.only or PARTS:
        run, draw = PARTS[name]
        kept = options.figures / f"{name}.json"
        if not options.redraw:
            hardware = measure.hardware("cpu" if run is reward else options.device)
            print(f"\n{name}: {hardware}\n")
            kept.write_text(json.dumps(run(options) | {"hardware": hardware}))
        elif not kept.exists():
            parser.error(f"{kept} is missing: run without --redraw first")
        figures = json.loads(kept.read_text())
        draw(figures, f"{figures['subject']}. {figures['hardware']}", options.charts / f"{name}.png")


if __name__ == "__main__":
    main()
