"""`PATCHER_SEQUENCE_PARALLEL`: what a run must be like for a group of ranks to share out each row."""

import math
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from patcher import _flags, _status
from replacements._distributed.agreement import agreed_by_all
from replacements._distributed.sharding import have_gradient_hooks
from replacements._distributed.ulysses import own_group
from replacements._model.inspected import Inspected
from replacements._probes.capabilities import require_splitting
from replacements._scoring.request import Request
from replacements._step.protocol import Trainer
from replacements._step_aside import StepAside, require, step_aside_if
from replacements._trl.eligibility import inspect_for
from replacements._trl.loss_terms import GRADIENT_HOOKS, why_padding_counts
from replacements._trl.overrides import LOSS_METHODS, require_stock
from replacements._trl.release import SCORING
from replacements._trl.state import state_of


def require_if_asked_for(trainer: Trainer, model: nn.Module) -> None:
    """Raises FallbackError on every rank, before a training step generates, if the flag cannot be honoured."""
    step = state_of(trainer).step
    if _flags.current().sequence_parallel == 1 or (step and step.is_waiting):
        return

    def inspect() -> Inspected:
        inspected = inspect_for(trainer, model, trainer.accelerator.device, {})
        # Each would see one slice's part of a gradient.
        require(not have_gradient_hooks(inspected.modules.trained_parameters), GRADIENT_HOOKS)
        return inspected

    try:
        _checked_group(trainer, agreed_by_all(inspect))  # Hooks may be on one rank only.
    except StepAside as reason:
        raise _status.mode_error(str(reason)) from None


def group_if_asked_for(trainer: Trainer) -> dist.ProcessGroup | None:
    size = _flags.current().sequence_parallel
    return own_group(size, timedelta(seconds=trainer.args.ddp_timeout)) if size > 1 else None


def group_of_call(trainer: Trainer, request: Request) -> dist.ProcessGroup | None:
    """None where nothing says that the other ranks make this call too, or its backward pass: in a callback, say."""
    state = state_of(trainer)
    if state.merger is not None:
        return group_if_asked_for(trainer)
    if _flags.current().sequence_parallel == 1 or torch.is_grad_enabled() or not state.in_lockstep:
        return None
    return _checked_group(trainer, request.inspected)


def _checked_group(trainer: Trainer, inspected: Inspected) -> dist.ProcessGroup:
    """Raises StepAside if the flag cannot be honoured. No check reads a batch, so all ranks decide alike."""
    _require_divisor(_flags.current().sequence_parallel, trainer.accelerator.num_processes, inspected)
    if trainer.is_deepspeed_enabled:
        raise StepAside("DeepSpeed steps the optimizer inside a backward pass. Use DDP or FSDP2")
    if getattr(inspected.wrapped, "static_graph", False):
        raise StepAside("DDP's static graph expects one backward pass in each micro-step")
    # Every rank of a group computes the same loss, so a loss that looks across ranks would see other rows.
    require_stock(trainer, *LOSS_METHODS, SCORING, "training_step")
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        raise StepAside("the entropy quantile is taken across ranks. Set top_entropy_quantile to 1")

    device, any_length = trainer.accelerator.device, sys.maxsize
    step_aside_if(why_padding_counts(trainer) or inspected.traits.depends_on_padding(any_length))
    step_aside_if(inspected.traits.depends_on_packed_index(any_length))
    if isinstance(inspected.head, str):
        raise StepAside(f"the model's full logits have to be scored, since {inspected.head}")
    group = group_if_asked_for(trainer)
    assert group is not None
    require_splitting(inspected, device, group)
    return group


def _require_divisor(size: int, ranks: int, inspected: Inspected) -> None:
    model: Any = inspected.model
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    if not isinstance(heads, int):
        raise StepAside("the model has no attention heads to share out")
    common = math.gcd(ranks, heads)
    if common % size:
        values = ", ".join(str(value) for value in range(1, common + 1) if common % value == 0)
        raise StepAside(
            f"it must divide the number of ranks, {ranks}, and of attention heads, {heads}. Values that do: {values}"
        )
