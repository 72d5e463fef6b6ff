"""Lets a vision tower encode each distinct picture of a `generate` once."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from replacements._generation.parts import Part, Reasons
from replacements._layouts.tower_calls import TowerCall
from replacements._layouts.towers import OnDistinctPictures, PictureMemory
from replacements._model import dropout
from replacements._model.inspected import Inspected
from replacements._model.patch import Forward, around
from replacements._model.random_streams import RandomStreams
from replacements._probes import towers
from replacements._probes.harness import probing
from replacements._step_aside import require, why_not


@contextmanager
def shared(inspected: Inspected, memory: PictureMemory, ran: set[Part], reasons: Reasons) -> Iterator[None]:
    """A tower is probed at its first call: only the model knows how to get there from the processor's output."""

    def encode(number: int, once: OnDistinctPictures, plain: Forward, *args: Any, **kwargs: Any) -> Any:
        def check() -> None:
            require(not inspected.engine.joint_forward, "the vision tower is sharded")
            call = TowerCall(plain, args, kwargs)
            inspected.findings.once(("tower", number), lambda: _prove(inspected, call), on_this_rank=True)

        if reason := why_not(check):
            reasons[Part.PICTURES] = reason
            return plain(*args, **kwargs)
        ran.add(Part.PICTURES)
        return once(*args, **kwargs)

    numbers, modules = towers.candidates(inspected), inspected.modules.all
    wrappers = {modules[at]: functools.partial(encode, at, OnDistinctPictures(inspected, at, memory)) for at in numbers}
    with around(wrappers).applied():
        yield


def _prove(inspected: Inspected, call: TowerCall) -> None:
    towers.require_no_batch_norm(inspected)
    device: torch.device = call.tensors[0].device
    quiet = dropout.in_adapters(inspected.modules)
    with probing(inspected.model, device, "a probe of its vision tower", keep_mode=True, quiet=quiet):
        streams = RandomStreams(device)
        try:
            splits = towers.splits(call)
        finally:  # Noise also looks like mixing, and is the better reason.
            require(not streams.have_moved(), "the vision tower has dropout")
    require(splits, "the vision tower's output does not list one picture after another")
