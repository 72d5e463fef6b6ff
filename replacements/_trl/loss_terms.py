"""What we know of TRL's losses without running them: where they are flat, what they mix, and what they read."""

from torch import Tensor

from patcher import _flags
from replacements._step.protocol import Inputs, Trainer
from replacements._step_aside import StepAside, require, step_aside_if, unless_trusted, why_not
from replacements._trl.overrides import unknown_loss, users_caller
from replacements._trl.release import loss_counts_padding, loss_type, release_of, uses_tool_mask
from replacements._trl.state import state_of

GRADIENT_HOOKS = "the parameters have hooks that see each backward pass"
TRAINS_EVERY_ROW = "trains every row"
# In each of these, a row's policy term is a multiple of its advantage.
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo", "rloo")
_MEANS_OVER_THE_MICRO_BATCH = ("bnpo",)


def idle_rows(trainer: Trainer, inputs: Inputs) -> list[bool]:
    """Those whose gradient is exactly zero under TRL's loss. Of any other loss, that is only a prediction."""
    if not unknown_loss(trainer):
        _require_known_type(trainer)
    step_aside_if(state_of(trainer).history.why_not_skipped)
    has_kl_term = getattr(trainer, "beta", 0) != 0 and loss_type(trainer) != "rloo"  # RLOO's penalty is in its rewards.
    if term := "the KL penalty" if has_kl_term else _term_on_every_token(trainer):
        raise StepAside(f"{term} {TRAINS_EVERY_ROW}")
    advantages, mask = inputs.get("advantages"), inputs.get("completion_mask")
    if not (isinstance(advantages, Tensor) and isinstance(mask, Tensor) and advantages.shape[:1] == mask.shape[:1]):
        raise StepAside("the batch does not have an advantage for each row")
    counted = mask != 0
    if uses_tool_mask(trainer, inputs):
        counted = counted & (inputs["tool_mask"] != 0)
    # Equal rewards are not enough: they can leave advantages of rounding noise, on which TRL trains.
    flat = (advantages == 0).reshape(len(counted), -1).all(1)
    return list((flat | ~counted.any(1)).tolist())


def require_free_grouping(trainer: Trainer, batch_size: int) -> None:
    """Raises StepAside if the update may depend on which rows share a micro-batch."""
    if unknown := unknown_loss(trainer):
        raise StepAside(f"{unknown}, which gets TRL's own micro-batches")
    _require_known_type(trainer)
    if getattr(trainer, "top_entropy_quantile", 1) < 1 and batch_size * trainer.accelerator.num_processes > 1:
        raise StepAside("the entropy quantile is taken over each micro-batch")
    if batch_size == 1:
        return
    if term := _term_on_every_token(trainer):
        raise StepAside(f"{term} is a mean over each micro-batch")
    if loss_type(trainer) in _MEANS_OVER_THE_MICRO_BATCH:
        raise StepAside(f"the loss {loss_type(trainer)} is a mean over each micro-batch")


def rows_that_stay_together(trainer: Trainer, batch_size: int) -> int:
    """A row, or a micro-batch. Raises StepAside if the update may depend on the rank that trains them."""
    if unknown := unknown_loss(trainer):
        raise StepAside(f"{unknown}, which runs on its own rank")
    _require_known_type(trainer)
    require(getattr(trainer, "top_entropy_quantile", 1) >= 1, "the entropy quantile is taken across ranks")
    return batch_size if why_not(lambda: require_free_grouping(trainer, batch_size)) else 1


def scores_padding(trainer: Trainer) -> bool:
    """Whether TRL's own scoring gives a padded position a real score. Later releases give it 0, as we do."""
    observed = state_of(trainer).observed.scores_padding
    return release_of(trainer).within("<1.14") if observed is None else observed


def why_padding_counts(trainer: Trainer) -> str | None:
    """If there is a reason, padded positions must get the scores that TRL gives them, and not 0."""
    if not scores_padding(trainer):
        return None
    if loss_counts_padding(trainer):
        return "this release's luspo loss counts padded positions"
    reader = unknown_loss(trainer)
    if not (reader or state_of(trainer).loss_call or _flags.current().required_mode) and (caller := users_caller()):
        reader = f"the scores are handed to {caller}"
    return unless_trusted(reader, "that reads no score of a padded position")


def _require_known_type(trainer: Trainer) -> None:
    is_known = loss_type(trainer) in _SUMS_OVER_ROWS + _MEANS_OVER_THE_MICRO_BATCH
    require(is_known, f"the loss {loss_type(trainer)} is not one that we know")


def _term_on_every_token(trainer: Trainer) -> str | None:
    if getattr(trainer, "_entropy_bonus_enabled", False):
        return "the entropy bonus"
    return "the router's loss" if getattr(trainer, "aux_loss_enabled", False) else None
