"""Each feature decides for itself whether it is exact for this call, and reports to the status."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from patcher import _flags, _status
from replacements._engines.agreement import agreed
from replacements._model import checkpoints, traits
from replacements._model.inspected import Inspected, once, takes
from replacements._model.own_head import OwnHead
from replacements._packing import probe
from replacements._packing.attention import chosen_attention
from replacements._packing.padding import why_padding_stays
from replacements._packing.rows import Row
from replacements._passes.batch import Batch
from replacements._scoring.eligibility import read_by_its_own_loss, require_enabled
from replacements._step_aside import StepAside
from replacements._trainer import loss_terms
from replacements._trainer.loss_call import current_loss_call
from replacements._trainer.stock import LOSS_METHODS, STEP_METHODS, require_stock
from replacements._trainer.window import Window, running_window

_Choice = TypeVar("_Choice")
_DROPOUT_NOTE = "dropout draws differ from TRL's, and have the same distribution"


class Plan(NamedTuple):
    rows: list[Row] | None
    """None: the batch stays padded."""
    keep_padding: bool
    """The padding must even stay where TRL put it."""
    record_elements: int | None
    """For each token of a recorded prompt. None: nothing is shared."""
    idle: list[bool]
    """The rows that need no backward pass."""
    window: Window | None
    """Set if work may be put off to a later micro-step."""


def make_plan(trainer: Any, inspected: Inspected, batch: Batch, *, with_router_loss: bool) -> Plan:
    """Raises StepAside only if batch invariance was asked for, and cannot be given."""
    count, width = batch.input_ids.shape
    device, packed_length = batch.input_ids.device, count * width
    note = _DROPOUT_NOTE if traits.has_dropout(inspected.modules) else ""
    if _flags.current().batch_invariant:
        # Each row runs alone, and must take the same route in every batch and every pass.
        width = packed_length = max(len(row.prompt) + len(row.completion) for row in batch.unpadded())
        with_router_loss = with_router_loss or getattr(trainer, "aux_loss_enabled", False)
    keep_padding = (
        batch.why_padding_counts
        or why_padding_stays(inspected, width, device)
        or read_by_its_own_loss(trainer, inspected)
    )
    no_packing = keep_padding or batch.extras.why_not_packed()
    no_packing = no_packing or traits.depends_on_packed_index(inspected.modules, packed_length)
    if _flags.current().batch_invariant:
        _require_checkpoints_of_transformers(inspected)
        if no_packing or note:
            raise StepAside(no_packing or "the model has dropout. Set it to 0")

    def unpadded() -> list[Row]:
        if no_packing:
            raise StepAside(no_packing)
        return batch.unpadded()

    def pack() -> list[Row]:
        rows = agreed(inspected.engine, unpadded)  # First, so that every rank runs the probe, or none does.
        require_packing(inspected, device)
        return rows

    def skip() -> list[bool]:
        return agreed(inspected.engine, lambda: _idle_rows(trainer, batch, keep_padding))

    def share() -> int:
        if rows is None:
            raise StepAside("needs the feature packing")
        if with_router_loss:
            raise StepAside("the router's loss counts a prompt once for each of its completions")
        key = ("sharing", chosen_attention(inspected.model))
        return once(inspected.model, key, lambda: probe.prove_sharing(inspected, device, _proven(inspected, device)))

    _report_head(inspected, "" if keep_padding else note)
    rows = _decide("packing", pack, note)
    record_elements = _decide("sharing", share, note)
    idle, window = None, None
    if torch.is_grad_enabled():
        idle = _decide("skipping", skip)
        try:
            window = _open_window(trainer, inspected)
        except StepAside as reason:
            if record_elements is not None:
                _status.report_on("sharing", f"within a micro-batch only: {reason}", note)
    return Plan(rows, keep_padding is not None, record_elements, idle or [False] * count, window)


def _report_head(inspected: Inspected, note: str) -> None:
    if isinstance(inspected.head, str):
        _status.report_off(inspected.head, "head")
        _status.fall_back(f"the model's full logits are scored, which takes more memory, since {inspected.head}")
    elif isinstance(inspected.head, OwnHead):
        chunks = f"the model's own logits are scored in chunks, since {inspected.head.reason}"
        _status.report_on("head", chunks, note)
    else:
        _status.report_on("head", note)


def _decide(feature: str, choose: Callable[[], _Choice], note: str = "") -> _Choice | None:
    try:
        require_enabled(feature)
        choice = choose()
    except StepAside as reason:
        _status.report_off(str(reason), feature)
        return None
    _status.report_on(feature, note)
    return choice


def require_packing(inspected: Inspected, device: torch.device) -> list[Tensor]:
    """Raises StepAside unless this model can be packed. Returns the states of the probe's rows, run alone."""
    inspected.chunked_head()
    attention = chosen_attention(inspected.model)
    if attention not in ("sdpa", "eager") and "flash" not in attention:
        raise StepAside(f"the model's attention is {attention}, and not sdpa, eager or flash attention")
    _require_checkpoints_of_transformers(inspected)
    return _proven(inspected, device)


def _require_checkpoints_of_transformers(inspected: Inspected) -> None:
    if not checkpoints.are_transformers_own(inspected.modules):
        raise StepAside("the model's gradient checkpointing is not transformers' own")


def _proven(inspected: Inspected, device: torch.device) -> list[Tensor]:
    def prove() -> list[Tensor]:
        if not takes(inspected.model, "position_ids"):
            raise StepAside("the model takes no position ids")
        return probe.prove_packing(inspected, device)

    return once(inspected.model, ("packing", chosen_attention(inspected.model)), prove)


def _inputs_of_trls_loss(trainer: Any) -> dict[str, Any]:
    """The micro-batch, if nothing but TRL's own loss will see these scores."""
    require_stock(trainer, *LOSS_METHODS)
    call = current_loss_call()
    if call is None or call.trainer is not trainer:
        raise StepAside("the scores were asked for outside compute_loss")
    if call.return_outputs:
        raise StepAside("return_outputs hands the scores to the caller")
    return call.inputs


def _idle_rows(trainer: Any, batch: Batch, keep_padding: str | None) -> list[bool]:
    inputs = _inputs_of_trls_loss(trainer)
    if keep_padding:
        raise StepAside(keep_padding)
    # A vision tower's gradient is zero or absent, depending on the rows that run, and Adam cares.
    if reason := batch.extras.why_not_packed():
        raise StepAside(reason)
    return loss_terms.rows_without_gradient(trainer, inputs)


def _open_window(trainer: Any, inspected: Inspected) -> Window:
    if inspected.engine.joint_backward:
        raise StepAside(f"under {inspected.engine.name}, a prompt's own backward pass would wait for the other ranks")
    _inputs_of_trls_loss(trainer)
    require_stock(trainer, *STEP_METHODS)
    loss_terms.require_plain_accumulation(trainer)
    if getattr(inspected.wrapped, "static_graph", False):
        raise StepAside("DDP's static graph expects one backward pass in each micro-step")
    if (window := running_window(trainer)) is None:
        raise StepAside("the loss was computed outside a training step")
    return window
