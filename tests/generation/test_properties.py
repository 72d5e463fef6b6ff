"""Seeded property tests: any sampling settings, and any sequence of writes to the cache."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from tests.generation.sampling import START, assert_same_run, parts, sampled
from tests.support.models import EOS
from tests.support.stacks import NEW

_SAMPLING = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.6, 1.0, 1.3]),
        "top_p": st.sampled_from([1.0, 0.8]),
        "top_k": st.sampled_from([0, 10]),
        "repetition_penalty": st.sampled_from([1.0, 1.2]),
        "max_completion_length": st.integers(1, 20),
        "num_generations": st.sampled_from([2, 4, 8]),
    }
)


@settings(max_examples=12)
@given(
    config=_SAMPLING,
    eagerness=st.sampled_from([0.0, 4.0, 7.0]),
    longest=st.integers(1, 30),
    system=st.integers(0, 15),
    window=st.none() | st.integers(2, 12),
    graphs=st.sampled_from("01"),
    seed=st.integers(0, 99),
)
def test_any_settings_draw_stocks_tokens(train_both, config, eagerness, longest, system, window, graphs, seed):
    config |= {"generation_kwargs": {"sequence_bias": [[[EOS], eagerness]]}}
    model = {"family": "mistral", "model": {"sliding_window": window}}
    scenario = sampled(config, prompt_lengths=(1, longest), system_prompt=system, seed=seed, **model)
    patched, stock = train_both(NEW, scenario, PATCHER_GRAPHS=graphs)
    assert_same_run(patched, stock)
    assert "shared prefill" in parts(patched)
    assert START in parts(patched) or system < 10 or config["num_generations"] == 8


@given(
    window=st.none() | st.integers(2, 40),
    prompt=st.integers(2, 50),
    stretches=st.lists(st.integers(1, 40), min_size=1, max_size=4),
)
def test_the_static_cache_shows_transformers_own_keys(window, prompt, stretches):
    """The rows change between stretches. The first row is padded."""
    from transformers import DynamicCache, MistralConfig

    from replacements._generation.cache import StaticCache

    ours, theirs = (DynamicCache(config=MistralConfig(num_hidden_layers=1, sliding_window=window)) for _ in range(2))
    generator, attended = torch.Generator().manual_seed(0), torch.ones(3, prompt, dtype=torch.long)
    attended[0, : prompt // 2] = 0
    prefill = torch.randn(2, 3, 2, prompt, 4, generator=generator)
    for cache in (ours, theirs):
        cache.update(*prefill, 0)
    for steps in stretches:
        static = StaticCache(ours, attended, steps, 16, None)
        with static.installed():
            for _ in range(steps):
                new, attended = torch.randn(2, 3, 2, 1, 4, generator=generator), pad(attended, (0, 1), value=1)
                with static.step() as mask:
                    pairs = list(zip(ours.update(*new, 0), theirs.update(*new, 0), strict=True))
                static.count_step()
                assert ours.get_seq_length() == theirs.get_seq_length()
                for (actual, expected), row in itertools.product(pairs, range(3)):
                    seen = attended[row, -expected.size(2) :].bool()
                    assert torch.equal(actual[row, :, mask[row, 0, 0] == 0], expected[row, :, seen])
                    assert actual.size(2) % 16 == 0
        static.settle()
        order = torch.tensor([2, 0, 0])
        attended = attended[order]
        for cache in (ours, theirs):
            cache.reorder_cache(order)
        assert torch.equal(ours.layers[0].keys, theirs.layers[0].keys)


@pytest.mark.parametrize("shape", [(0,), (), (3, 1), (2, 5)], ids=["an idle expert", "a vector", "decoding", "a block"])
def test_a_weight_that_was_cast_once_takes_any_input(shape):
    from replacements._generation.weights import cast_once

    torch.manual_seed(0)
    layer, states = torch.nn.Linear(256, 320), torch.randn(*shape, 512)[..., ::2]
    expected = torch.nn.functional.linear(states.double(), layer.weight.double(), layer.bias.double())
    with torch.no_grad(), torch.autocast("cpu"), cast_once([layer], torch.device("cpu"), 3, 0):
        actual = layer(states)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.double(), expected, atol=0.03, rtol=0)
