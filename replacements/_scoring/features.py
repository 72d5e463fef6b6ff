"""Decides which features are exact for a request, and reports each decision to the status.

`patcher._flags.NEEDS` is the table of which feature needs which.
"""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple, TypeVar

import torch

from patcher import _flags, _status
from replacements._distributed.agreement import agreed, on_every_rank
from replacements._model import checkpoints
from replacements._model.inspected import Inspected
from replacements._model.noise import TOKEN_TYPES
from replacements._model.own_head import OwnHead
from replacements._packing import probe
from replacements._packing.routes import Route
from replacements._scoring import budget, pictures, schedule
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Budget, Policy, Row
from replacements._step_aside import StepAside, refuse, why_not

_Choice = TypeVar("_Choice")
DROPOUT_NOTE = "dropout draws differ from TRL's, and have the same distribution"
_ROUTER = "under batch invariance a prompt runs in a call of its own, which the router's loss cannot count"
_HOLE = "the attention mask has padding inside a row"


class Plan(NamedTuple):
    rows: list[Row]
    policy: Policy
    route: Route | None
    """None if the rows are only padded."""
    keep_padding: bool
    """The padding must stay where TRL put it."""
    why_rows_stay: str | None
    """Why rows cannot leave their micro-batch, or be joined by another's."""
    may_avoid_cudnn: bool
    """In a padded call. A checkpoint that we cannot reach would recompute with another kernel."""
    towers: tuple[int, ...]
    """Those that get each distinct picture once, by their place in `Modules.all`."""
    sampled: list[Row]
    """Those that generation has scored. Among `rows` they have no tokens."""


def decide(feature: str, choose: Callable[[], _Choice], *notes: str) -> _Choice | None:
    """What `choose` returns, or None if the feature is switched off or steps aside."""
    try:
        require_enabled(feature)
        choice = choose()
    except StepAside as reason:
        _status.report_off(str(reason), feature)
        return None
    _status.report_on(feature, *notes)
    return choice


def require_enabled(feature: str) -> None:
    refuse(_status.SWITCHED_OFF if feature in _flags.current().disable else None)


def make_plan(request: Request) -> Plan:
    """Raises StepAside only if batch invariance or sequence parallelism was asked for, and cannot be given."""
    inspected, batch = request.inspected, request.batch
    traits, engine, device = inspected.traits, inspected.engine, batch.input_ids.device
    invariant, ranks = _flags.current().batch_invariant, request.group.size() if request.group else 1
    whole_rows, has_hole = _unpadded(batch)
    rows = whole_rows
    # Under batch invariance a row runs alone, and must take the same route in every batch.
    width = max(len(row.tokens) for row in rows) if invariant else batch.input_ids.size(1)
    pinned = request.why_padding_counts if request.padding_pins_rows or batch.extras.images else None
    batch_stays = pinned or why_padding_stays(inspected, width, device) or request.why_batch_stays
    towers: tuple[int, ...] = ()
    try:
        towers = pictures.towers_of(request)
    except StepAside as reason:
        batch_stays = batch_stays or str(reason)
    rows_stay = batch_stays or (_HOLE if has_hole else None)
    keep_padding = request.why_padding_counts or batch_stays
    stays_padded = keep_padding or rows_stay
    too_long = traits.depends_on_packed_index(width * (1 if invariant else batch.batch_size))
    no_tree = batch.extras.why_not_packed() or too_long
    if invariant:
        checkpoints.require_known(inspected.modules)
        refuse(stays_padded or no_tree or ("the model has dropout. Set it to 0" if inspected.has_dropout else None))

    def pack() -> Route:
        agreed(engine, lambda: refuse(stays_padded))  # First, so that every rank runs the same probes.
        reason = why_not(lambda: agreed(engine, lambda: refuse(no_tree)))
        given = batch.extras.token_types
        types = tuple(name for name in TOKEN_TYPES if reason and not on_every_rank(engine, name not in given))
        plain = invariant or ranks > 1
        found = probe.find_route(inspected, device, why_no_tree=reason, plain_tree_only=plain, token_types=types)
        if request.with_router_loss:
            probe.require_router_logits(inspected, device, found)
        return found

    def share() -> bool:
        if route is None:
            raise StepAside(_flags.needs("sharing"))
        refuse(_ROUTER if request.for_router and invariant else None)
        probe.require_sharing(inspected, device, route, through_cache=invariant)
        return True

    def skip() -> list[bool]:
        if isinstance(request.idle, str):
            raise StepAside(request.idle)
        refuse(batch_stays)
        return pictures.idle_rows(request, rows, request.idle)

    note = DROPOUT_NOTE if inspected.has_dropout else ""
    _report_head(inspected, "" if keep_padding else note)
    route = decide("packing", pack, f"each row is split over {ranks} ranks" if ranks > 1 else "", note)
    if ranks > 1 and route is None:
        raise StepAside(_status.status().features["packing"].reason)
    if route and route.reason:
        _status.report_on("packing", f"only for position-wise modules, since {route.reason}", note)
    shared = decide("sharing", share, f"route: {route.name}" if route else "", note)
    if not (route and route.on_tree):  # A padded call runs even a row without tokens.
        rows = pictures.told_apart([row._replace(tokens=row.tokens or (0,)) for row in rows], batch)
    elif not request.for_router:  # The router's loss counts even tokens that predict nothing.
        rows = [row._replace(tokens=row.tokens[:-1] if row.targets else ()) for row in rows]
    idle = decide("skipping", lambda: agreed(engine, skip)) if torch.is_grad_enabled() else None
    policy = Policy(
        "shared" if shared else "packed" if route else "padded",
        torch.is_grad_enabled(),
        budget.call_cost(inspected, device),
        request.needs_backward,
        lockstep=engine.joint_forward,
        batch_invariant=invariant,
        ranks_per_call=ranks,
        width_multiple=1 if route and route.on_tree else width if keep_padding else batch.width_multiple,
        has_rows=bool(route and route.has_rows),
        shares_pictures=bool(shared and towers),
    )
    rows = [row._replace(trains=not (idle and idle[row.number])) for row in rows]
    sampled = [] if stays_padded else _sampled(request, whole_rows, idle)
    for row in sampled:
        rows[row.number] = rows[row.number]._replace(tokens=(), targets=(), pixels=0)
    padded_sdpa = inspected.attention == "sdpa" and not (route and route.on_tree)
    own_shapes = padded_sdpa and on_every_rank(engine, not keep_padding)
    may_avoid_cudnn = own_shapes and probe.reaches_every_checkpoint(inspected, device)
    towers = towers if shared else ()
    return Plan(rows, policy, route, keep_padding is not None, rows_stay, may_avoid_cudnn, towers, sampled)


