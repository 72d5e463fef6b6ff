"""Training runs in which the model really samples."""

import contextlib
import dataclasses
from unittest import mock

from benchmarks.tool_loop import calling_tools
from tests.features.test_routes import on
from tests.support import training
from tests.support.comparing import assert_same_logs, assert_same_update
from tests.support.models import EOS, word
from tests.support.training import Scenario

ENDS_EARLY = {"sequence_bias": [[[EOS], 5.0]]}
EAGER = {"shared prefill", "dropping finished rows", "the static cache", "traced layers"}
TURNS, GRAPHS, START = "the cache between turns", "graphs", "prefix caching"
TRACED, COMPILED = "traced layers", "compiled layers"
TOO_SHORT = f"without {COMPILED}, since the run is not known to be long enough to repay compiling"
_TEMPLATE = "{% for each in messages %}<2> {{ each.content }} <1> {% endfor %}{{ '<3>' if add_generation_prompt }}"


def sampled(config=None, *, tiny=None, **others):
    """`tiny` is a family of the sweep."""
    config = {"generation_kwargs": ENDS_EARLY, "learning_rate": 0.002} | (config or {})
    return on(tiny, config, source="model", **others) if tiny else Scenario(config, source="model", **others)


def parts(run):
    feature = run.status.features["generation"]
    return set(feature.reason.partition(";")[0].split(", ")) if feature.active else set()


def reason(run):
    return run.status.features["generation"].reason


def assert_same_run(patched, stock):
    assert patched.samples == stock.samples != []
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)


def in_a_tool_loop(trainer, turns=4):
    """Rows leave the loop at different turns, and the tool's results differ in length."""
    trainer.max_completion_length = 200  # Of all turns. One turn's limit is in the generation config.
    return calling_tools(
        trainer, turns, lambda ids: " ".join(map(word, range(20, 21 + sum(ids) % 6))), lambda ids: sum(ids) % 7 > 0
    )


def train_with(scenario, *changes):
    """Each change is a function of the trainer, and gives a context to train in."""
    trainer = training.build_trainer(scenario)
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change(trainer) or contextlib.nullcontext())
        stack.enter_context(mock.patch.object(training, "build_trainer", return_value=trainer))
        return training.train(scenario)


def as_conversations(trainer):
    trainer.processing_class.chat_template = _TEMPLATE
    trainer.train_dataset = trainer.eval_dataset = trainer.train_dataset.map(
        lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]}
    )


def with_tools(scenario):
    return dataclasses.replace(scenario, customise=as_conversations), in_a_tool_loop


def both(workers, release, function, *args, flags=None, **kwargs):
    patched = workers(release, True)
    patched.start(function, *args, flags=flags, **kwargs)
    try:
        stock = workers(release, False)(function, *args, **kwargs)
    finally:
        ours = patched.finish()
    return ours, stock
