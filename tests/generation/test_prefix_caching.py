"""What all prompts start with is prefilled once, for stock's tokens and update."""

import functools
import sys
from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    GRAPHS,
    START,
    TURNS,
    assert_same_run,
    both,
    parts,
    reason,
    sampled,
    train_with,
    with_tools,
)
from tests.generation.test_same_samples import WINDOWED
from tests.support.stacks import NEW

_SYSTEM_PROMPT = 40


def with_a_system_prompt(**others):
    others = {"system_prompt": _SYSTEM_PROMPT, "prompt_lengths": (2, 9), "rewards": "equal"} | others
    return sampled({"max_steps": 1, "num_generations": 2}, **others)


def calls_cost_ten_tokens(trainer):
    if "patcher" not in sys.modules:  # The mock would import it into the stock worker.
        return None
    return mock.patch("replacements._generation.generate.call_cost", return_value=10)


@pytest.mark.parametrize("model", [{}, WINDOWED, {"lora": {}}], ids=str)
def test_a_system_prompt_runs_once(train_both, release, model):
    patched, stock = train_both(release, with_a_system_prompt(**model))
    assert_same_run(patched, stock)
    assert START in parts(patched), reason(patched)
    generating = patched.calls[:-2]  # The update scores the idle rows, and brings a gradient of zero.
    assert [each for each in generating if each >= _SYSTEM_PROMPT] == [_SYSTEM_PROMPT]


@pytest.mark.parametrize("tiny", ["qwen3_5_text", "lfm2", "falcon_h1", "gemma4_text"])
def test_recurrent_states_and_reused_keys_go_on_from_it(train_both, tiny):
    patched, stock = train_both(NEW, sampled({"max_steps": 1}, tiny=tiny, system_prompt=_SYSTEM_PROMPT))
    assert_same_run(patched, stock)
    assert START in parts(patched), reason(patched)


def remembering_for_long(dtype, trainer):
    """A few tokens then leave next to nothing in the state, and a system prompt much."""
    for name, parameter in trainer.model.to(dtype).named_parameters():
        if name.endswith(("dt_proj.bias", "dt_proj.weight", "A_log")):
            parameter.data.fill_(-8 if name.endswith("bias") else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mixer_that_would_forget_its_state_prefills_whole_prompts_in_every_turn(workers, dtype):
    scenario = with_a_system_prompt(tiny="jamba")
    run = workers(NEW, True)(train_with, *with_tools(scenario), functools.partial(remembering_for_long, dtype))
    assert f"without {START}, {TURNS}, since the model reads its recurrent state only for a single token" in reason(run)
    assert "shared prefill" in parts(run)


def test_each_row_runs_two_tokens_of_its_own(train_both):
    patched, stock = train_both(NEW, with_a_system_prompt(prompt_lengths=(1, 1)))
    assert_same_run(patched, stock)
    assert patched.calls[:2] == [_SYSTEM_PROMPT - 1, 4 * 2]


def test_prompts_of_several_lengths_share_the_call_after_it(workers):
    scenario = with_a_system_prompt(prompt_lengths=(3, 6), calls_are_free=False)
    patched, stock = both(workers, NEW, train_with, scenario, calls_cost_ten_tokens)
    assert_same_run(patched, stock)
    assert patched.calls[:2] == [_SYSTEM_PROMPT, stock.calls[0] // 2 - 4 * _SYSTEM_PROMPT]


def test_it_is_not_run_alone_where_each_length_would_need_a_call(workers):
    """A full window cannot go back, so rows of different lengths cannot share a call."""
    prompts = {"system_prompt": 8, "prompt_lengths": (3, 6)}
    scenario = sampled({"max_steps": 1, "num_generations": 2}, calls_are_free=False, **prompts, **WINDOWED)
    patched, stock = both(workers, NEW, train_with, scenario, calls_cost_ten_tokens)
    assert_same_run(patched, stock)
    assert START not in reason(patched)
    assert patched.calls[0] == stock.calls[0] // 2


def test_later_turns_and_graphs_go_on_from_it(workers):
    patched, stock = both(workers, NEW, train_with, *with_tools(with_a_system_prompt()), flags={"PATCHER_GRAPHS": "1"})
    assert_same_run(patched, stock)
    assert parts(patched) >= {START, TURNS, GRAPHS}, reason(patched)


def test_the_logged_savings_count_it(train_both):
    patched, stock = train_both(NEW, with_a_system_prompt())
    assert patched.logs[0]["patcher/tokens_saved"] == pytest.approx(1 - patched.tokens / stock.tokens)
