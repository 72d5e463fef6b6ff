"""Watches a generation batch's rewards, to say why rows are not skipped, and to record them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patcher import _flags
from replacements._step.clock import REWARDS
from replacements._step.protocol import Trainer
from replacements._trl.state import state_of


def calculate_rewards(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TRL's method gives the rewards of all ranks' rows, one for each function."""
    state = state_of(trainer)
    if not state.in_micro_step or _flags.current().leave_trl_untouched:
        return method(*args, **kwargs)
    with state.history.clock.timing(REWARDS):
        by_function = method(*args, **kwargs)
    weights, size = getattr(trainer, "reward_weights", None), getattr(trainer, "num_generations", 0)
    is_known = isinstance(by_function, Tensor) and by_function.shape[1:] == getattr(weights, "shape", None)
    if is_known and size and len(by_function) % size == 0 and trainer.accelerator.is_main_process:
        groups = (by_function.detach() * torch.as_tensor(weights, device=by_function.device)).nansum(1).view(-1, size)
        rows = torch.cat([groups, groups.nanmean(1, keepdim=True)], 1).tolist()  # One wait, just before TRL's own.
        state.rewards = [row[:-1] for row in rows]
        is_noisy = [row[0] != row[-1] for row in rows if len(set(row[:-1])) == 1]
        state.history.savings.count(groups=len(rows), tied=len(is_noisy), tied_with_noise=sum(is_noisy))
    return by_function
