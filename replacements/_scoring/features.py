"""Decides which features are exact for a request, and reports each decision to the status.

`patcher._flags.NEEDS` is the table of which feature needs which.
"""

from collections.abc import Callable
from itertools import compress
from typing import TypeVar

import torch

from patcher import _flags, _status
from replacements._distributed.agreement import agreed, on_every_rank
from replacements._layouts import fla
from replacements._layouts.routes import Route
from replacements._model import checkpoints
from replacements._model.costs import call_cost
from replacements._model.inspected import TOKEN_TYPES, Inspected
from replacements._model.own_head import OwnHead
from replacements._probes.capabilities import Capabilities, Needs, capabilities
from replacements._scoring import pictures, real_rows
from replacements._scoring.plan import Plan
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Policy, Row
from replacements._step_aside import StepAside, require, step_aside_if, why_not

_Choice = TypeVar("_Choice")
DROPOUT_NOTE = "dropout draws differ from TRL's, and have the same distribution"
_ROUTER = "under batch invariance a prompt runs in a call of its own, which the router's loss cannot count"
_HOLE = "the attention mask has padding inside a row"


def decide(
    feature: str, choose: Callable[[], _Choice], *notes: str, note: Callable[[_Choice], str] | None = None
) -> _Choice | None:
    """What `choose` returns, or None if the feature is switched off or steps aside. `note` describes it."""
    try:
        require_enabled(feature)
        choice = choose()
    except StepAside as reason:
        _status.report_off(str(reason), feature)
        return None
    _status.report_on(feature, *notes, note(choice) if note else "")
    return choice


def require_enabled(feature: str) -> None:
    require(feature not in _flags.current().disable, _status.SWITCHED_OFF)


def make_plan(request: Request, with_ladder: real_rows.WithLadder) -> Plan:
    """Raises StepAside only if batch invariance or sequence parallelism was asked for, and cannot be given."""
    inspected, batch, flags = request.inspected, request.batch, _flags.current()
    engine, ranks = inspected.engine, request.group.size() if request.group else 1
    whole_rows, has_hole = _unpadded(batch)
    can, towers = _capabilities(request, whole_rows, has_hole)
    if flags.batch_invariant:
        checkpoints.require_known(inspected.modules)
        step_aside_if(can.why_padding_stays or request.why_padding_counts or (_HOLE if has_hole else None))
        step_aside_if(_why_no_tree(request, whole_rows))
        require(not inspected.has_dropout, "the model has dropout. Set it to 0")
    why_not_shared = _ROUTER if request.for_router and flags.batch_invariant else can.why_not_shared

    def plan_on(route: Route | None) -> Plan:
        shares, on_tree = route is not None and not why_not_shared, route is not None and route.on_tree
        has_stock_width = can.why_padding_stays or request.why_padding_counts
        policy = Policy(
            "shared" if shares else "packed" if route else "padded",
            torch.is_grad_enabled(),
            call_cost(inspected.model, batch.input_ids.device),
            request.needs_backward,
            lockstep=engine.joint_forward,
            batch_invariant=flags.batch_invariant,
            ranks_per_call=ranks,
            width_multiple=1 if on_tree else batch.input_ids.size(1) if has_stock_width else batch.width_multiple,
            has_rows=bool(route and route.has_rows),
            shares_pictures=bool(shares and towers),
        )
        why_not_regrouped = can.why_padding_stays or (_HOLE if has_hole else None)
        rows, keep_padding = _rows_to_run(request, whole_rows, on_tree), can.why_padding_stays is not None
        return Plan(
            rows, policy, route, keep_padding, why_not_regrouped, can.reaches_checkpoints, towers * shares, whole_rows
        )

    def pack() -> Plan:
        step_aside_if(can.why_not_packed)
        packed = plan_on(can.route)
        if not flags.required_mode:
            real_rows.require_same_scores(request, packed, with_ladder)
        return packed

    note = DROPOUT_NOTE if inspected.has_dropout else ""
    _report_head(inspected, "" if can.why_padding_stays else note)
    split = f"each row is split over {ranks} ranks" if ranks > 1 else ""
    partly = can.route and can.route.reason and f"only for position-wise modules, since {can.route.reason}"
    plan = decide("packing", pack, partly or split, note) or plan_on(None)
    if ranks > 1 and plan.route is None:
        raise StepAside(_status.status().features["packing"].reason)
    route_note = f"route: {plan.route.name}" if plan.route else ""
    decide(
        "sharing", lambda: step_aside_if(why_not_shared if plan.route else _flags.needs("sharing")), route_note, note
    )
    if not plan.policy.gradient:
        return plan
    idle = decide("skipping", lambda: agreed(engine, lambda: _idle_rows(request, plan)))
    return plan._replace(rows=[row._replace(trains=not idle[row.number]) for row in plan.rows]) if idle else plan


