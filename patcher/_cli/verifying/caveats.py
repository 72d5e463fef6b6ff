"""Where a trial is not the user's run, and what follows from that."""

import math
import os
from collections.abc import Iterator

from patcher._cli.verifying.job import Config, Job, Outcome
from patcher._cli.verifying.launching import FLAGS_LEFT_OUT


def of_the_job(config: Config, job: Job) -> Iterator[str]:
    yield from config.effects
    for name in filter(os.environ.get, FLAGS_LEFT_OUT):
        yield f"{name}: It was not set here, and may change each feature and figure."
    share = (config.batch_size or 0) * (config.accumulation or 0)
    if 0 < share < job.rows_in_a_step and share * config.updates_per_batch % job.group_size:
        yield (
            f"In a step each rank of the run has {share} row{'s' * (share > 1)}, and here {job.rows_in_a_step}, to "
            "hold whole groups. So `sharing` and `merging` gain less than here, unless `balancing` "
            "brings groups together."
        )


def of_a_comparison(config: Config, job: Job, patched: Outcome) -> Iterator[str]:
    yield from of_the_job(config, job)
    if not job.recorded:
        lengths = "prompts' lengths" if job.generate else "lengths"
        yield (
            f"The {lengths} and the rewards are made up, and the speed and the savings follow them. For your own, "
            "train with PATCHER_RECORD=rollouts.jsonl, and pass that file to --rollouts."
        )
    if job.share_of_text < 1:
        yield "The texts were cut for stock TRL to fit, so the figures are those of shorter rows."
    if not (job.generate or config.other_engine):
        yield "Generation, which often takes most of a step, was not run. --generate adds it."
    if job.generate and config.other_engine:
        yield "Generation was timed with plain `generate`, which the run does not use."
    if patched.had_other_noise:
        yield "The model's own dropout was off. With it, less is compiled or generated faster: `doctor` says what."
    yield from _compiling(config, patched)
    yield "Rewards, evaluation, saving and the optimizer's state are in no figure."


def _compiling(config: Config, patched: Outcome) -> Iterator[str]:
    for purpose, steps in patched.steps_to_compile.items():
        shortest = f"Only a run of over {steps:,.0f} steps" if steps < math.inf else "No run like this"
        words = f"{shortest} compiles its layers to {purpose}, as this trial did."
        if 0 < config.max_steps < steps:
            words += f" With max_steps: {config.max_steps} yours does not."
        yield f"{words} PATCHER_COMPILE=0 times a shorter one."
