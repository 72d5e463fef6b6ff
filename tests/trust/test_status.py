"""Each trainer has a status of its own run, which says what was saved and what changed."""

import contextlib
import importlib
import io
import pickle
import re
import warnings

import pytest

from tests.support import training
from tests.support.stacks import NEW
from tests.support.training import Scenario


def messages_in(log):
    """Each starts a line, and its other lines are indented."""
    return re.findall(r"^grpo-patcher.*(?:\n  +\S.*)*", log, re.MULTILINE)


def printed_by(run):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        run()
    return messages_in(printed.getvalue())


def two_trainers():
    import patcher

    first = training.build_trainer(Scenario(rewards="distinct", prompt_lengths=(8, 12)))
    before = patcher.status(first)
    with training.counting_tokens(first.model) as tokens:
        lines = printed_by(first.train)
    first.evaluate()
    second = training.build_trainer(Scenario({"beta": 0.1, "max_steps": 1}, lora={}))
    second.train()
    return before, patcher.status(first), patcher.status(second), lines, tokens[0]


def test_a_second_trainer_leaves_the_first_ones_status_and_savings(workers):
    before, first, second, lines, tokens = workers(NEW, True)(two_trainers)
    stock = workers(NEW, False)(training.train, Scenario(rewards="distinct", prompt_lengths=(8, 12)))
    assert not any(feature.active for feature in before.features.values())
    assert second.features["skipping"][:2] == (False, "the KL penalty trains every row")
    assert first.features["skipping"] == (True, "no group had equal rewards", "nothing")
    assert "  skipping    on  saved nothing; no group had equal rewards\n" in str(first)
    assert first.features["merging"].saved == "2 model calls"
    saved = [int(first.features[name].saved.split()[0]) for name in ("packing", "sharing")]
    assert (sum(saved), min(saved) > 0) == (stock.tokens - tokens, True)
    assert pickle.loads(pickle.dumps(first)).features["merging"].saved == "2 model calls"

    start, end = lines
    assert start.splitlines() == [
        f"grpo-patcher: TRL {NEW}, back end cpu. On: head, native, packing, sharing, skipping, batching, merging.",
        "  Off: activations (gradient checkpointing is off); generation (see patcher.status).",
    ]
    assert end.startswith("grpo-patcher: 2 steps in ")
    assert re.search(rf"tokens +{stock.tokens - tokens} +{1 - tokens / stock.tokens:.0%} .*\n +model calls +2 ", end)


def with_a_bonus_in_odd_steps():
    from transformers import TrainerCallback

    import patcher

    trainer = training.build_trainer(Scenario({"max_steps": 6, "entropy_coef": 0.1}))

    class Switch(TrainerCallback):
        def on_step_begin(self, args, state, control, **ignored):
            trainer._entropy_bonus_enabled = state.global_step % 2 == 1

    trainer.add_callback(Switch())
    return printed_by(trainer.train), patcher.status(trainer)


def test_each_change_is_announced_once(workers):
    (_, off, on, _), status = workers(NEW, True)(with_a_bonus_in_odd_steps)
    assert off.startswith(
        "grpo-patcher: from step 2. Off: skipping (the entropy bonus trains every row); batching (see"
    )
    assert on == "grpo-patcher: from step 3. On: skipping, batching."
    assert status.features["skipping"][:2] == (False, "the entropy bonus trains every row; on in 3 of 6 steps")


def build_twice(module, name):
    import patcher

    kind = getattr(importlib.import_module(module), name)
    trainer = object.__new__(kind)

    def build():
        for _ in range(2):
            with pytest.raises(TypeError, match="no_such_argument"):
                trainer.__init__(no_such_argument=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lines = printed_by(build)
    warned = [str(each.message) for each in caught if each.category is patcher.FallbackWarning]
    return lines, warned, patcher.status(trainer)


@pytest.mark.parametrize(
    ("module", "name"), [("async_grpo_trainer", "AsyncGRPOTrainer"), ("sft_trainer", "SFTTrainer")]
)
def test_a_trainer_that_is_not_patched_says_so_once(forks, module, name):
    lines, warned, status = forks(NEW, True, build_twice, f"trl.trainer.{module}", name, flags={"PATCHER_STRICT": "1"})
    (message,) = lines + warned
    assert (f"{name} is not patched" in message, bool(warned)) == (True, "GRPO" in name)
    assert all(not each.active and each.reason in message for each in status.features.values())
    title, reason = str(status).splitlines()
    assert (f"TRL {NEW}" in title, f"{name} is not patched" in reason) == (True, True)


def test_only_a_trainer_has_a_status():
    from patcher import _status

    with pytest.raises(TypeError, match=re.escape("takes a trainer, and was given 'model'")):
        _status.status("model")
