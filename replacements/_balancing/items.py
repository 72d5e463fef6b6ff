"""Describes one rank's rows to the planner, in a few numbers each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replacements._balancing.planner import Integers, Items
from replacements._layouts.prefix_tree import Tokens, common_prefix
from replacements._scoring import schedule
from replacements._scoring.schedule import Policy, Row


class Rates(NamedTuple):
    """Work beside a row's tokens, in tokens."""

    attention: float = 0
    """For each key that a token reads."""
    pixel: float = 0
    row: int = 1
    """Even a row without tokens has to travel, and its loss to run."""


def items_of(rows: Sequence[Row], size: int, policy: Policy, rates: Rates) -> Items:
    """`size` rows make an item."""
    described = [_item(each, policy, rates) for each in schedule.split(rows, size)]
    items = Items._make(np.array(field, np.int64) for field in zip(*described, strict=True))
    return items._replace(trains=items.trains != 0)


def works_of(chunks: Sequence[Sequence[Row]], policy: Policy, attention: float) -> Integers:
    """For `planner.time_at_home`. These figures favour staying.

    Unlike an item's, they count every token that rows share, and no picture: a frozen tower's encodings are kept.
    """

    def work(rows: Sequence[Row]) -> int:
        size = schedule.Size(policy, rows)
        return int(size.work + attention * size.keys)

    def of_chunk(rows: Sequence[Row]) -> tuple[int, int, int]:
        trained, together = [row for row in rows if row.trains], work(rows)
        if len(trained) == len(rows):
            return together, 0, together
        return work(trained), work([row for row in rows if not row.trains]), together

    return np.array([of_chunk(rows) for rows in chunks], np.int64)


def shared_start(rows: Sequence[Row], policy: Policy) -> Tokens:
    """The tokens with which all their prompts begin, if a call runs those once."""
    prompts = [row.prompt for row in rows if row.tokens]
    if policy.layout != "shared" or not prompts:
        return ()
    return prompts[0][: common_prefix(min(prompts), max(prompts))]


def attention_to(tokens: int, attention: float) -> int:
    return int(attention * tokens**2 / 2)


def _item(rows: Sequence[Row], policy: Policy, rates: Rates) -> tuple[object, ...]:
    start, size = shared_start(rows, policy), schedule.Size(policy, rows)
    pixels = rows[0].pixels if start and policy.shares_pictures else 0
    shared = np.array([len(start), attention_to(len(start), rates.attention) + int(rates.pixel * pixels), pixels])
    further = int(rates.attention * size.keys) + int(rates.pixel * size.pixels) + rates.row * len(rows)
    own = np.maximum(np.array([size.distinct, further, size.pixels]) - shared, 0)
    # A negative first token stands for the row's pictures, and means nothing on another rank.
    prompt = hash((start[1:], max((*start[:1], -1)), rows[0].fingerprint))
    return prompt, shared, own, size.rows, size.longest, size.unshared, any(row.trains for row in rows)
