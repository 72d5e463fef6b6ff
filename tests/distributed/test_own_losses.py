"""Losses that we do not know, on two ranks, where they may act on one rank only."""

import functools

import pytest

from tests.distributed.engines import ENGINES
from tests.distributed.launch import Job, launch
from tests.matrix.cases import EVERYTHING
from tests.support.comparing import active_features, assert_same_logs, assert_same_update
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario
from tests.support.worker import TRUSTED
from tests.trust import test_own_losses as losses

_SMALL = {"model": {"num_hidden_layers": 1}, "prompts": 4}


def on_the_second_rank(loss, trainer, *others):
    return (loss if trainer.accelerator.process_index else losses.reinforce)(trainer, *others)


def wrap_the_first_ranks_loss(trainer):
    if trainer.accelerator.process_index == 0:
        trainer.compute_loss = functools.partial(type(trainer).compute_loss, trainer)


def idle_rows_everywhere(trainer):
    generate = trainer._generate_and_score_completions

    def with_idle_rows(inputs):
        batch = generate(inputs)
        batch["advantages"][::2] = 0
        return batch

    trainer._generate_and_score_completions = with_idle_rows


def as_if_untested(trainer):
    if release := getattr(trainer, "_patcher_release", None):
        trainer._patcher_release = release._replace(unknown=("scoring", "_compute_loss", "training_step"))


def _second_rank(loss):
    return losses.own(functools.partial(on_the_second_rank, loss), customise=idle_rows_everywhere, **_SMALL)


_UNTESTED = Scenario({"gradient_checkpointing": True, "num_iterations": 2}, customise=as_if_untested, **_SMALL)
_IDLE_ROWS_LATER = _second_rank(functools.partial(losses.from_the_second_step, losses.imitating))
JOBS = {
    NEW: {
        "idle rows": (Job(_IDLE_ROWS_LATER), losses.MERGING),
        "idle rows, merged": (Job(_IDLE_ROWS_LATER, TRUSTED), {"batching"}),
        "a gradient on one rank": (Job(_second_rank(losses.logging_a_gradient)), losses.MERGING),
        "a model call": (Job(losses.own(losses.calling_the_model, **_SMALL), TRUSTED), losses.MERGING),
        "wrapped on one rank": (Job(Scenario(customise=wrap_the_first_ranks_loss, **_SMALL)), losses.MERGING),
        "untested": (Job(_UNTESTED), {"batching"}),
    },
    OLD: {"padding": (Job(_second_rank(losses.unmasked)), losses.PADDING | losses.MERGING)},
}


@functools.cache
def launched(engine, release):
    jobs = {name: job for name, (job, _) in JOBS[release].items()}
    return [launch(engine, jobs, patched=patched, release=release) for patched in (True, False)]


@pytest.mark.parametrize(
    ("engine", "release", "name"),
    [(engine, NEW, name) for engine in ENGINES for name in JOBS[NEW]]
    + [("ddp", OLD, "padding"), ("zero3", OLD, "padding")],
)
def test_the_update_is_stocks_on_every_rank(engine, release, name):
    patched, stock = (each[name] for each in launched(engine, release))
    for rank, (ours, theirs) in enumerate(zip(patched, stock, strict=True)):
        assert_same_update(ours, theirs)
        assert_same_logs(ours, theirs)
        skips = engine == "ddp" and not (name.startswith("idle rows") and rank == 1)
        assert active_features(ours) == EVERYTHING - JOBS[release][name][1] - (set() if skips else {"skipping"})
