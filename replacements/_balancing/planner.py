"""All ranks' rows in, a rank and a round for each out. No model, tensor or process group is in sight.

In a round, each rank makes one model call. The rows are packed into calls of equal cost, by longest processing time
first, and calls of like cost share a round. Every rank runs this on the same numbers, and gets the same answer.

Time is counted in tokens that run without a gradient.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replacements._scoring import schedule
from replacements._scoring.schedule import TRAINING_COST, Budget, Policy

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

TOKENS, _WORK = 0, slice(2)
"""Columns of `Items.shared` and `Items.own`. The second's add up to the work."""

# A group is cut into pieces of at most this share of a mean call. Large pieces repeat few prompts, small ones fill
# the calls evenly, and each size is tried.
_PIECE_SIZES = (2, 1, 1 / 2, 1 / 4, 1e-9)
_MORE_ROUNDS = 1.15
# The costs are estimates, so rows move only to save this share. With sharded weights, calls also cost traffic.
_WORTHWHILE_SAVING, _WORTHWHILE_SAVING_IN_LOCKSTEP = 0.05, 0.1


class Items(NamedTuple):
    """What can move: rows, or whole micro-batches. Each field has an entry for each item."""

    prompt: Integers
    """Equal for items that have `shared` in common."""
    shared: Integers
    """[tokens, further work, pixels] that a call runs once for all its items with this prompt.

    Further work is attention's, a vision tower's and the loss's.
    """
    own: Integers
    rows: Integers
    width: Integers
    """The tokens of its longest row."""
    unshared: Integers
    """The tokens of all its rows."""
    trains: NDArray[np.bool_]

    @classmethod
    def joined(cls, parts: Sequence["Items"]) -> "Items":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: NDArray[np.bool_]) -> "Items":
        items = Items._make(np.compress(chosen, each, 0) for each in self)
        return items._replace(prompt=np.unique(items.prompt, return_inverse=True)[1])


class Cluster(NamedTuple):
    ranks: int
    policy: Policy
    host_overlaps: bool
    """As on an accelerator, a call takes the longer of the host's time and its arithmetic, and not their sum."""
    joint_backward: bool
    budget: Budget
    """For a call with several items."""
    most_rounds: int
    common_prefix: tuple[int, int] = (0, 0)
    """The tokens and further work at the start of every prompt. They are part of each item's `shared`."""

    def time_of(self, work: NDArray[Any], gradient: bool) -> Floats:
        host = self.policy.call_cost
        time: Floats = (np.maximum(work, host) if self.host_overlaps else work + host) * TRAINING_COST**gradient
        return time


class Assignment(NamedTuple):
    rank: Integers
    round: Integers
    """These two are for each item."""
    gradients: list[bool]
    """Whether each round trains. Those that do not come first."""
    time: float


class _Calls(NamedTuple):
    of_item: Integers
    times: Floats
    fit: bool
    time: float
    """That of all rounds, if each waits for its slowest rank."""


def time_at_home(chunks: Sequence[Integers], cluster: Cluster) -> float:
    """For each chunk of each rank, `chunks` has the work of the rows that train, of the others, and of all at once."""
    policy, count = cluster.policy, max(map(len, chunks))
    works = np.stack([np.pad(each, ((0, count - len(each)), (0, 0))) for each in chunks])
    if not policy.gradient and not policy.lockstep:
        return float((cluster.time_of(works[..., 2], False) * (works[..., 2] > 0)).sum(1).max())
    trained, idle, together = np.moveaxis(works.max(0, keepdims=True) if policy.lockstep else works, 2, 0)
    apart = cluster.time_of(trained, True) + cluster.time_of(idle, False)
    # TRL's loss gathers its metrics, so the ranks meet in every chunk.
    return float(np.minimum(apart, cluster.time_of(together, policy.gradient)).max(0).sum())


def time_to_beat(at_home: float, moving: float, cluster: Cluster) -> float:
    return at_home * (1 - (_WORTHWHILE_SAVING_IN_LOCKSTEP if cluster.policy.lockstep else _WORTHWHILE_SAVING)) - moving


def assign(items: Items, cluster: Cluster, to_beat: float = math.inf) -> Assignment | None:
    """None if nothing was found that fits, and takes less than `to_beat`."""
    policy, ranks = cluster.policy, cluster.ranks
    common = np.array([*cluster.common_prefix, 0])
    items = items._replace(shared=np.maximum(items.shared - common, 0))
    trains = items.trains & policy.gradient
    if policy.gradient and (TRAINING_COST - 1) * _totals(items.where(~trains))[_WORK].sum() < ranks * policy.call_cost:
        trains = np.ones_like(trains)  # The idle rows are not worth a round of their own.
    # A step needs a backward pass even if no row trains.
    kinds = [(False, ~trains)] * (not trains.all()) + [(True, trains)] * policy.gradient
    parts = [items.where(chosen) for _, chosen in kinds]
    even = (cluster.time_of(_totals(it)[_WORK].sum() / ranks, kind[0]) for kind, it in zip(kinds, parts, strict=True))
    if sum(even) >= to_beat:
        return None

    rank, round_, gradients = np.zeros_like(items.rows), np.zeros_like(items.rows), list[bool]()
    loads = np.zeros(ranks)
    for (gradient, chosen), part in zip(kinds, parts, strict=True):
        if (calls := _best_calls(part, cluster, gradient)) is None:
            return None
        rank_of_call, round_of_call = np.zeros((2, len(calls.times)), np.int64)
        for numbers in np.argsort(-calls.times, kind="stable").reshape(-1, ranks):
            least_loaded_first = np.argsort(loads, kind="stable")
            rank_of_call[numbers], round_of_call[numbers] = least_loaded_first, len(gradients)
            loads[least_loaded_first] += calls.times[numbers]
            if policy.lockstep or (gradient and cluster.joint_backward):
                loads[:] = loads.max()
            gradients.append(gradient)
        rank[chosen], round_[chosen] = rank_of_call[calls.of_item], round_of_call[calls.of_item]
    return Assignment(rank, round_, gradients, float(loads.max())) if loads.max() < to_beat else None


