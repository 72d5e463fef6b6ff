"""Every rank offers its rows to all others, in one gather. From the offers, each decides alike where the rows run."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from replacements._balancing import batches, items, planner
from replacements._balancing.batches import Fields, Layout, Shapes
from replacements._balancing.planner import Cluster, Integers, Items
from replacements._distributed.agreement import all_gather
from replacements._layouts.prefix_tree import Tokens, common_prefix
from replacements._model import costs
from replacements._scoring import pictures, schedule
from replacements._scoring.ladder import Ladder
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._scoring.schedule import Budget, Row
from replacements._step_aside import StepAside, require, step_aside_if

# What moving takes: a dozen all-to-alls, a loss that runs once more, and a slow network's bandwidth.
_SECONDS_TO_MOVE, _SECONDS_FOR_A_LOSS, _BYTES_PER_SECOND = 0.01, 0.002, 1e9
# A row that moves is copied for sending, on arrival, beside the filler, and for its call.
_COPIES = 4
_SHARE_FOR_COPIES = 1 / 4


class HomePlan(NamedTuple):
    """One rank's training, old-policy or reference pass, as it would run at home."""

    batch: Fields
    request: Request
    plan: Plan
    chunks: Sequence[Sequence[Row]]
    budget: Budget
    ladder: Ladder
    settings: dict[str, str]
    """What the scores and the loss depend on, beside the batch and the weights."""
    item_size: int = 1


class Memory(NamedTuple):
    """One rank's. All are in the tokens of a call, but for the last two."""

    fits: float
    allowed: float
    """For a merged call."""
    saturation: float
    micro_batch: float
    chunk: float
    """These two are its own largest."""
    pixels: float
    for_copies: float


class Offer(NamedTuple):
    settings: dict[str, str]
    layout: Layout
    items: Items
    start: Tokens
    chunks: Integers
    memory: Memory
    cluster: Cluster
    """As this rank sees it. The first rank's holds for all."""
    tokens_per_second: float


class Deal(NamedTuple):
    homes: Integers
    hosts: Integers
    rounds: Integers
    """These three are for every row of every rank."""
    gradients: list[bool]
    """Whether each round trains."""
    shapes: Shapes


class Decision(NamedTuple):
    deal: Deal | None
    """None if the rows stay."""
    time_at_home: int
    time_saved: int = 0


def decide(describe: Callable[[], HomePlan]) -> Decision:
    """A collective call. Raises StepAside on all ranks if `describe` does on any, or if no row may move."""
    try:
        own = describe()
        offer: Offer | str = _offer(own)
    except StepAside as reason:
        offer = str(reason)
    offers = _unanimous(all_gather(offer))
    shapes = batches.widest([each.layout for each in offers])
    step_aside_if(own.request.inspected.traits.depends_on_padding(batches.width_of(shapes)))
    return decision_on(offers, shapes, costs.attention_cost(own.request.inspected.model), own.item_size)


def decision_on(offers: list[Offer], shapes: Shapes, attention: float, item_size: int) -> Decision:
    first, all_items = offers[0], Items.joined([each.items for each in offers])
    starts = [each.start for each in offers if each.items.unshared.any()] or [()]
    common = common_prefix(min(starts), max(starts)) if min(starts)[:1] >= (0,) else 0  # Pictures are negative.
    cluster = first.cluster._replace(
        budget=_budget([each.memory for each in offers]), common_prefix=(common, items.attention_to(common, attention))
    )
    at_home = planner.time_at_home([each.chunks for each in offers], cluster)
    homes = np.repeat(np.arange(len(offers)), [len(each.layout.picture_bytes) for each in offers])
    sizes = np.concatenate([each.layout.picture_bytes for each in offers]) + first.layout.row_bytes(shapes)

    def moving(size: float) -> float:
        losses = _SECONDS_FOR_A_LOSS * cluster.most_rounds * cluster.policy.gradient
        return (_SECONDS_TO_MOVE + losses + size / _BYTES_PER_SECOND) * first.tokens_per_second

    sent = np.bincount(homes, sizes)
    found = planner.assign(all_items, cluster, planner.time_to_beat(at_home, moving(sent.max()), cluster))
    if found is None:
        return Decision(None, int(at_home))
    hosts, rounds = np.repeat(found.rank, item_size), np.repeat(found.round, item_size)
    traffic = np.maximum(sent, np.bincount(hosts, sizes, len(offers)))
    if found.time >= planner.time_to_beat(at_home, moving(traffic.max()), cluster):
        return Decision(None, int(at_home))
    largest = np.zeros(len(offers))
    np.maximum.at(largest, found.rank, _memory_of(all_items, cluster))
    for rank, each in enumerate(offers):
        has_room = largest[rank] <= each.memory.fits and _COPIES * traffic[rank] <= each.memory.for_copies
        require(has_room, f"rank {rank} lacks the memory for its share of the rows")
    saved = at_home - found.time - moving(traffic.max())
    return Decision(Deal(homes, hosts, rounds, found.gradients, shapes), int(at_home), int(saved))


