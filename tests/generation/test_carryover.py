"""What outlives one `generate` serves only the model that made it, and nothing else outlives it."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from tests.generation.sampling import TURNS, assert_same_run, both, parts, reason, sampled, train_with, with_tools
from tests.support.stacks import NEW

_ONE_STEP = {"max_steps": 1}


@contextlib.contextmanager
def other_weights(model):
    """As helpers for averaged weights do it, unseen by torch's version counters."""
    for each in model.parameters():
        each.data.mul_(0.5)
    yield
    for each in model.parameters():
        each.data.mul_(2)


@contextlib.contextmanager
def other_frozen_weights(model):
    """Neither the first weight nor the last, and with the same norm."""
    weight = model.get_base_model().model.layers[1].input_layernorm.weight
    weight.data[::3] *= -1
    yield
    weight.data[::3] *= -1


def no_adapter(model):
    return model.disable_adapter()


def during(name, change, trainer):
    method = getattr(trainer, name)

    def changed(*args, **kwargs):
        with change(trainer.model):
            return method(*args, **kwargs)

    setattr(trainer, name, changed)


@pytest.mark.parametrize("change", [other_weights, other_frozen_weights, no_adapter])
def test_nor_is_its_cache(workers, change):
    arguments = *with_tools(sampled(_ONE_STEP, lora={})), functools.partial(during, "_tool_call_loop", change)
    patched, stock = both(workers, NEW, train_with, *arguments)
    assert_same_run(patched, stock)
    assert TURNS in parts(patched), reason(patched)


def stopping_one_step_late(trainer):
    """transformers does that on mps, to spare a wait."""
    from transformers.generation import utils

    class Late(utils.StopCheck):
        was_done, extra, steps = False, 0, 0

        def __call__(self, unfinished, tokens, length):
            self.extra, self.was_done, self.steps = int(self.was_done), not unfinished.any(), self.steps + 1
            if not trainer.model.get_input_embeddings().training:  # A probe, whose rows reach their limit.
                self.extra = 0
                return self.was_done
            return self.extra or self.steps == trainer.generation_config.max_new_tokens

        def finish(self):
            return self.extra

    return mock.patch.object(utils, "StopCheck", Late)


def test_a_step_after_the_last_token_does_not_reach_a_kept_state(workers):
    scenario = sampled(_ONE_STEP | {"max_completion_length": 30}, tiny="lfm2")
    patched, stock = both(workers, NEW, train_with, *with_tools(scenario), stopping_one_step_late)
    assert_same_run(patched, stock)
    assert TURNS in parts(patched), reason(patched)


@contextlib.contextmanager
def requiring_no_cache_at_the_rewards(trainer):
    """Without the collector, which would free a cycle at some later time."""
    from transformers import DynamicCache

    caches, build, score = weakref.WeakSet(), DynamicCache.__init__, trainer.reward_funcs[0]

    def noting(cache, *args, **kwargs):
        build(cache, *args, **kwargs)
        caches.add(cache)

    def reward(**arguments):
        assert not caches
        return score(**arguments)

    trainer.reward_funcs[0] = reward
    gc.disable()
    try:
        with mock.patch.object(DynamicCache, "__init__", noting):
            yield
    finally:
        gc.enable()


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_the_cache_is_freed_before_the_update(workers, graphs):
    arguments = *with_tools(sampled()), requiring_no_cache_at_the_rewards
    run = workers(NEW, True)(train_with, *arguments, flags={"PATCHER_GRAPHS": graphs})
    assert parts(run) >= {TURNS, "dropping finished rows"}, reason(run)


def test_with_the_least_memory_no_cache_waits_between_turns(workers):
    flags = {"PATCHER_MAX_MEMORY_MB": "0"}
    patched, stock = both(workers, NEW, train_with, *with_tools(sampled(_ONE_STEP)), flags=flags)
    assert patched.samples == stock.samples
    assert TURNS not in parts(patched)
    assert "PATCHER_MAX_MEMORY_MB=0" in reason(patched)


def test_each_row_finds_its_earlier_turn_without_looking_at_all_the_others():
    from replacements._generation import turns

    looks = []

    class Counted(turns.Kept):
        @property
        def tokens(self):
            looks.append(1)
            return self[0]

    rng = np.random.default_rng(0)
    earlier = [[5, 6, *rng.integers(3, 600, 4).tolist()] for _ in range(1024)]
    kept, rows = [Counted(np.array(each), None, []) for each in earlier], [[*each, 7, 8] for each in earlier]
    call = mock.Mock(attended=None, arguments={}, tokens=torch.zeros(1024, 8), columns_of_text=lambda: 8)
    with mock.patch.object(turns, "require_known_layers"):
        plan = turns.planned(call, rows, kept, 100, one_call=False)
    assert [each[0].tolist() for each in plan.earlier] == earlier
    assert len(looks) < 30 * len(rows)
