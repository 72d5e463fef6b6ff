"""Watches a generation batch's rewards, to say why rows are not skipped, and to record them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patcher import _flags
from replacements._step.clock import REWARDS
from replacements._step.protocol import Trainer
from replacements._trl.overrides import overridden
from replacements._trl.release import loss_type
from replacements._trl.state import state_of


def calculate_rewards(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TRL's method gives the rewards of all ranks' rows, one for each function."""
    state = state_of(trainer)
    if not state.in_micro_step or _flags.current().leave_trl_untouched:
        return method(*args, **kwargs)
    with state.history.clock.timing(REWARDS):
        by_function = method(*args, **kwargs)
    weights = getattr(trainer, "reward_weights", None)
    if trainer.accelerator.is_main_process and _decide_the_advantages(trainer, by_function, weights):
        weighted = by_function.detach() * torch.as_tensor(weights, device=by_function.device)
        groups = weighted.nansum(1).view(-1, trainer.num_generations).tolist()  # One wait, just before TRL's own.
        state.rewards = groups
        state.history.savings.count(groups=len(groups), tied=sum(len(set(group)) == 1 for group in groups))
    return by_function


def _decide_the_advantages(trainer: Trainer, by_function: Any, weights: Any) -> bool:
    """Whether the weighted sums are the rewards that TRL goes on with. RLOO takes its KL penalty off them first."""
    if not (isinstance(by_function, Tensor) and by_function.shape[1:] == getattr(weights, "shape", None)):
        return False
    is_summed = getattr(trainer, "multi_objective_aggregation", "sum_then_normalize") == "sum_then_normalize"
    is_changed = overridden(trainer, "_calculate_rewards") or (loss_type(trainer) == "rloo" and trainer.beta)
    return is_summed and not is_changed and len(by_function) % trainer.num_generations == 0
