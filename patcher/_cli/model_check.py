"""The part of `doctor` that finds what a model gets, by training it patched on a tiny batch."""

import argparse
from dataclasses import replace
from typing import Any

from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying.job import SURVEY, Config, Job
from patcher._cli.verifying.launching import TrialFailed, launch, trial_folder
from patcher._cli.verifying.options import set_up_from
from patcher._status import TOO_SHORT, Feature

_GROUPS, _GROUP_SIZE, _SAMPLED_TOKENS = 2, 4, 8


def run(options: argparse.Namespace, config: Config) -> dict[str, Any]:
    """The `model` of doctor's report. Raises Stop, with the problem, if the model does not load or train."""
    job = _tiny(set_up_from(options, config), config)
    try:
        with trial_folder() as folder:
            outcome = launch(SURVEY, job, folder)
    except TrialFailed as failure:
        if failure.out_of_memory:
            raise Stop(Exit.PROBLEM, f"{job.model} does not fit in memory. Try --dtype or --load-in-4bit") from None
        if not failure.was_training:
            raise Stop(Exit.PROBLEM, f"{job.model} does not load into TRL's trainer ({failure.cause})") from None
        advice = "`grpo-patcher verify` shows whether stock TRL fails too"
        raise Stop(Exit.PROBLEM, f"{job.model} fails in training ({failure.cause}). {advice}") from None
    features = dict(outcome.status.features)
    if features["fusion"].reason == TOO_SHORT:
        features["fusion"] = Feature(False, "only a long run compiles its layers. `verify` tries that")
    if config.other_engine:
        features["generation"] = Feature(False, f"{config.path} sets {config.other_engine}, so `generate` does not run")
    return {
        "name": job.adapter or job.model,
        "setting": outcome.setting,
        "features": {name: {"active": each.active, "reason": each.reason} for name, each in features.items()},
        "left_out": config.left_out,
    }


def _tiny(job: Job, config: Config) -> Job:
    """It keeps what features depend on: whether a micro-batch has several rows, and a step several micro-batches."""
    batch_size = _GROUP_SIZE * (_GROUPS if config.accumulation == 1 else 1)
    settings = job.settings | {"max_completion_length": _SAMPLED_TOKENS}
    settings.pop("mask_truncated_completions", None)  # So few tokens are all truncated, and nothing would train.
    return replace(
        job,
        settings=settings,
        group_count=_GROUPS,
        group_size=_GROUP_SIZE,
        batch_size=1 if config.batch_size == 1 else batch_size,
        generate=not config.other_engine,
    )
