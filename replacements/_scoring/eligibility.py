"""Whether our scorer can take a call at all."""

from typing import Any

import torch
from torch import nn

from patcher import _flags, _status
from replacements._model.inspected import Inspected, check_head, inspect_model
from replacements._step_aside import StepAside

ROUTER_LOSS = "compute_aux_loss"
_UNSHARDED_ENGINES = ("NO", "MULTI_")


def require_enabled(feature: str) -> None:
    if feature in _flags.current().disable:
        raise StepAside(_status.SWITCHED_OFF)


def inspect_for(trainer: Any, model: nn.Module, device: torch.device, optional: dict[str, Any]) -> Inspected:
    """Raises StepAside if TRL's own scoring has to run. `optional` holds the logprob method's other arguments."""
    require_enabled("head")
    given = [name for name, value in optional.items() if name != ROUTER_LOSS and value is not None]
    if "pixel_values" in given:
        raise StepAside("the batch has images")
    if given:
        raise StepAside(f"the batch has {' and '.join(given)}, which our scorer does not take")
    if getattr(trainer, "use_liger_loss", False):
        raise StepAside("Liger's loss is switched on")
    engine = trainer.accelerator.distributed_type.value
    if not engine.startswith(_UNSHARDED_ENGINES) or getattr(trainer.accelerator, "parallelism_config", None):
        raise StepAside(f"the model may be sharded ({engine})")
    # All passes are ours, or none: where TRL's scores are wrong, a ratio of ours to theirs would not be 1.
    for other in (trainer.model_wrapped, trainer.ref_model):
        if other is not None and other is not model:
            check_head(other, device)
    return inspect_model(model, device)
