"""With the same seed, a run draws stock's tokens and makes its update."""

import pytest

from tests.generation.sampling import (
    EAGER,
    ENDS_EARLY,
    GRAPHS,
    TOO_SHORT,
    TRACED,
    TURNS,
    assert_same_run,
    both,
    parts,
    reason,
    sampled,
    train_with,
    with_tools,
)
from tests.parity.scenarios import NON_REENTRANT
from tests.support.models import EOS
from tests.support.worker import NEW, OLD


def embeddings_have_a_gradient(trainer):
    """After generating, TRL 0.24 switches to reentrant checkpoints, which need that."""
    trainer.model.enable_input_require_grads()


WINDOWED = {"family": "qwen2", "model": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}}
_SETTINGS = {
    "plain": sampled({"max_steps": 3}),
    "cold, top-p, top-k": sampled({"temperature": 0.7, "top_p": 0.9, "top_k": 20}),
    "penalty and min-p": sampled({"repetition_penalty": 1.3, "min_p": 0.02, "temperature": 1.4}),
    "a least length": sampled({"generation_kwargs": ENDS_EARLY | {"min_new_tokens": 3}}, pad_is_eos=True),
    "prompts of one token": sampled(prompt_lengths=(1, 1)),
    "long rows": sampled({"max_completion_length": 150, "generation_kwargs": {}}, prompt_lengths=(2, 70)),
    "LoRA, checkpoints and evaluation": sampled(
        NON_REENTRANT | {"per_device_eval_batch_size": 8}, lora={}, evaluate=True, customise=embeddings_have_a_gradient
    ),
    "two steps from one batch": sampled({"steps_per_generation": 4, "max_steps": 3}),
    "two iterations": sampled({"num_iterations": 2, "max_steps": 4}),
    "masked truncation": sampled({"mask_truncated_completions": True, "max_completion_length": 6}),
    "a window": sampled(**WINDOWED),
    "experts": sampled({}, family="mixtral", lora={"target_modules": ["q_proj"]}),
    "a soft cap": sampled(family="gemma2", model={"sliding_window": 4}),
}


@pytest.mark.parametrize("name", _SETTINGS)
def test_every_part_is_on(train_both, release, name):
    patched, stock = train_both(release, _SETTINGS[name])
    assert_same_run(patched, stock)
    assert parts(patched) >= EAGER - {TRACED}, reason(patched)
    assert (TRACED in parts(patched)) != ((name, release) == ("experts", OLD))  # Those choose their tokens on the host.
    others = reason(patched).replace(TOO_SHORT, "")
    assert "since" not in others or (name, release) == ("experts", OLD)
    assert len({len(row) for batch in stock.samples for row in batch}) > 2
    assert patched.tokens < stock.tokens


@pytest.mark.slow
@pytest.mark.parametrize("tiny", ["qwen3_5_text", "lfm2", "falcon_h1", "nemotron_h", "falcon_mamba", "gemma4_text"])
@pytest.mark.parametrize("graphs", ["0", "1"])
def test_hybrids_and_reused_keys(train_both, tiny, graphs):
    patched, stock = train_both(NEW, sampled({"max_steps": 1}, tiny=tiny), PATCHER_GRAPHS=graphs)
    assert_same_run(patched, stock)
    assert parts(patched) >= {"shared prefill", TRACED}, reason(patched)
    assert graphs == "1" or "dropping finished rows" in parts(patched)
    assert (GRAPHS in parts(patched)) == (graphs == "1" and tiny != "falcon_mamba"), reason(patched)


@pytest.mark.parametrize("name", ["plain", "a window", "a soft cap", "LoRA, checkpoints and evaluation"])
def test_graphs_see_each_steps_weights(train_both, release, name):
    patched, stock = train_both(release, _SETTINGS[name], PATCHER_GRAPHS="1")
    assert_same_run(patched, stock)
    assert GRAPHS in parts(patched), reason(patched)


def test_graphs_follow_one_another_in_a_long_completion(train_both):
    ends_late = {"min_new_tokens": 262, "sequence_bias": [[[EOS], 5.0]]}
    config = {"max_completion_length": 280, "generation_kwargs": ends_late, "max_steps": 1}
    patched, stock = train_both(NEW, sampled(config, **WINDOWED), PATCHER_GRAPHS="1")
    assert_same_run(patched, stock)
    assert GRAPHS in parts(patched)
    assert len(patched.calls) < 15  # A replay runs no hook.


@pytest.mark.parametrize(
    ("model", "graphs"),
    [
        ({}, "0"),
        (WINDOWED, "0"),
        (WINDOWED, "1"),
        ({"tiny": "qwen3_5_text"}, "0"),
        ({"tiny": "lfm2"}, "1"),
        ({"tiny": "falcon_h1"}, "0"),
        ({"tiny": "gemma4_text"}, "0"),
    ],
    ids=str,
)
def test_a_tool_loop_keeps_its_cache(workers, model, graphs):
    scenario = sampled({"max_steps": 1}, **model)
    patched, stock = both(workers, NEW, train_with, *with_tools(scenario), flags={"PATCHER_GRAPHS": graphs})
    assert_same_run(patched, stock)
    assert TURNS in parts(patched), reason(patched)
    assert stock.logs[0]["tools/call_frequency"] > 1.5
    prefilled, stocks = (sum(each for each in run.calls if each > 8) for run in (patched, stock))
    assert prefilled < 0.5 * stocks


def test_the_logged_savings_count_generation(train_both):
    patched, stock = train_both(NEW, sampled({"max_steps": 1}))
    stocks = stock.tokens
    assert patched.logs[0]["patcher/tokens_saved"] == pytest.approx(1 - patched.tokens / stocks)
