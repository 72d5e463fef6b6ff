"""Checks that a loss which we do not know, and merge all the same, needs nothing but its scores."""

import traceback
from collections.abc import Callable

import torch

from replacements._step.parameter_watch import ParameterWatch


class Unmergeable(BaseException):
    """Stops a loss before it uses a gradient that is not there. It is no Exception, which the loss might catch."""


def watch_loss(note: Callable[[str], None], *, is_merged: bool) -> ParameterWatch:
    """`note` is told what the loss does that merging cannot serve."""

    def before_use(name: str) -> None:
        if name == "embedding" and torch.is_grad_enabled():
            note("makes model calls of its own")  # Exact, but a chunk then holds a graph for each micro-batch.
        elif _reads_or_writes(name):
            note("runs a backward pass of its own" if name == "backward" else "touches weights or gradients")
            if is_merged:
                raise Unmergeable

    return ParameterWatch(before_use)


def _reads_or_writes(name: str) -> bool:
    if name == "requires_grad_":
        return not _is_in_disable_adapter()  # peft puts back what it found.
    return name in ("backward", "grad", "data", "detach") or (name.endswith("_") and not name.endswith("__"))


def _is_in_disable_adapter() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(it.f_code.co_name == "disable_adapter" and it.f_globals["__name__"].startswith("peft.") for it in frames)
