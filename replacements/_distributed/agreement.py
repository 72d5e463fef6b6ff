"""Decisions that all ranks take together, since each rank's calls would otherwise wait for ones that never come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from replacements._distributed.engine import Engine
from replacements._step_aside import OwnLogits, StepAside

_Choice = TypeVar("_Choice")
_PATIENCE = timedelta(hours=1)


def agreed(engine: Engine, choose: Callable[[], _Choice]) -> _Choice:
    """This rank's choice. If any rank steps aside, all do.

    `choose` may make collective calls only if every rank's `choose` reaches them.
    """
    return agreed_by_all(choose) if is_in_company(engine) else choose()


def agreed_by_all(choose: Callable[[], _Choice]) -> _Choice:
    """As `agreed`, under any engine, at a point that every rank is known to reach."""
    if is_single_process():
        return choose()
    try:
        choice = choose()
    except StepAside as reason:
        _raise_if_only_some(reason)
        raise
    _raise_if_only_some(None)
    return choice


def on_every_rank(engine: Engine, holds: bool) -> bool:
    return not all_reduce_max([not holds])[0] if is_in_company(engine) else holds


def all_reduce_max(values: list[int], group: dist.ProcessGroup | None = None) -> list[int]:
    """Each value's maximum over the ranks of `group`, or over all."""
    if is_single_process():
        return values
    tensor = torch.tensor(values, dtype=torch.long, device=_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def all_gather(value: _Choice) -> list[_Choice]:
    """Each rank's value. It must hold no tensor."""
    values = [value] * (1 if is_single_process() else dist.get_world_size())
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def waiting_for_all() -> Iterator[None]:
    """Every rank leaves once all are done. They meet in the store, since a collective call has the user's timeout."""
    if is_single_process():
        yield
        return
    store = dist.distributed_c10d._get_default_store()
    try:
        yield
    finally:  # A rank that fails does not wait, nor keep the others waiting.
        meeting, earlier = divmod(store.add("grpo-patcher/arrivals", 1) - 1, dist.get_world_size())
        key = f"grpo-patcher/meeting/{meeting}"
        if earlier == dist.get_world_size() - 1:
            store.set(key, "over")
    store.wait([key], _PATIENCE)


def is_single_process() -> bool:
    if not dist.is_initialized():
        return True
    from accelerate import PartialState

    return bool(PartialState().num_processes == 1)


def is_in_company(engine: Engine) -> bool:
    """Whether all ranks are sure to make this call. If not, one may be scoring alone, in a callback say."""
    return engine.joint_forward or (engine.joint_backward and torch.is_grad_enabled())


def _raise_if_only_some(reason: StepAside | None) -> None:
    """Where the ranks differ, the gravest reason holds for all."""
    gravity = 0 if reason is None else 1 if isinstance(reason, OwnLogits) else 2
    gravest, mildest = all_reduce_max([gravity * dist.get_world_size() + dist.get_rank(), -gravity])
    gravest, refuser = divmod(gravest, dist.get_world_size())
    if gravest != -mildest:
        shared: list[Any] = [type(reason), str(reason)]
        dist.broadcast_object_list(shared, refuser, device=_device())
        kind, text = shared
        raise kind(f"{text} (on rank {refuser})")


def _device() -> torch.device:
    """NCCL takes only tensors on this rank's own GPU."""
    from accelerate import PartialState

    device: torch.device = PartialState().device
    return device
