"""The choice of a rung, and tiles, without a model."""

import math

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from replacements._layouts.tiles import in_tiles, on_one_row
from replacements._model.modules import walking_quickly
from replacements._probes.memory import Footprint
from replacements._scoring.ladder import Ladder, Limits, Rung, peak_bytes, rungs


@st.composite
def ladders(draw):
    layers, state = draw(st.integers(1, 40)), draw(st.integers(16, 2**14))
    footprint = Footprint(True, layers, 0, state * draw(st.integers(8, 60)), state, draw(st.sampled_from([0, 10**7])))
    steps = rungs(layers, keeps_attention=draw(st.booleans()), tile=512, offloads=draw(st.booleans()))
    free = 2 ** draw(st.integers(20, 38))
    return Ladder(footprint, steps, free / 2, free, Limits())


_TOKENS = st.integers(1, 10**5)


def peak_of(ladder, tokens):
    return peak_bytes(ladder.footprint, ladder.rungs[ladder.place_for(tokens)], tokens)


@given(ladders(), _TOKENS)
def test_each_rung_takes_no_more_than_the_one_above(ladder, tokens):
    peaks = [peak_bytes(ladder.footprint, rung, tokens) for rung in ladder.rungs]
    assert peaks == sorted(peaks, reverse=True)


@given(ladders(), _TOKENS)
def test_a_call_keeps_all_that_fits_and_tiles_only_if_stocks_would_not_fit(ladder, tokens):
    place = ladder.place_for(tokens)
    rung, likely = ladder.rungs[place], peak_bytes(ladder.footprint, Rung(), tokens, working_layers=1.25)
    assert peak_of(ladder, tokens) <= ladder.room or not rung.spends
    assert all(peak_bytes(ladder.footprint, higher, tokens) > ladder.room for higher in ladder.rungs[:place])
    assert (rung.tile is not None) == (likely > ladder.free and tokens > 512)


@given(ladders(), _TOKENS, st.sampled_from([0, 2**20, 2**26, 2**32]))
def test_the_allowance_bounds_what_is_spent_above_the_lowest_rung(ladder, tokens, allowance):
    ladder = ladder._replace(allowance=allowance, micro_batch=tokens)
    lowest = ladder.rungs[-1] if tokens > 512 else Rung()
    assert peak_of(ladder, tokens) <= peak_bytes(ladder.footprint, lowest, tokens) + allowance
    assert ladder.most_tokens(Rung()) <= tokens or allowance


@given(ladders(), _TOKENS)
def test_running_out_of_memory_again_and_again_ends_on_the_lowest_rung(ladder, tokens):
    places = []
    while not places or ladder.limits.spend_less() or ladder.limits.go_lower():
        ladder.limits.largest = None
        places.append(ladder.place_for(tokens))
        ladder.take(places[-1], tokens)
    assert places == sorted(set(places))
    assert len(places) <= math.log2(ladder.footprint.layers) + 8
    assert ladder.rungs[places[-1]] == (ladder.rungs[-1] if tokens > 512 else Rung())


def _mlp(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 20), nn.Dropout(dropout), nn.SiLU(), nn.Linear(20, 6)).double()


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 9), st.sampled_from([None, False, True]))
def test_tiles_give_the_plain_values_and_gradients(rows, width, tile, reentrant):
    mlp = _mlp()
    states, upstream = torch.randn(2, rows, width, 6, dtype=torch.float64)
    inputs, tiled = [states.requires_grad_(), *mlp.parameters()], on_one_row(in_tiles(mlp, mlp.forward, tile))
    expected = [output := mlp(states), *torch.autograd.grad(output, inputs, upstream)]
    if reentrant is None:
        output = tiled(states)
    else:
        output = torch.utils.checkpoint.checkpoint(tiled, states, use_reentrant=reentrant)
    output.backward(upstream, retain_graph=True)
    output.backward(upstream)
    torch.testing.assert_close([output, *(each.grad / 2 for each in inputs)], expected)


def test_a_tiles_backward_pass_has_the_dropout_of_its_forward_pass():
    mlp = _mlp(dropout=0.5)

    def seeded(states):
        torch.manual_seed(1)
        return in_tiles(mlp, mlp.forward, 2)(states)

    assert torch.autograd.gradcheck(seeded, torch.randn(1, 5, 6, dtype=torch.float64, requires_grad=True))


def test_a_checkpoint_does_not_run_the_tiles_a_third_time():
    mlp, sizes = _mlp(), []
    tiled = in_tiles(mlp, lambda states: sizes.append(states.size(1)) or mlp(states), 4)
    states = torch.randn(1, 40, 6, dtype=torch.float64, requires_grad=True)
    torch.utils.checkpoint.checkpoint(tiled, states, use_reentrant=False).sum().backward()
    assert sizes == [4] * (10 + 1 + 10)


def test_a_parameters_hook_sees_the_tiles_gradient_once():
    mlp, seen = _mlp(), []
    mlp[0].weight.register_hook(seen.append)
    in_tiles(mlp, mlp.forward, 2)(torch.randn(1, 7, 6, dtype=torch.float64)).sum().backward()
    torch.testing.assert_close(seen, [mlp[0].weight.grad])


def test_the_quick_walk_is_torchs_and_is_taken_away_again():
    class Model(nn.Module):
        pass

    model, shared = Model(), nn.Linear(1, 1)
    model.first, model.absent, model.last = nn.Sequential(nn.Sequential(nn.ReLU(), shared), nn.Tanh()), None, shared
    model.register_module("none", None)
    expected = list(model.modules())
    with pytest.raises(KeyError), walking_quickly(Model):  # noqa: PT012
        assert Model.modules is not nn.Module.modules
        assert list(model.modules()) == expected
        raise KeyError
    assert Model.modules is nn.Module.modules
