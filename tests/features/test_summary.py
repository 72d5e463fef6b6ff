"""The table that ends a run, and the changes that it suggests."""

import contextlib
import functools
import io
import re
import sys
import time

import pytest

from tests.support import training
from tests.support.stacks import NEW
from tests.support.training import Scenario
from tests.trust.test_status import messages_in

_PAUSE = 0.25


def logged(scenario):
    import patcher

    trainer = training.build_trainer(scenario)
    with contextlib.redirect_stderr(io.StringIO()) as log, training.free_calls(scenario):
        trainer.train()
    return log.getvalue(), patcher.status(trainer)


def suggestions(log):
    section = messages_in(log)[-1].partition("To gain more")[2].partition("\n  Details")[0]
    return [" ".join(each.split()) for each in section.split("\n    - ")[1:]]


def pausing(function, times):
    def paused(*args, **kwargs):
        time.sleep(times * _PAUSE)
        return function(*args, **kwargs)

    return paused


def with_pauses(trainer):
    trainer.model.generate = pausing(trainer.model.generate, 2)
    trainer.reward_funcs[0] = pausing(trainer.reward_funcs[0], 3)
    trainer.compute_loss = pausing(trainer.compute_loss, 1 / 2)


def test_each_phase_gets_its_own_time_and_a_log_file_can_be_read(workers):
    log, _ = workers(NEW, True)(logged, Scenario({"max_steps": 1, "disable_tqdm": False}, customise=with_pauses))
    start, table = messages_in(log)  # So neither is on the progress bar's line.
    assert "it/s]" in log.partition(start)[0]
    assert (len(start.splitlines()), table.isascii(), max(map(len, table.splitlines())) <= 80) == (2, True, True)
    rows = [
        re.search(rf"\n    {name} +(\S+) s +(\d+)%", table) for name in ("generation", "update", "rewards", "the rest")
    ]
    seconds = [float(row[1]) for row in rows]
    # A pause is a lower bound on any machine. Had one been counted twice, the sum would be off.
    assert all(each > times * _PAUSE - 0.06 for each, times in zip(seconds, (2, 1, 3, 0), strict=True))
    assert sum(seconds) == pytest.approx(float(re.search(r"1 step in (\S+) s", table)[1]), abs=0.26)
    assert sum(int(row[2]) for row in rows) == pytest.approx(100, abs=2.5)
    assert int(re.search(r"peak memory +([\d,]+) MB", table)[1].replace(",", "")) > 100
    assert "Estimated" not in table


class Tee:
    def write(self, text):
        sys.__stderr__.write(text)

    def flush(self):
        pass


def steps_with_a_tee():
    with contextlib.redirect_stderr(Tee()):
        return len(training.train(Scenario({"disable_tqdm": False})).gradients)


def test_a_stream_that_only_writes_is_enough(workers):
    assert workers(NEW, True)(steps_with_a_tee) == 2


def rewarding(value, trainer):
    trainer.reward_funcs[0] = lambda completions, **ignored: [value] * len(completions)


def eight_rewards_of(value):
    return Scenario({"num_generations": 8}, customise=functools.partial(rewarding, value))


def test_rounding_noise_is_named_as_the_reason_and_the_suggested_rewards_are_skipped(workers):
    log, status = workers(NEW, True)(logged, eight_rewards_of(0.1))
    noise = "equal rewards left advantages of rounding noise, on which TRL trains"
    assert status.features["skipping"] == (True, noise, "nothing")
    assert suggestions(log)[0].startswith("100% of groups had equal rewards that left advantages of rounding noise")
    log, status = workers(NEW, True)(logged, eight_rewards_of(round(0.1 * 64) / 64))
    assert status.features["skipping"] == (True, "", "the backward pass of 16 of 16 rows")
    assert "rounding" not in log


def hooked(trainer):
    trainer.model.model.norm.register_forward_hook(lambda *ignored: None)


def slow_rewards(trainer):
    trainer.reward_funcs[0] = pausing(trainer.reward_funcs[0], 2)


@pytest.mark.parametrize(
    ("scenario", "flags", "expected"),
    [
        (Scenario(customise=hooked), {}, "Every feature stayed off, since .* set PATCHER_TRUST_HOOKS=1"),
        (Scenario(), {"PATCHER_DISABLE": "merging,sharing"}, "Take sharing, merging out of PATCHER_DISABLE"),
        (Scenario({"beta": 0.1}, lora={}, rewards="equal"), {}, "100% of groups had equal rewards, but the KL"),
        (
            Scenario({"gradient_checkpointing": True}, keeps_layers=True),
            {"PATCHER_MAX_MEMORY_MB": "0"},
            "Raise PATCHER_MAX",
        ),
        (Scenario(customise=slow_rewards), {}, "Speed up the reward functions"),
    ],
    ids=["a hook", "switched off", "a KL penalty", "no memory", "slow rewards"],
)
def test_the_change_that_would_gain_is_suggested(workers, scenario, flags, expected):
    changes = suggestions(workers(NEW, True)(logged, scenario, flags=flags)[0])
    assert (len(changes) <= 2, any(re.match(expected, each) for each in changes)) == (True, True), changes


def test_a_run_with_nothing_to_change_gets_no_advice_and_a_long_reason_is_given_once(workers):
    assert suggestions(workers(NEW, True)(logged, Scenario(source="vllm"))[0]) == []
    _, status = workers(NEW, True)(logged, Scenario(customise=hooked))
    assert str(status).count("PATCHER_TRUST_HOOKS") == 1
