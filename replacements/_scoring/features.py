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
from replacements._model.own_head import OwnHead
from replacements._packing import probe
from replacements._scoring import budget
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Budget, Policy, Row
from replacements._step_aside import StepAside, refuse, why_not

_Choice = TypeVar("_Choice")
_DROPOUT_NOTE = "dropout draws differ from TRL's, and have the same distribution"
_ROUTER = "the router's loss counts a prompt once for each of its completions"
_HOLE = "the attention mask has padding inside a row"


class Plan(NamedTuple):
    rows: list[Row]
    policy: Policy
    keep_padding: bool
    """The padding must stay where TRL put it."""
    why_rows_stay: str | None
    """Why rows cannot leave their micro-batch, or be joined by another's."""
    may_avoid_cudnn: bool
    """In a padded call. A checkpoint that we cannot reach would recompute with another kernel."""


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
    rows, has_hole = _unpadded(batch)
    # Under batch invariance a row runs alone, and must take the same route in every batch.
    width = max(len(row.tokens) for row in rows) if invariant else batch.input_ids.size(1)
    keep_padding = request.why_padding_counts or why_padding_stays(inspected, width, device) or request.why_batch_stays
    rows_stay = keep_padding or batch.extras.why_not_packed() or (_HOLE if has_hole else None)
    no_packing = rows_stay or traits.depends_on_packed_index(width * (1 if invariant else batch.batch_size))
    if invariant:
        checkpoints.require_known(inspected.modules)
        refuse(no_packing or ("the model has dropout. Set it to 0" if inspected.has_dropout else None))

    def pack() -> bool:
        agreed(engine, lambda: refuse(no_packing))  # First, so that every rank runs the probe, or none does.
        probe.require_packing(inspected, device)
        return True

    def share() -> bool:
        refuse(_flags.needs("sharing") if not packed else _ROUTER if request.for_router else None)
        probe.require_sharing(inspected, device, through_cache=invariant)
        return True

    def skip() -> list[bool]:
        if isinstance(request.idle, str):
            raise StepAside(request.idle)
        # A vision tower's gradient is zero or absent, depending on the rows that run, and Adam cares.
        refuse(keep_padding or batch.extras.why_not_packed())
        return request.idle

    note = _DROPOUT_NOTE if inspected.has_dropout else ""
    _report_head(inspected, "" if keep_padding else note)
    packed = decide("packing", pack, f"each row is split over {ranks} ranks" if ranks > 1 else "", note)
    if ranks > 1 and not packed:
        raise StepAside(_status.status().features["packing"].reason)
    shared = decide("sharing", share, note)
    idle = decide("skipping", lambda: agreed(engine, skip)) if torch.is_grad_enabled() else None
    if packed and not request.for_router:  # The router's loss counts even tokens that predict nothing.
        rows = [row._replace(tokens=row.tokens[:-1] if row.targets else ()) for row in rows]
    elif not packed:  # A padded call runs even a row without tokens.
        rows = [row._replace(tokens=row.tokens or (0,)) for row in rows]
    policy = Policy(
        "shared" if shared else "packed" if packed else "padded",
        torch.is_grad_enabled(),
        budget.call_cost(inspected, device),
        request.needs_backward,
        lockstep=engine.joint_forward,
        batch_invariant=invariant,
        ranks_per_call=ranks,
        width_multiple=batch.width_multiple,
    )
    rows = [row._replace(trains=not (idle and idle[row.number])) for row in rows]
    own_shapes = on_every_rank(engine, not keep_padding) if inspected.attention == "sdpa" and not packed else False
    may_avoid_cudnn = own_shapes and probe.reaches_every_checkpoint(inspected, device)
    return Plan(rows, policy, keep_padding is not None, rows_stay, may_avoid_cudnn)


def merging_budget(request: Request, plan: Plan, reserve: Callable[[], budget.Reserve]) -> Budget:
    """Raises StepAside if the request's micro-batches cannot share a model call."""
    inspected, batch = request.inspected, request.batch
    require_enabled("merging")
    inspected.chunked_head()
    agreed(inspected.engine, lambda: refuse(plan.why_rows_stay))
    refuse("PATCHER_SEQUENCE_PARALLEL is for rows that are too long already" if request.group else None)
    if len(plan.rows) <= batch.batch_size:
        return Budget()
    chosen = budget.choose(inspected, batch.input_ids.device, batch.input_ids.size(1), reserve)
    if plan.policy.layout == "padded" or plan.policy.batch_invariant:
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
