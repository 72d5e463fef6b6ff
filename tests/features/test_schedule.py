"""The scheduler on its own: rows and a budget in, calls out."""

import math
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replacements._layouts.prefix_tree import TreeSize
from replacements._scoring import schedule
from replacements._scoring.schedule import Budget, Call, Policy, Row

SHARED = Policy("shared", gradient=True, call_cost=0)
_TOKENS = st.lists(st.integers(0, 2), max_size=5).map(tuple)


def rows_of(*rows):
    """Each is a prompt, a completion, and whether it trains."""
    return [
        Row(at, (*prompt, *rest), len(prompt), tuple(rest), trains) for at, (prompt, rest, trains) in enumerate(rows)
    ]


def group(prompt, completion, size=4, trains=True, name=0):
    return [((name,) * prompt, (100 + member,) * completion, trains) for member in range(size)]


def tokens_in(rows, layout):
    if layout == "shared":
        return len({row.tokens[: end + 1] for row in rows for end in range(len(row.tokens))})
    lengths = [len(row.tokens) for row in rows]
    return sum(lengths) if layout == "packed" else len(rows) * max(lengths)


@given(
    rows=st.lists(st.tuples(_TOKENS.filter(len), _TOKENS, st.booleans()), min_size=1, max_size=12),
    size=st.integers(1, 3),
    limit=st.integers(1, 40),
    kind=st.tuples(st.sampled_from(["padded", "packed", "shared"]), st.booleans(), st.sampled_from([0, 9])),
    invariant=st.booleans(),
)
def test_every_row_runs_once_and_no_merged_call_is_over_budget(rows, size, limit, kind, invariant):
    rows, policy = rows_of(*rows), Policy(*kind, batch_invariant=invariant)
    micro_batches = schedule.split(rows, size)
    chunks = schedule.chunks(micro_batches, policy, Budget(limit), list)
    assert [number for span, _ in chunks for number in span] == list(range(len(micro_batches)))
    for span, tokens in chunks:
        own = rows[span.start * size : span.stop * size]
        assert tokens == tokens_in(own, policy.layout)
        assert len(span) == 1 or (tokens <= limit and limit > 1)
        if span.stop < len(micro_batches) and limit > 1 and policy.layout != "padded":
            assert tokens_in([*own, *micro_batches[span.stop]], policy.layout) > limit
        calls = schedule.calls(own, policy, list)
        assert sorted(row for call in calls for row in call.rows) == own
        assert all(call.gradient == policy.gradient for call in calls for row in call.rows if row.trains)
        assert any(call.gradient for call in calls) == policy.gradient
        assert not invariant or all(len(call.rows) <= 1 for call in calls)


def lengths(rows, budget, all_reduce_max=list):
    return [len(span) for span, _ in schedule.chunks(schedule.split(rows_of(*rows), 1), SHARED, budget, all_reduce_max)]


def test_past_the_hosts_share_only_rows_that_reuse_a_prompt_are_merged():
    assert lengths(group(5, 100), Budget(saturation=250)) == [2, 2]
    assert lengths(group(500, 100) + group(500, 100, name=1), Budget(saturation=250)) == [4, 4]


def test_a_padded_call_takes_on_no_more_padding_than_a_call_costs():
    rows = rows_of(*group(5, 10, size=3), *group(5, 900, size=1), *group(5, 12, size=3))
    chunks = schedule.chunks(schedule.split(rows, 1), Policy("padded", True, call_cost=500), Budget(), list)
    assert [len(span) for span, _ in chunks] == [3, 1, 3]


def test_reused_tokens_count_towards_memory():
    assert lengths(group(800, 10), Budget(tokens=1000)) == [4]
    assert lengths(group(800, 10), Budget(memory=1000)) == [2, 2]


def test_a_chunk_ends_where_any_rank_is_full_and_goes_on_while_any_gains():
    assert lengths(group(5, 10), Budget(), lambda own: [True, own[1]]) == [1, 1, 1, 1]
    assert lengths(group(5, 100), Budget(saturation=1), lambda own: [own[0], True]) == [4]


def test_planning_is_linear_in_the_rows():
    def insertions(count):
        rows = [((0,) * 50 + (at,), (1,), True) for at in range(count)]
        with mock.patch.object(TreeSize, "add", autospec=True, side_effect=TreeSize.add) as add:
            lengths(rows, Budget(math.inf))
        return add.call_count

    assert insertions(400) <= 2 * 400


@pytest.mark.parametrize(("call_cost", "gradients"), [(0, [False, True]), (80, [False, True]), (100, [True])])
def test_a_call_for_idle_rows_has_to_pay_for_its_host_time(call_cost, gradients):
    rows = rows_of(*group(5, 10), *group(5, 10, trains=False, name=1))  # Skipping saves 2 × 45 tokens' forward passes.
    calls = schedule.calls(rows, SHARED._replace(call_cost=call_cost), list)
    assert [call.gradient for call in calls] == gradients


def test_rows_that_are_all_idle_get_a_backward_pass_only_if_one_is_expected():
    rows = rows_of(*group(5, 10, trains=False))
    assert schedule.calls(rows, SHARED, list) == [Call(rows, False), Call([], True)]
    assert schedule.calls(rows, SHARED._replace(call_cost=1e3, needs_backward=False), list) == [Call(rows, False)]


def test_in_lockstep_a_rank_makes_the_calls_of_the_others():
    rows, lockstep = rows_of(*group(5, 10)), SHARED._replace(lockstep=True)
    assert schedule.calls(rows, lockstep, lambda own: [45, 500, 500]) == [Call([], False), Call(rows, True)]
    assert schedule.calls([], lockstep._replace(gradient=False), list) == [Call([], False)]


@pytest.mark.parametrize(("shares", "expected"), [(True, [4]), (False, [1, 1, 1, 1])])
def test_a_picture_counts_once_only_if_the_tower_gets_it_once(shares, expected):
    rows = [row._replace(pictures=1, pixels=50) for row in rows_of(*group(5, 10))]
    policy = SHARED._replace(shares_pictures=shares)
    assert [
        len(span) for span, _ in schedule.chunks(schedule.split(rows, 1), policy, Budget(pixels=50), list)
    ] == expected


@pytest.mark.parametrize(
    ("prompt", "has_rows", "pays"), [(5, True, False), (2000, True, True), (5, False, True)], ids=str
)
def test_rows_are_regrouped_unless_that_adds_more_padding_than_it_saves(prompt, has_rows, pays):
    # As TRL batches them: each prompt's three short completions, and then all the long ones.
    short = [row for name in range(4) for row in group(prompt, 10, size=3, name=name)]
    rows = rows_of(*short, *[((name,) * prompt, (200,) * 900, True) for name in range(4)])
    assert schedule.regrouping_pays(rows, 4, SHARED._replace(has_rows=has_rows), Budget(1), list) == pays
