"""The start-up line, and the savings that are logged beside TRL's metrics."""

import collections
import contextlib
import io
import logging
import os
from dataclasses import replace
from unittest import mock

import pytest

from tests.support import training
from tests.support.comparing import SAVINGS
from tests.support.stacks import NEW, OLD, OLDEST
from tests.support.training import Scenario
from tests.trust.test_status import messages_in

TOKENS, BACKWARD_PASSES = "patcher/tokens_saved", "patcher/backward_passes_saved"


def observe(scenario):
    """For each `on_log` of a step: its metrics, the tokens that the embedding saw, and the rows of advantage 0."""
    from transformers import TrainerCallback

    trainer, steps, idle = training.build_trainer(scenario), [], []
    prepare = trainer._generate_and_score_completions

    def noting_advantages(inputs):
        batch = prepare(inputs)
        idle.extend((batch["advantages"] == 0).tolist())
        return batch

    class Watch(TrainerCallback):
        def on_log(self, args, state, control, logs, **ignored):
            if "loss" in logs:
                steps.append((dict(logs), tokens[0], sum(idle) / len(idle)))
            tokens[0] = 0
            idle.clear()

    trainer._generate_and_score_completions = noting_advantages
    trainer.add_callback(Watch())
    with (
        training.counting_tokens(trainer.model) as tokens,
        contextlib.redirect_stderr(io.StringIO()) as printed,
        training.free_calls(scenario),
    ):
        trainer.train()
    return steps, messages_in(printed.getvalue())


@pytest.mark.parametrize("release", [OLDEST, OLD, NEW])
def test_the_logged_shares_are_those_counted_against_stock_trl(forks, release):
    scenario = Scenario(config={"beta": 0.0, "max_steps": 4, "logging_steps": 2})
    (ours, lines), (theirs, _) = forks.both(release, observe, scenario)
    assert len(ours) == 2
    for (logs, tokens, _), (_, stock_tokens, idle_share) in zip(ours, theirs, strict=True):
        assert logs[TOKENS] == pytest.approx(1 - tokens / stock_tokens)
        assert logs[BACKWARD_PASSES] == pytest.approx(idle_share)
    assert all(max(logs[name] for logs, *_ in ours) > 0.1 for name in SAVINGS)
    line, _ = lines
    assert line.startswith(f"grpo-patcher: TRL {release}, back end cpu. On: head, native, packing, sharing, skipping")


def test_a_subclass_with_one_flat_table_of_metrics_is_left_alone():
    from replacements._step.savings import Savings

    trainer = mock.Mock(_metrics=collections.defaultdict(list, kl=[0.5]))
    trainer.accelerator.sync_gradients = True
    savings = Savings()
    with savings.in_micro_step(trainer):
        savings.count(stock_tokens=4)
    assert trainer._metrics == {"kl": [0.5]}


def under_each_setting():
    one_step = Scenario(config={"max_steps": 1, "beta": 0.1}, lora={})
    seen = {"default": observe(one_step)}
    for flag in ("head", "1"):
        with mock.patch.dict(os.environ, PATCHER_DISABLE=flag):
            seen[flag] = observe(one_step)

    def not_main(trainer):
        trainer.accelerator.__class__ = type("Other", (type(trainer.accelerator),), {"is_main_process": False})

    seen["other rank"] = observe(replace(one_step, customise=not_main))
    seen["log_level"] = observe(replace(one_step, config=one_step.config | {"log_level": "warning"}))
    logging.basicConfig(stream=(own := io.StringIO()), format="%(name)s %(levelname)s %(message)s", force=True)
    seen["own handler"] = observe(one_step)
    logging.getLogger("patcher").setLevel(logging.WARNING)
    seen["silenced"] = observe(one_step)
    return seen, [line for line in own.getvalue().splitlines() if "grpo-patcher" in line]


def test_the_line_says_what_stepped_aside_and_is_easy_to_redirect_or_silence(forks):
    seen, handled = forks(NEW, True, under_each_setting)
    lines = {name: printed for name, (_, printed) in seen.items() if printed}
    assert list(lines) == ["default", "head"]
    assert lines["default"][0].endswith(
        "\n  Off: skipping (the KL penalty trains every row); activations, generation (see patcher.status)."
    )
    assert "On: nothing.\n  Off: head" in lines["head"][0]
    assert handled[0] == f"patcher INFO {lines['default'][0].splitlines()[0]}"
    assert handled[1].startswith("patcher INFO grpo-patcher: 1 step in ")
    assert len(handled) == 3  # The table names the command too.

    logs = {name: steps[0][0] for name, (steps, _) in seen.items()}
    assert (logs["default"][TOKENS] > 0, logs["default"][BACKWARD_PASSES]) == (True, 0)
    assert (logs["head"][TOKENS], logs["head"][BACKWARD_PASSES]) == (0, 0)
    assert (logs["default"]["patcher/model_calls"], logs["head"]["patcher/model_calls"]) == (2, 4)
    assert not SAVINGS & logs["1"].keys()
