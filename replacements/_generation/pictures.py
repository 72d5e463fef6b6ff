"""Lets a vision tower encode each distinct picture of a `generate` once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from replacements._generation import dropout
from replacements._generation.parts import Part, Reasons
from replacements._model.inspected import Inspected
from replacements._model.noise import random_streams
from replacements._model.probing import probing
from replacements._model.swap import swapped
from replacements._packing import tower_probe
from replacements._packing.tower_calls import TowerCall
from replacements._packing.towers import OnDistinctPictures, PictureMemory
from replacements._step_aside import refuse, why_not


@contextmanager
def shared(inspected: Inspected, memory: PictureMemory, ran: set[Part], reasons: Reasons) -> Iterator[None]:
    """A tower is probed at its first call: only the model knows how to get there from the processor's output."""

    def encode(number: int, plain: Callable[..., Any], once: OnDistinctPictures, *args: Any, **kwargs: Any) -> Any:
        def check() -> None:
            refuse("the vision tower is sharded" if inspected.engine.joint_forward else None)
            call = TowerCall(plain, args, kwargs)
            inspected.findings.once(("tower", number), lambda: _prove(inspected, call), on_this_rank=True)

        if reason := why_not(check):
            reasons[Part.PICTURES] = reason
            return plain(*args, **kwargs)
        ran.add(Part.PICTURES)
        return once(*args, **kwargs)

    forwards = []
    for number in tower_probe.candidates(inspected):
        tower = inspected.modules.all[number]
        encoding = functools.partial(encode, number, tower.forward, OnDistinctPictures(inspected, number, memory))
        forwards.append((tower, functools.wraps(tower.forward)(encoding)))
    with swapped("forward", forwards):
        yield


def _prove(inspected: Inspected, call: TowerCall) -> None:
    tower_probe.require_no_batch_norm(inspected)
    device: torch.device = call.tensors[0].device
    quiet = dropout.in_adapters(inspected.modules)
    with probing(inspected.model, device, "a probe of its vision tower", keep_mode=True, quiet=quiet):
        before = random_streams(device)
        try:
            splits = tower_probe.splits(call)
        finally:  # Noise also looks like mixing, and is the better reason.
            refuse("the vision tower has dropout" if random_streams(device) != before else None)
    refuse(None if splits else "the vision tower's output does not list one picture after another")
