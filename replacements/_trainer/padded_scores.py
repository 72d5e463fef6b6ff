"""Whether the scores of padded positions can reach the loss."""

from typing import Any

from replacements._step_aside import StepAside
from replacements._trainer import release
from replacements._trainer.loss_call import current_loss_call
from replacements._trainer.stock import LOSS_METHODS, require_stock


def why_padding_counts(trainer: Any) -> str | None:
    """If there is a reason, padded positions must get the scores that TRL gives them, and not 0."""
    if not release.scores_padding(trainer):
        return None
    if release.loss_counts_padding(trainer):
        return "this release's luspo loss counts padded positions"
    checked = set(LOSS_METHODS) - ({"compute_loss"} if _only_trls_loss_is_reading(trainer) else set())
    try:
        require_stock(trainer, *sorted(checked))
    except StepAside as reason:
        return f"{reason}, which may read the scores of padded positions"
    return None


def _only_trls_loss_is_reading(trainer: Any) -> bool:
    """A subclass's `compute_loss` has called TRL's, and no earlier pass has scores that these must line up with."""
    call = current_loss_call()
    if call is None or call.trainer is not trainer or "compute_loss" in release.release_of(trainer).unknown:
        return False
    return not any(name.endswith("logps") and value is not None for name, value in call.inputs.items())