def _totals(items: Items) -> Integers:
    """Of one call with all the items."""
    totals: Integers = items.own.sum(0) + items.shared[np.unique(items.prompt, return_index=True)[1]].sum(0)
    return totals


def _best_calls(items: Items, cluster: Cluster, gradient: bool) -> _Calls | None:
    """In about the fewest rounds whose calls fit."""
    if not len(items.rows):
        return _measured(items, items.rows, cluster.ranks, cluster, gradient)
    largest_item = (items.own + items.shared)[:, TOKENS].max()
    tokens = _totals(items)[TOKENS] / max(cluster.budget.memory, largest_item, 1)
    rounds, best = min(max(math.ceil(tokens / cluster.ranks), 1), cluster.most_rounds), None
    while True:
        count, earlier = rounds * cluster.ranks, best
        tried = [_measured(items, each, count, cluster, gradient) for each in _packings(items, count, cluster.policy)]
        fitting = (each for each in (earlier, *tried) if each and each.fit)
        best = min(fitting, key=lambda calls: calls.time, default=None)
        # If the fastest did not fit, it may in the next try.
        if earlier or min(tried, key=lambda calls: calls.time).fit or rounds == cluster.most_rounds:
            return best
        rounds = min(math.ceil(rounds * _MORE_ROUNDS), cluster.most_rounds)


def _measured(items: Items, calls: Integers, count: int, cluster: Cluster, gradient: bool) -> _Calls:
    """`calls` has each item's."""

    def summed(values: Integers, chosen: Integers | slice = slice(None)) -> NDArray[Any]:
        return np.bincount(calls[chosen], values[chosen], count)

    policy, budget, sizes = cluster.policy, cluster.budget, np.bincount(calls, minlength=count)
    once = np.unique(items.prompt * count + calls, return_index=True)[1]
    distinct, further, pixels = (
        summed(items.own[:, at]) + summed(items.shared[:, at], once) + common * (sizes > 0)
        for at, common in enumerate((*cluster.common_prefix, 0))
    )
    widths = np.zeros(count, np.int64)
    np.maximum.at(widths, calls, items.width)
    padded = summed(items.rows) * (widths + -widths % policy.width_multiple)
    times = cluster.time_of(schedule.work_of(distinct, padded, policy) + further, gradient)
    memory = schedule.memory_in_tokens(padded if policy.pads else distinct, summed(items.unshared))
    fit = ((memory <= budget.memory) & (pixels <= budget.pixels)) | (sizes == 1)
    return _Calls(calls, times, bool(fit.all()), math.fsum(np.sort(times)[:: -cluster.ranks]))


def _packings(items: Items, count: int, policy: Policy) -> Iterator[Integers]:
    """Ways to put the items into `count` calls."""
    group, own, shared = items.prompt, items.own[:, _WORK].sum(1), items.shared[:, _WORK].sum(1)
    sizes, totals = np.bincount(group), np.bincount(group, own)
    by_group = np.lexsort((-own, group, -(totals / sizes)[group]))
    starts = np.flatnonzero(np.diff(group[by_group], prepend=-1))
    place = np.empty_like(group)  # Within its group, the longest first.
    place[by_group] = np.arange(len(group)) - np.repeat(starts, sizes[group[by_group[starts]]])
    works = totals + np.bincount(group, shared * (place == 0))

    tried = set()
    for size in _PIECE_SIZES:
        pieces = np.ceil(works * count / (size * max(works.sum(), 1))).clip(1, sizes).astype(np.int64)
        if pieces.sum() not in tried:
            tried.add(pieces.sum())
            turn, own_pieces = place % (2 * pieces[group]), pieces[group]
            back_and_forth = np.minimum(turn, 2 * own_pieces - 1 - turn)  # So that a group's pieces are alike.
            piece = (np.cumsum(pieces) - pieces)[group] + back_and_forth
            yield _longest_first(np.bincount(piece, own + shared * (place < own_pieces)), count)[piece]
    yield _cut_evenly(by_group, own + shared * (place == 0), count)
    if policy.pads:
        yield _cut_evenly(np.argsort(-items.width, kind="stable"), items.width * items.rows, count)


def _longest_first(works: NDArray[Any], count: int) -> Integers:
    """Each piece goes to the call with the least so far."""
    order, loads, chosen = np.argsort(-works, kind="stable"), [(0.0, call) for call in range(count)], []
    for work in works[order].tolist():
        load, call = loads[0]
        heapq.heapreplace(loads, (load + work, call))
        chosen.append(call)
    calls = np.empty_like(order)
    calls[order] = chosen
    return calls


def _cut_evenly(order: Integers, works: Integers, count: int) -> Integers:
    """Neighbours in `order` stay together."""
    middles = 2 * np.cumsum(works[order]) - works[order]
    calls = np.empty_like(order)
    calls[order] = middles * count // (2 * works.sum() + 1)
    return calls