def _capabilities(request: Request, rows: list[Row], has_hole: bool) -> tuple[Capabilities, tuple[int, ...]]:
    """What the model can do with this batch, and the towers that need only its distinct pictures."""
    inspected, batch = request.inspected, request.batch
    engine, token_types = inspected.engine, batch.extras.token_types

    def on_any_rank(reason: str | None) -> str | None:
        return why_not(lambda: agreed(engine, lambda: step_aside_if(reason)))  # So that all run the same probes.

    try:
        pinned = request.why_padding_counts if request.padding_pins_rows or batch.extras.images else None
        step_aside_if(on_any_rank(pinned or inspected.traits.depends_on_padding(_width(batch, rows))))
        towers = pictures.towers_of(request)
    except StepAside as reason:
        return Capabilities(why_padding_stays=str(reason), why_not_packed=str(reason)), ()
    stays_padded = request.why_padding_counts or (_HOLE if has_hole else None)
    why_not_packed = why_not(lambda: require_enabled("packing")) or on_any_rank(stays_padded)
    why_no_tree = None if why_not_packed else on_any_rank(_why_no_tree(request, rows))
    types = tuple(name for name in TOKEN_TYPES if why_no_tree and not on_every_rank(engine, name not in token_types))
    minds_shapes = inspected.attention == "sdpa" or fla.is_in_use(inspected.modules, batch.input_ids.device)
    own_shapes = minds_shapes and on_every_rank(engine, not request.why_padding_counts)
    needs = Needs(why_not_packed, why_no_tree, types, request.with_router_loss, own_shapes)
    return capabilities(inspected, batch.input_ids.device, needs), towers


def _width(batch: Batch, rows: list[Row]) -> int:
    """Under batch invariance a row runs alone, and must take the same route in every batch."""
    return max(len(row.tokens) for row in rows) if _flags.current().batch_invariant else batch.input_ids.size(1)


def _why_no_tree(request: Request, rows: list[Row]) -> str | None:
    batch = request.batch
    most_tokens = _width(batch, rows) * (1 if _flags.current().batch_invariant else batch.batch_size)
    return batch.extras.why_not_packed() or request.inspected.traits.depends_on_packed_index(most_tokens)


def _rows_to_run(request: Request, rows: list[Row], on_tree: bool) -> list[Row]:
    if not on_tree:  # A padded call runs even a row without tokens.
        return pictures.keyed_by_pictures([row._replace(tokens=row.tokens or (0,)) for row in rows], request.batch)
    if request.for_router:  # The router's loss counts even tokens that predict nothing.
        return rows
    return [row._replace(tokens=row.tokens[:-1] if row.targets else ()) for row in rows]


def _idle_rows(request: Request, plan: Plan) -> list[bool]:
    if isinstance(request.idle, str):
        raise StepAside(request.idle)
    step_aside_if(plan.why_not_regrouped if plan.keep_padding else None)
    if request.on_idle_gradient:
        inspected = request.inspected
        checkpoints.require_known(inspected.modules)
        obstacles = {
            "this engine takes each call's gradient itself": inspected.engine.joint_backward,
            "rows share a prompt's graph under batch invariance": plan.policy.batch_invariant,
            "the router's loss trains every row": request.with_router_loss,
        }
        for obstacle in compress(obstacles, obstacles.values()):
            raise StepAside(f"we do not know the loss, and cannot check it, since {obstacle}")
    return pictures.idle_rows(request, plan.rows, request.idle)


def plain_plan(request: Request) -> Plan:
    """One model call, on the batch as TRL has laid it out."""
    rows = [row._replace(tokens=row.tokens or (0,)) for row in _unpadded(request.batch)[0]]
    return Plan(rows, Policy("padded", torch.is_grad_enabled(), call_cost=0), keep_padding=True)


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
