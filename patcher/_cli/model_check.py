"""The part of `doctor` that finds what a model gets, by training it patched on a tiny batch."""

import argparse
import re
from dataclasses import replace
from typing import Any

from patcher import _flags
from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying import caveats
from patcher._cli.verifying.job import SURVEY, Config, Job
from patcher._cli.verifying.launching import TrialFailed, launch, trial_folder
from patcher._cli.verifying.options import set_up_from
from patcher._status import ONE_PROCESS, TOO_SHORT, Feature

_GROUPS, _GROUP_SIZE, _SAMPLED_TOKENS = 2, 4, 8
NOT_TRIED = "not tried"
_OF_THE_BATCH = re.compile(f"in an estimated|for that to pay|{TOO_SHORT}")


def run(options: argparse.Namespace, config: Config) -> dict[str, Any]:
    """The `model` of doctor's report. Raises Stop, with the problem, if the model does not load or train."""
    set_up = set_up_from(options, config)
    job = _tiny(set_up, config)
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
    features, limit = _in_the_run(outcome.status.features, config), set_up.settings.get("max_completion_length")
    lengths = (
        f"Completions had {_SAMPLED_TOKENS} tokens{f', and not up to {limit}' * bool(limit)}. Your lengths and batch "
        "decide what is saved, merged and kept, and which parts of `generation` pay. `verify` tries them."
    )
    return {
        "name": job.adapter or job.model,
        "setting": outcome.setting,
        "features": {name: {"active": each.active, "reason": each.reason} for name, each in features.items()},
        "left_out": config.left_out,
        "not_tried": [*caveats.of_the_job(config, job), lengths],
    }


def _in_the_run(tried: dict[str, Feature], config: Config) -> dict[str, Feature]:
    """What the tiny trial says of the run, without what holds only for the trial."""
    features = {
        name: each._replace(reason=_for_any_batch(each.reason)) if each.active else each for name, each in tried.items()
    }
    if features["fusion"].reason == TOO_SHORT:
        features["fusion"] = Feature(False, f"{NOT_TRIED}: only a long run compiles its layers. `verify` tries that")
    if config.launch.ranks > 1 and features["balancing"].reason == ONE_PROCESS:
        features["balancing"] = Feature(False, f"{NOT_TRIED}: it needs the run's {config.launch.ranks} ranks")
    if reason := config.launch.why_not_served:
        features |= dict.fromkeys(_flags.SCORING_FEATURES, Feature(False, reason))
        features["generation"] = Feature(False, f"{NOT_TRIED} under that engine")
    if config.other_engine:
        features["generation"] = Feature(False, f"{config.path} sets {config.other_engine}, so `generate` does not run")
    return features


def _for_any_batch(note: str) -> str:
    return "; ".join(part for part in note.split("; ") if not _OF_THE_BATCH.search(part))


def _tiny(job: Job, config: Config) -> Job:
    """It keeps what features depend on: whether a micro-batch has several rows, and a step several micro-batches."""
    batch_size = _GROUP_SIZE * (_GROUPS if config.accumulation == 1 else 1)
    updates = min(config.updates_per_batch, 2)
    settings = job.settings | {"max_completion_length": _SAMPLED_TOKENS}
    settings.pop("mask_truncated_completions", None)  # So few tokens are all truncated, and nothing would train.
    return replace(
        job,
        settings=settings,
        updates_per_batch=updates,
        iterations=min(job.iterations, 2),
        group_count=_GROUPS * updates,
        group_size=_GROUP_SIZE,
        batch_size=1 if config.batch_size == 1 else batch_size,
        generate=not config.other_engine,
    )