def plain_plan(request: Request) -> Plan:
    """One model call, on the batch as TRL has laid it out."""
    rows = [row._replace(tokens=row.tokens or (0,)) for row in _unpadded(request.batch)[0]]
    return Plan(rows, Policy("padded", torch.is_grad_enabled(), call_cost=0), None, True, None, False, (), [])


def _sampled(request: Request, rows: list[Row], idle: list[bool] | None) -> list[Row]:
    samples = request.samples
    if samples is None or samples.temperature != request.temperature or request.batch.support is not None:
        return []
    without_gradient = compress(rows, idle or []) if torch.is_grad_enabled() else rows
    found = [row for row in without_gradient if samples.source_of(row) is not None]
    return [] if found and samples.are_stale() else found


def merging_budget(request: Request, plan: Plan, reserve: Callable[[], budget.Reserve]) -> Budget:
    """Raises StepAside if the request's micro-batches cannot share a model call."""
    inspected, batch = request.inspected, request.batch
    require_enabled("merging")
    inspected.chunked_head()
    agreed(inspected.engine, lambda: refuse(plan.why_rows_stay))
    refuse("PATCHER_SEQUENCE_PARALLEL is for rows that are too long already" if request.group else None)
    if len(plan.rows) <= batch.batch_size:
        return Budget()
    device, width = batch.input_ids.device, batch.input_ids.size(1)
    chosen = budget.choose(inspected, device, width, reserve, pictures.bytes_per_token(batch))
    if _flags.current().max_tokens is None:
        # A tower's memory is not measured, so it gets no more pixels than in one of TRL's own calls.
        micro_batches = schedule.split(plan.rows, batch.batch_size)
        chosen = chosen._replace(pixels=max(sum(row.pixels for row in rows) for rows in micro_batches))
    if not (plan.route and plan.route.on_tree) or plan.policy.batch_invariant:
        return chosen
    return chosen._replace(tokens=min(chosen.tokens, inspected.traits.index_limit - 1))


def why_padding_stays(inspected: Inspected, width: int, device: torch.device) -> str | None:
    """Why a batch's padding has to stay where TRL put it."""

    def check() -> None:
        agreed(inspected.engine, lambda: refuse(inspected.traits.depends_on_padding(width)))
        probe.require_free_padding(inspected, device)

    return why_not(check)


def _unpadded(batch: Batch) -> tuple[list[Row], bool]:
    """The attended tokens of each row, and whether any row has padding other than before and after them."""
    ids, mask = torch.stack([batch.input_ids, batch.attention_mask.to(batch.input_ids.dtype)]).cpu().numpy()
    attended, width = mask != 0, ids.shape[1] - batch.completion_width
    prompt, rest = attended[:, :width], attended[:, width - 1 :]
    has_hole = bool((prompt[:, :-1] & ~prompt[:, 1:]).any() or (~rest[:, :-1] & rest[:, 1:]).any())
    sequences = (tuple(compress(*row)) for row in zip(ids.tolist(), attended.tolist(), strict=True))
    parts = enumerate(zip(sequences, prompt.sum(1).tolist(), strict=True))
    return [Row(number, tokens, length, tokens[length:]) for number, (tokens, length) in parts], has_hole


def _report_head(inspected: Inspected, note: str) -> None:
    if isinstance(inspected.head, str):
        _status.report_off(inspected.head, "head")
        _status.fall_back(f"the model's full logits are scored, which takes more memory, since {inspected.head}")
    elif isinstance(inspected.head, OwnHead):
        chunks = f"the model's own logits are scored in chunks, since {inspected.head.reason}"
        _status.report_on("head", chunks, note)
    else:
        _status.report_on("head", note)
