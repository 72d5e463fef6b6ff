"""The planner of balancing on its own: all ranks' rows in, a rank and a round for each out."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import simulated_ranks
from replacements._balancing import items, offers, planner
from replacements._balancing.batches import Layout
from replacements._balancing.planner import Cluster, Items
from replacements._scoring import schedule
from replacements._scoring.schedule import Budget, Policy, Row
from replacements._step_aside import StepAside

SHARED = Policy("shared", gradient=True, call_cost=0)


def rows_of(groups, system=0):
    """Each group is a prompt's length, its completions' lengths, and whether it trains. Only prompts are shared."""
    rows = []
    for name, (prompt, completions, trains) in enumerate(groups, start=1):
        start = (0,) * system + (name,) * prompt
        for length in completions:
            rows.append(Row(len(rows), start + (1000 + len(rows),) * length, len(start), (), trains))
    return rows


def assigned(rows, ranks, policy=SHARED, memory=math.inf, rounds=8, system=0, attention=0.0, **others):
    common = system * (policy.layout == "shared")
    cluster = Cluster(ranks, policy, False, False, Budget(memory=memory), rounds, (common, 0))._replace(**others)
    found = planner.assign(items.items_of(rows, 1, policy, items.Rates(attention, row=0)), cluster)
    if found is None:
        return None, []
    places = list(zip(found.round.tolist(), found.rank.tolist(), strict=True))
    calls = [
        [[row for row, at in zip(rows, places, strict=True) if at == (number, rank)] for rank in range(ranks)]
        for number in range(len(found.gradients))
    ]
    return found, calls


def tokens_in(rows, layout):
    if layout == "shared":
        return len({row.tokens[: end + 1] for row in rows for end in range(len(row.tokens))})
    lengths = [len(row.tokens) for row in rows]
    return sum(lengths) if layout == "packed" else len(rows) * max(lengths, default=0)


_GROUPS = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=6), st.booleans()),
    min_size=1,
    max_size=8,
)
_POLICIES = st.builds(
    lambda *fields, lockstep: Policy(*fields, lockstep=lockstep),
    st.sampled_from(["padded", "packed", "shared"]),
    st.booleans(),
    st.sampled_from([0, 25]),
    lockstep=st.booleans(),
)


@settings(max_examples=200)
@given(_GROUPS, st.integers(2, 5), _POLICIES, st.sampled_from([1, 60, 150, math.inf]), st.sampled_from([0, 7]))
def test_every_row_runs_once_within_the_budget_and_in_the_time_promised(groups, ranks, policy, memory, system):
    rows = rows_of(groups, system)
    found, rounds = assigned(rows, ranks, policy, memory, len(rows), system)
    assert sorted(row.number for calls in rounds for call in calls for row in call) == list(range(len(rows)))
    assert found.gradients == sorted(found.gradients)
    assert found.gradients[-1] == policy.gradient
    times = np.zeros((len(rounds), ranks))
    for number, rank in itertools.product(range(len(rounds)), range(ranks)):
        call, gradient = rounds[number][rank], found.gradients[number]
        assert len(call) < 2 or tokens_in(call, policy.layout) <= memory
        assert gradient or not (policy.gradient and any(row.trains for row in call))
        times[number, rank] = (tokens_in(call, policy.layout) + policy.call_cost) * (3 if gradient else 1)
    assert found.time == (times.max(1).sum() if policy.lockstep else times.sum(0).max())


@given(st.lists(st.integers(1, 100), min_size=1, max_size=7), st.integers(2, 3))
def test_rows_that_share_nothing_are_within_grahams_bound_of_the_best(lengths, ranks):
    found, _ = assigned(rows_of([(1, lengths, True)]), ranks, Policy("packed", True, 0))
    ways = itertools.product(range(ranks), repeat=len(lengths))
    best = min(np.bincount(way, np.add(lengths, 1)).max() for way in ways)
    assert found.time / 3 <= best * (4 / 3 - 1 / (3 * ranks)) + 1e-9


@given(_GROUPS, st.integers(2, 4), st.randoms(use_true_random=False))
def test_the_answer_depends_on_nothing_but_the_numbers(groups, ranks, rng):
    described = items.items_of(rows_of(groups), 1, SHARED, items.Rates(0.01))
    cluster = Cluster(ranks, SHARED, True, True, Budget(memory=80), 50)
    before = [each.copy() for each in described]
    first = planner.assign(described, cluster)
    np.random.seed(rng.randrange(99))
    second = planner.assign(described, cluster)
    assert all(map(np.array_equal, first, second))
    assert all(map(np.array_equal, before, described))


def test_a_group_stays_whole_where_its_prompt_is_the_work_and_is_split_where_its_completions_are():
    _, (calls,) = assigned(rows_of([(500, [10] * 4, True)] * 4), 2)
    assert [len({row.prompt for row in call}) for call in calls] == [2, 2]
    _, (calls,) = assigned(rows_of([(5, [400] * 4, True), (5, [20] * 4, True)]), 2)
    assert [sorted(len(row.tokens) for row in call) for call in calls] == [[25, 25, 405, 405]] * 2


def test_attention_counts():
    rows = rows_of([(1, [999], True), (1, [99] * 14, True)])
    sizes = [sorted(map(len, assigned(rows, 2, attention=each)[1][0])) for each in (0, 0.002)]
    assert sizes == [[3, 12], [1, 14]]


def test_rows_of_like_length_share_a_round():
    rows = rows_of([(1, [length], True) for length in (99, 9, 9, 99, 49, 49)])
    found, rounds = assigned(rows, 2, memory=1, rounds=3, joint_backward=True)
    assert [[len(row.tokens) for (row,) in calls] for calls in rounds] == [[100, 100], [50, 50], [10, 10]]
    assert found.time == 3 * 160


def test_nothing_is_found_where_the_rows_need_more_rounds_than_stock_has():
    assert assigned(rows_of([(1, [30] * 6, True)]), 2, memory=40, rounds=2)[0] is None


@dataclasses.dataclass
class Ranks:
    """Offers of one micro-batch from each rank, at 1,000 tokens a second."""

    groups: list
    policy: Policy = SHARED
    picture_bytes: int = 0
    fits: float = math.inf
    for_copies: float = math.inf
    overlaps: bool = False
    pixel_cost: float = 0

    def decide(self):
        rows, made = [row._replace(pictures=row.tokens[0], pixels=1) for row in rows_of(self.groups)], []
        for own in schedule.split(rows, 4):
            size, is_last = schedule.memory_of(own, self.policy), own[-1] is rows[-1]
            limits = (max(self.fits, size), self.for_copies) if is_last else (math.inf, math.inf)
            made.append(
                offers.Offer(
                    {},
                    Layout({}, {}, {}, [self.picture_bytes] * 4),
                    items.items_of(own, 1, self.policy, items.Rates(pixel=self.pixel_cost)),
                    items.shared_start(own, self.policy),
                    items.works_of([own], self.policy, 0),
                    offers.Memory(limits[0], math.inf, math.inf, size, size, 8, limits[1]),
                    Cluster(len(rows) // 4, self.policy, self.overlaps, False, Budget(), 1),
                    1000,
                )
            )
        return offers.decision_on(made, {}, 0, 1)


_UNEVEN = [(5, [400] * 4, True), (5, [20] * 4, True)]


@pytest.mark.parametrize(
    ("ranks", "moves"),
    [
        (Ranks(_UNEVEN), True),
        (Ranks([(5, [400] * 4, True), (5, [380] * 4, True)]), False),
        (Ranks([(5, [400] * 4, True), (5, [400] * 4, False)]), True),
        (Ranks([(900, [10] * 4, True), (900, [10] * 4, False)]), False),
        (Ranks(_UNEVEN, picture_bytes=10**7), True),
        (Ranks(_UNEVEN, picture_bytes=10**9), False),
        (Ranks(_UNEVEN, SHARED._replace(call_cost=2000), overlaps=True), False),
        (Ranks(_UNEVEN, fits=100), False),
        (Ranks(_UNEVEN, pixel_cost=500), False),
    ],
    ids=[
        "uneven",
        "even",
        "idle",
        "long prompts",
        "pictures",
        "huge pictures",
        "launch-bound",
        "a small rank",
        "a tower",
    ],
)
def test_rows_move_only_where_that_pays(ranks, moves):
    decision = ranks.decide()
    assert (decision.deal is not None) == (decision.time_saved > 0) == moves


def test_a_rank_without_room_for_the_copies_is_named():
    with pytest.raises(StepAside, match="rank 1 lacks the memory"):
        Ranks(_UNEVEN, picture_bytes=10**6, for_copies=10**6).decide()


def test_a_group_that_trl_spread_over_ranks_comes_together():
    deal = Ranks([(900, [5] * 6, True)] * 2 + [(900, [5] * 4, True)]).decide().deal
    assert [len(set(deal.hosts[rows])) for rows in (slice(0, 6), slice(6, 12), slice(12, 16))] == [1, 1, 1]


def test_pictures_are_known_by_their_content_and_not_by_a_ranks_number_for_them():
    rows = [Row(0, (first, 5, 6), 2, (), True, -first, 9, content) for first, content in [(-1, 70), (-2, 70), (-1, 71)]]
    same, also_same, other = Items.joined([items.items_of([row], 1, SHARED, items.Rates()) for row in rows]).prompt
    assert same == also_same != other


def test_rows_without_tokens_are_spread_too():
    rows = rows_of([(1, [50] * 8, True)]) + [Row(8 + at, (), 1, ()) for at in range(40)]
    cluster = Cluster(4, SHARED, False, False, Budget(), 1)
    found = planner.assign(items.items_of(rows, 1, SHARED, items.Rates()), cluster)
    assert np.bincount(found.rank).max() <= 16


@pytest.mark.parametrize("tied", [0.4, 0])
def test_on_many_ranks_the_busiest_is_near_the_mean(tied):
    rng = random.Random(0)
    factors = [rng.lognormvariate(0, 0.6) for _ in range(32)]
    groups = [(3, [int(rng.randint(12, 36) * it) + 1 for _ in range(8)], rng.random() >= tied) for it in factors]
    found, rounds = assigned(rows_of(groups), 32)
    works = np.array([[tokens_in(call, "shared") for call in calls] for calls in rounds])
    loads = np.where(found.gradients, 3, 1) @ works
    assert loads.max() <= 1.1 * loads.mean()


def test_the_simulation_reports_a_gain(capsys):
    simulated_ranks.main(["--ranks", "8", "--steps", "1"])
    for line in capsys.readouterr().out.splitlines()[-2:]:
        without, with_balancing = (float(cell.strip(" ×")) for cell in line.split("|")[3:5])
        assert with_balancing > 1.3 * without
