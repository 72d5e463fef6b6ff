"""The prefix tree, and both routes of attention over it, against each row alone in float64."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replacements._layouts import flash
from replacements._layouts.batched import BatchedAttention, _cpu_kernel_takes_groups, fused_attention
from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import PrefixTree, TreeSize
from replacements._layouts.visibility import Visibility, from_mask_function
from replacements._step_aside import StepAside
from tests.support.comparing import relative_error
from tests.support.flash import flash_on_a_cpu
from tests.support.models import DEVICE

_TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)
_ROWS = st.lists(
    st.tuples(st.sampled_from([(), (7,) * 20]), _TOKENS).map(lambda it: sum(it, ())), min_size=1, max_size=8
)
# Lengths on both sides of each size at which the batched route changes its plan.
_LENGTHS = st.sampled_from([1, 2, 30, 70, 300, 600])
_GROUPS = st.lists(st.tuples(_LENGTHS, st.lists(_LENGTHS, min_size=1, max_size=3)), min_size=1, max_size=2)
_VISIBILITIES = st.sampled_from([{}, {}, {"window": 1}, {"window": 9}, {"window": 520}, {"chunk": 7}, {"chunk": 550}])


@given(rows=_ROWS, share=st.booleans())
def test_every_token_sees_its_own_row_and_nothing_else(rows, share):
    tree, size = PrefixTree(rows, share=share), TreeSize()
    seen = [
        tuple(tree.tokens[index] for index in segment.keys[: end + 1])
        for segment in tree.segments
        for end in range(segment.prefix_length, len(segment.keys))
    ]
    assert tree.model_inputs("cpu")["position_ids"].tolist() == [[len(context) - 1 for context in seen]]
    prefixes = [[row[: end + 1] for end in range(len(row))] for row in rows]
    assert [[seen[index] for index in tree.paths[number]] for number in range(len(rows))] == prefixes
    for row in rows:
        size.add(row)
    assert size.tokens == len({prefix for row in prefixes for prefix in row})
    assert len(tree.tokens) == (size.tokens if share else sum(map(len, rows)))


def tree_of(groups):
    rows = [
        (number,) * prompt + (10 + member,) * length
        for number, (prompt, lengths) in enumerate(groups)
        for member, length in enumerate(lengths)
    ]
    return PrefixTree(rows, share=True)


def each_row_alone(tree, window, chunk, query, key, value):
    output = torch.zeros_like(query, dtype=torch.float64)
    for path in map(torch.tensor, tree.paths.values()):
        at = torch.arange(len(path), device=query.device)
        hidden = (at > at[:, None]) | (at <= at[:, None] - (window or len(at)))
        hidden |= at // (chunk or len(at)) != at[:, None] // (chunk or len(at))
        keys, values = (each[path].double().repeat_interleave(2, 1) for each in (key, value))
        scores = 0.7 * torch.einsum("qhd,khd->hqk", query[path].double(), keys)
        attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values)
        output = output.index_put((path,), attended)
    return output


def batched(tree, visibility, *tensors, needs_mask=False):
    kernel = functools.partial(fused_attention, dropout=0.0, scale=0.7)
    return BatchedAttention(tree, visibility, tensors[0], needs_mask=needs_mask)(*tensors, kernel)


def in_one_launch(tree, visibility, *tensors):
    rounded = [each if each.is_cpu else each.half() for each in tensors]
    return flash.FlashAttention(tree, visibility, tensors[0].device)(*rounded, dropout=0.0, scale=0.7).float()


def random_heads(tree):
    torch.manual_seed(0)
    return [torch.randn(len(tree.tokens), heads, 8).to(DEVICE).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize("route", [batched, functools.partial(batched, needs_mask=True), in_one_launch])
@settings(max_examples=25)
@given(groups=_GROUPS, visible=_VISIBILITIES)
def test_values_and_gradients_are_those_of_each_row_alone(route, groups, visible):
    tree, visibility = tree_of(groups), Visibility(**visible)
    tensors = random_heads(tree)
    upstream = torch.randn_like(tensors[0])
    with flash_on_a_cpu():
        outputs = route(tree, visibility, *tensors), each_row_alone(tree, *visibility, *tensors)
        actual, expected = (
            torch.cat([each.flatten() for each in (output, *torch.autograd.grad(output, tensors, upstream))])
            for output in outputs
        )
    assert relative_error(actual, expected) < (1e-5 if DEVICE == "cpu" or route is not in_one_launch else 5e-3)


def test_no_mask_is_dense_on_a_cpu_and_the_gathered_keys_are_about_stocks():
    tree = tree_of([(3000, [2000, 2000, 1900, 1800])])
    tensors, saved = [each.cpu() for each in random_heads(tree)], {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        batched(tree, Visibility(), *tensors)
    key_heads = 2 if _cpu_kernel_takes_groups() else 4
    padded_rows = 4 * 5000 * (4 + 2 * key_heads + 4) * 8 * 4  # Stock's queries, keys, values and outputs, in bytes.
    assert sum(saved.values()) < padded_rows


def test_a_shared_tokens_gradient_is_summed_in_float32():
    states = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    Gather(torch.zeros(1024, dtype=torch.long).numpy(), 2, states.device)(states).sum().backward()
    assert states.grad.tolist() == [[1024], [0]]  # bfloat16 stops counting at 256.


@pytest.mark.parametrize("fault", [None, "upper left", "no window", "missing"])
def test_the_flash_kernel_serves_only_if_it_passes_its_self_check(fault):
    tensors = [torch.zeros(3, heads, 16) for heads in (4, 2, 2)]
    kernel = contextlib.nullcontext() if fault == "missing" else flash_on_a_cpu(fault)
    flash._agrees.cache_clear()
    with mock.patch.object(flash, "_has_kernel", return_value=True), kernel, torch.no_grad():
        with mock.patch.object(flash._status, "fall_back") as warn:
            assert flash.serves(*tensors, 0.0) == (fault is None) != warn.called
        assert not flash.serves(*(each[..., :12] for each in tensors), 0.0)


def test_a_window_is_told_from_chunks_and_from_any_other_mask():
    from transformers import masking_utils as masks

    def read(function):
        return from_mask_function(function, 6, torch.device("cpu"))

    assert read(masks.sliding_window_causal_mask_function(6)) == Visibility(window=6)
    assert read(masks.chunked_causal_mask_function(6, torch.zeros(1, dtype=torch.long))) == Visibility(chunk=6)
    for other in (masks.sliding_window_overlay(6), masks.sliding_window_causal_mask_function(7)):
        with pytest.raises(StepAside, match="neither causal nor a window"):
            read(other)
