"""Whether our scorer can take a call at all."""

from typing import Any

import torch
from torch import nn

from patcher import _flags, _status
from replacements._engines.agreement import agreed
from replacements._engines.engine import engine_of, require_known_engine
from replacements._model import traits
from replacements._model.inspected import Inspected, check_head, inspect_model
from replacements._model.own_head import OwnHead
from replacements._passes import extras
from replacements._passes.router_loss import require_mixtrals_loss
from replacements._passes.sampling_masks import SAMPLING_MASK, takes_sampling_masks
from replacements._step_aside import StepAside
from replacements._trainer import release
from replacements._trainer.stock import LOSS_METHODS, require_stock

ROUTER_LOSS = "compute_aux_loss"


def require_enabled(feature: str) -> None:
    if feature in _flags.current().disable:
        raise StepAside(_status.SWITCHED_OFF)


def inspect_for(trainer: Any, model: nn.Module, device: torch.device, optional: dict[str, Any]) -> Inspected:
    """Raises StepAside if TRL's own scoring has to run. `optional` holds the logprob method's other arguments."""
    require_enabled("head")
    require_known_engine(trainer)
    agreed(engine_of(model), lambda: _require_known_inputs(trainer, optional))
    if rival := release.rival(trainer):
        raise StepAside(rival)
    # All passes are ours, or none: where TRL's scores are wrong, a ratio of ours to theirs would not be 1.
    for other in (trainer.model_wrapped, trainer.ref_model):
        if other is not None and other is not model:
            check_head(other, device, engine_of(model))
    inspected = inspect_model(model, device)
    if getattr(trainer, "aux_loss_enabled", False) and release.router_loss_is_the_models_own(trainer):
        require_mixtrals_loss(inspected.model, device)
    if isinstance(inspected.head, OwnHead) and read_by_its_own_loss(trainer, inspected):
        return inspected._replace(head=inspected.head.reason)  # A hook on the head expects one call.
    return inspected


def _require_known_inputs(trainer: Any, optional: dict[str, Any]) -> None:
    known = (ROUTER_LOSS, *extras.KNOWN, *([SAMPLING_MASK] if takes_sampling_masks(trainer) else []))
    given = [name for name, value in optional.items() if name not in known and value is not None]
    if given:
        raise StepAside(f"the batch has {' and '.join(given)}, which our scorer does not take")


def read_by_its_own_loss(trainer: Any, inspected: Inspected) -> str | None:
    """A subclass's loss may use what a hook saw inside the model, and expects TRL's layout there."""
    try:
        require_stock(trainer, *LOSS_METHODS)
    except StepAside as reason:
        if traits.has_user_hooks(inspected.modules):
            return f"{reason}, and hooks inside the model"
    return None