def _offer(own: HomePlan) -> Offer:
    request, plan, policy = own.request, own.plan, own.plan.policy
    model, device, size = request.inspected.model, request.batch.input_ids.device, request.batch.batch_size
    step_aside_if(request.why_padding_counts)
    pictures.require_in_all_rows_or_none(plan.rows)
    layout, attention = batches.layout_of(own.batch), costs.attention_cost(model)
    speed = costs.tokens_per_second(model, device)
    rates = items.Rates(
        attention, costs.pixel_cost(model), max(int(policy.gradient * _SECONDS_FOR_A_LOSS * speed / size), 1)
    )
    # Where skipping is only a prediction, an idle row has to stay within reach of its backward pass.
    rows = [row._replace(trains=True) for row in plan.rows] if request.on_idle_gradient else plan.rows
    micro_batches, engine = schedule.split(plan.rows, size), request.inspected.engine
    settings = own.settings | {f"kind of the batch's {name}": kind for name, kind in layout.kinds.items()}
    settings |= {"batch size": str((size, len(rows))), "layout of rows": str((policy.layout, policy.has_rows))}
    return Offer(
        settings,
        layout,
        items.items_of(rows, own.item_size, policy, rates),
        items.shared_start(rows, policy),
        items.works_of(own.chunks, policy, attention),
        _own_memory(own, micro_batches),
        # No more backward passes than stock makes: DeepSpeed does not accumulate unless it was told to expect that.
        Cluster(
            dist.get_world_size(), policy, device.type != "cpu", engine.joint_backward, Budget(), len(micro_batches)
        ),
        speed * schedule.TRAINING_COST,
    )


def _own_memory(own: HomePlan, micro_batches: Sequence[Sequence[Row]]) -> Memory:
    policy, ladder, budget = own.plan.policy, own.ladder, own.budget if len(micro_batches) > 1 else Budget(tokens=1)
    micro_batch, chunk = (max(schedule.memory_of(rows, policy) for rows in it) for it in (micro_batches, own.chunks))
    return Memory(
        max(ladder.tokens_that_fit(micro_batch), micro_batch),
        budget.tokens,
        budget.saturation,
        micro_batch,
        chunk,
        max(sum(row.pixels for row in rows) for rows in micro_batches),
        min(ladder.free * _SHARE_FOR_COPIES, ladder.allowance),
    )


def _unanimous(offers: list[Offer | str]) -> list[Offer]:
    made = [each for each in offers if isinstance(each, Offer)]
    for rank, each in enumerate(offers):
        if isinstance(each, str):
            raise StepAside(each if offers.count(each) == len(offers) else f"{each} (on rank {rank})")
    for rank, each in enumerate(made):
        if differing := each.settings.items() ^ made[0].settings.items():
            raise StepAside(f"the {min(differing)[0]} differs between ranks 0 and {rank}")
    return made


def _budget(memories: list[Memory]) -> Budget:
    """Any call may go to any rank. On stock TRL, too, any rank might have had the largest micro-batch."""
    least, most = (Memory._make(map(each, zip(*memories, strict=True))) for each in (min, max))
    useful = max(least.saturation, most.chunk)
    return Budget(memory=min(least.fits, max(least.allowed, most.micro_batch), useful), pixels=most.pixels or math.inf)


def _memory_of(each: Items, cluster: Cluster) -> planner.Floats:
    """Of each item alone."""
    tokens = each.rows * each.width if cluster.policy.pads else (each.own + each.shared)[:, planner.TOKENS]
    memory: planner.Floats = schedule.memory_in_tokens(tokens, each.unshared)
    return memory
