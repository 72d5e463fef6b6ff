"""Seeded property tests: any sampling settings, and any sequence of writes to the cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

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


@given(window=st.none() | st.integers(2, 80), writes=st.lists(st.integers(0, 70), min_size=1, max_size=8))
def test_writing_in_place_gives_transformers_own_keys(window, writes):
    """A write of no tokens stands for a change of rows."""
    from transformers import DynamicCache, MistralConfig

    from replacements._generation.cache import written_in_place

    ours, theirs = (DynamicCache(config=MistralConfig(num_hidden_layers=1, sliding_window=window)) for _ in range(2))
    generator = torch.Generator().manual_seed(0)

    def write(length):
        keys, values = torch.randn(2, 3, 2, length, 4, generator=generator)
        assert all(map(torch.equal, ours.update(keys, values, 0), theirs.update(keys, values, 0)))
        assert ours.get_seq_length() == theirs.get_seq_length()

    write(5)
    with written_in_place(ours, None, 70):
        for length in writes:
            for cache in () if length else (ours, theirs):
                cache.reorder_cache(torch.tensor([2, 0, 0]))
            write(length or 1)
        assert ours.layers[0].keys._base.size(2) > ours.layers[0].keys.size(2) or sum(writes) >= 64


@pytest.mark.parametrize("shape", [(0,), (), (3, 1), (2, 5)], ids=["an idle expert", "a vector", "decoding", "a block"])
def test_a_weight_that_was_cast_once_takes_any_input(shape):
    from replacements._generation.weights import cast_once

    torch.manual_seed(0)
    layer, states = torch.nn.Linear(256, 320), torch.randn(*shape, 512)[..., ::2]
    expected = torch.nn.functional.linear(states.double(), layer.weight.double(), layer.bias.double())
    with torch.no_grad(), torch.autocast("cpu"), cast_once([layer], torch.device("cpu"), 0):
        actual = layer(states)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.double(), expected, atol=0.03, rtol=0)
