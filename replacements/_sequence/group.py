"""The ranks that share each sequence, and what a run must be like for them to."""

import math
import sys
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from patcher import _flags
from replacements._model import traits
from replacements._model.inspected import Inspected, once
from replacements._packing import probe
from replacements._packing.attention import chosen_attention
from replacements._packing.padding import why_padding_stays
from replacements._scoring.plan import require_packing
from replacements._step_aside import StepAside
from replacements._trainer.padded_scores import why_padding_counts
from replacements._trainer.stock import LOSS_METHODS, require_stock

_Value = TypeVar("_Value")

_groups: WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]] = WeakKeyDictionary()


def group_for(trainer: Any, inspected: Inspected, device: torch.device) -> dist.ProcessGroup:
    """Raises StepAside if the flag cannot be honoured. No check reads a batch, so all ranks decide alike."""
    size = _flags.current().sequence_parallel
    _require_divisor(size, trainer.accelerator.num_processes, inspected)
    if trainer.is_deepspeed_enabled:
        raise StepAside("DeepSpeed steps the optimizer inside a backward pass. Use DDP or FSDP2")
    if getattr(inspected.wrapped, "static_graph", False):
        raise StepAside("DDP's static graph expects one backward pass in each micro-step")
    # Every rank of a group computes the same loss, so a loss that looks across ranks would see other rows.
    require_stock(trainer, *LOSS_METHODS, "training_step")
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        raise StepAside("the entropy quantile is taken across ranks. Set top_entropy_quantile to 1")

    modules, any_length = inspected.modules, sys.maxsize
    reason = why_padding_counts(trainer) or why_padding_stays(inspected, any_length, device)
    if reason := reason or traits.depends_on_packed_index(modules, any_length):
        raise StepAside(reason)
    if isinstance(inspected.head, str):
        raise StepAside(f"the model's full logits have to be scored, since {inspected.head}")
    alone = require_packing(inspected, device)
    group = _own_group(size, timedelta(seconds=trainer.args.ddp_timeout))
    key = ("splitting", chosen_attention(inspected.model), size)
    once(inspected.model, key, lambda: probe.prove_splitting(inspected, device, alone, group))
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


def _own_group(size: int, timeout: timedelta) -> dist.ProcessGroup:
    """Neighbouring ranks, which a launcher puts on one machine. They wait here for each other's generation."""
    assert dist.group.WORLD is not None
    by_size = _groups.setdefault(dist.group.WORLD, {})
    if size not in by_size:
        by_size[size], _ = dist.new_subgroups(size, timeout=timeout)
    return by_size[size]


def gathered(value: _Value, group: dist.ProcessGroup, device: torch.device) -> list[_Value]:
    """Each rank's value, in the order of the ranks, with its tensors on `device`."""
    from accelerate.utils import send_to_device

    values: list[Any] = [None] * group.size()
    # A pickled tensor would come back on its sender's GPU.
    dist.all_gather_object(values, send_to_device(value, "cpu"), group=group)
    return [send_to_device(each, device) for each in values]
