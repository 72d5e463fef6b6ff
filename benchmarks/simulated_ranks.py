"""What balancing gains on many ranks, with the real scheduler and planner, and simulated model calls.

Run as `python -m benchmarks.simulated_ranks`. The costs are those that we estimate for a 7B model on an H100.
"""

import argparse
import math
import pickle
import time

import numpy as np

from benchmarks import measure
from replacements._balancing import items, offers, planner
from replacements._balancing.batches import Layout
from replacements._scoring import schedule
from replacements._scoring.schedule import TRAINING_COST, Budget, Policy, Row

_CALL_COST, _ATTENTION, _TOKENS_PER_SECOND = 1300, 2.4e-5, 20_000  # The last without a gradient.
_BUDGET = Budget(16_384, 16_384, 8192)
_GROUP, _PROMPT, _LONGEST = 8, 200, 8192
_ROW = Layout({}, {"all fields": (_PROMPT + _LONGEST,)}, {"all fields": 24}, [])


def rows_of_a_rank(rng, count, tied):
    """In TRL's order: by length. Each group's lengths, of 1,000 to 3,000 tokens, are scaled by a factor of its own."""
    drawn = []
    for _ in range(count // _GROUP):
        prompt, factor, trains = (int(rng.integers(10**9)),) * _PROMPT, rng.lognormal(0, 0.6), rng.random() >= tied
        lengths = (rng.uniform(1000, 3000, _GROUP) * factor).clip(1, _LONGEST).astype(int).tolist()
        drawn += [(prompt + (number,) * length, trains) for number, length in enumerate(lengths)]
    drawn.sort(key=lambda each: len(each[0]))
    return [Row(number, tokens, _PROMPT, (), trains) for number, (tokens, trains) in enumerate(drawn)]


def chunks_at_home(ranks, policy, size):
    """Each rank's. In training they end at the same places: every vote on a merge is put to all the ranks."""
    ordered, agreed = [schedule.by_prompt(rows) if policy.gradient else rows for rows in ranks], []

    def chunks_of(rows, votes):
        def all_reduce_max(vote):
            votes.append(vote)
            return agreed[len(votes) - 1] if len(votes) <= len(agreed) else vote

        return schedule.rows_of(
            schedule.chunks(schedule.split(rows, size), policy, _BUDGET, all_reduce_max), rows, size
        )

    for merge in range(len(ranks[0]) // size - 1 if policy.gradient else 0):
        ballots = [[] for _ in ranks]
        for rows, votes in zip(ordered, ballots, strict=True):
            chunks_of(rows[: (merge + 2) * size], votes)
        agreed.append(np.max([votes[merge] for votes in ballots], 0).tolist())
    return [chunks_of(rows, []) for rows in ordered]


def offer_of(rows, chunks, policy, size, ranks):
    micro_batches = schedule.split(rows, size)
    largest = (max(schedule.memory_of(each, policy) for each in it) for it in (micro_batches, chunks))
    return offers.Offer(
        {},
        _ROW._replace(picture_bytes=[0] * len(rows)),
        items.items_of(rows, 1, policy, items.Rates(_ATTENTION, row=7)),
        items.shared_start(rows, policy),
        items.works_of(chunks, policy, _ATTENTION),
        offers.Memory(math.inf, _BUDGET.tokens, _BUDGET.saturation, *largest, 0, math.inf),
        planner.Cluster(ranks, policy, True, policy.lockstep, Budget(), len(micro_batches)),
        _TOKENS_PER_SECOND,
    )


def stock_time(ranks, size, gradient):
    """Padded micro-batches, of which every row trains. In training the ranks meet after each."""
    widths = np.array([[len(each[-1].tokens) for each in schedule.split(rows, size)] for rows in ranks])
    times = np.maximum(size * widths * (1 + _ATTENTION * widths / 2), _CALL_COST)
    return TRAINING_COST * times.max(0).sum() if gradient else times.sum(1).max()


def step(rng, count, size, accumulation, tied, *, sharded):
    """Stock's time, ours without and with balancing, and the seconds that the planner took."""
    ranks, totals = [rows_of_a_rank(rng, size * accumulation, tied) for _ in range(count)], np.zeros(4)
    for gradient in (True,) if tied else (False, True):
        policy = Policy("shared", gradient, _CALL_COST, lockstep=sharded)
        at_home = zip(ranks, chunks_at_home(ranks, policy, size), strict=True)
        gathered = [pickle.dumps(offer_of(*each, policy, size, count)) for each in at_home]
        start = time.perf_counter()
        decision = offers.decision_on(list(map(pickle.loads, gathered)), _ROW.shapes, _ATTENTION, 1)
        planning = time.perf_counter() - start
        balanced = decision.time_at_home - decision.time_saved + planning * _TOKENS_PER_SECOND
        totals += stock_time(ranks, size, gradient), decision.time_at_home, balanced, planning
    return totals


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulation", type=int, default=8)
    parser.add_argument("--sharded", action="store_true", help="as under FSDP2 or ZeRO-3, and not DDP")
    options = parser.parse_args(arguments)
    sizes = options.batch_size, options.accumulation
    if min(*sizes, options.steps, *options.ranks) < 1 or math.prod(sizes) % _GROUP:
        parser.error(f"every number must be positive, and a rank's rows a multiple of {_GROUP}")

    print(f"{measure.hardware('cpu')}\n")
    measure.print_header("ranks", "rewards", "without balancing", "with", "planning", "share of the step")
    for count in options.ranks:
        for name, tied in (("40% of groups tied", 0.4), ("a KL penalty", 0)):
            rng = np.random.default_rng(count)
            steps = [step(rng, count, *sizes, tied, sharded=options.sharded) for _ in range(options.steps)]
            stock, at_home, balanced, planning = np.mean(steps, 0)
            gains, share = (f"{stock / each:.2f}×" for each in (at_home, balanced)), planning * _TOKENS_PER_SECOND
            measure.print_row(str(count), name, *gains, f"{planning * 1000:.0f} ms", f"{share / balanced:.1%}")


if __name__ == "__main__":
    main()
