"""What we know of TRL's losses without running them: where they are flat, and what they mix."""

from typing import Any

from torch import Tensor

from replacements._engines.sharding import has_foreign_hooks
from replacements._step_aside import StepAside
from replacements._trainer.release import loss_type, uses_tool_mask
from replacements._trainer.stock import LOSS_METHODS, require_stock

# In each of these, a row's policy term is a multiple of its advantage.
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo", "rloo")
_MEANS_OVER_THE_MICRO_BATCH = ("bnpo",)


def _require_known_loss(trainer: Any) -> None:
    require_stock(trainer, *LOSS_METHODS)
    if loss_type(trainer) not in _SUMS_OVER_ROWS + _MEANS_OVER_THE_MICRO_BATCH:
        raise StepAside(f"the loss {loss_type(trainer)} is not one that we know")


def _term_on_every_token(trainer: Any) -> str | None:
    if getattr(trainer, "_entropy_bonus_enabled", False):
        return "the entropy bonus"
    return "the router's loss" if getattr(trainer, "aux_loss_enabled", False) else None


def rows_without_gradient(trainer: Any, inputs: dict[str, Any]) -> list[bool]:
    """Which rows' gradient is exactly zero. Raises StepAside if that cannot be told in advance."""
    _require_known_loss(trainer)
    has_kl_term = trainer.beta != 0 and loss_type(trainer) != "rloo"  # RLOO's penalty is in its rewards.
    if term := "the KL penalty" if has_kl_term else _term_on_every_token(trainer):
        raise StepAside(f"{term} trains every row")
    counted: Tensor = inputs["completion_mask"] != 0
    if uses_tool_mask(trainer, inputs):
        counted = counted & (inputs["tool_mask"] != 0)
    # Equal rewards are not enough: they can leave advantages of rounding noise, on which TRL trains.
    flat = (inputs["advantages"] == 0).reshape(len(counted), -1).all(1)
    return list((flat | ~counted.any(1)).tolist())


def require_free_grouping(trainer: Any, batch_size: int) -> None:
    """Raises StepAside if the update depends on which rows share a micro-batch."""
    _require_known_loss(trainer)
    if getattr(trainer, "top_entropy_quantile", 1) < 1 and batch_size * trainer.accelerator.num_processes > 1:
        raise StepAside("the entropy quantile is taken over each micro-batch")
    if batch_size == 1:
        return
    if term := _term_on_every_token(trainer):
        raise StepAside(f"{term} is a mean over each micro-batch")
    if loss_type(trainer) in _MEANS_OVER_THE_MICRO_BATCH:
        raise StepAside(f"the loss {loss_type(trainer)} is a mean over each micro-batch")


def require_no_gradient_hooks(trainer: Any) -> None:
    hooks = (each for p in trainer.model.parameters() for each in (p._backward_hooks, p._post_accumulate_grad_hooks))
    if any(map(has_foreign_hooks, hooks)):
        raise StepAside("the parameters have hooks that see each backward pass")


def require_plain_accumulation(trainer: Any) -> None:
    """Raises StepAside if anything could see a gradient before the optimizer step has all of it."""
    require_no_gradient_hooks(trainer)
    for callback in trainer.callback_handler.callbacks:
        if getattr(callback.on_substep_end, "__qualname__", None) != "TrainerCallback.on_substep_end":
            raise StepAside(f"{type(callback).__name__} runs between micro-steps")
