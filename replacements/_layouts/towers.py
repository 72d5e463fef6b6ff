"""Runs a vision tower once for each distinct picture, and remembers what a frozen one gave."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from patcher import _flags
from replacements._layouts.tower_calls import Encoding, TowerCall, joined
from replacements._model import checkpoints
from replacements._model.content import Content, contents
from replacements._model.inspected import Inspected
from replacements._model.memory import free_memory
from replacements._model.modules import ADAPTER_SWITCH, Modules
from replacements._model.patch import ModelPatch
from replacements._model.random_streams import RandomStreams
from replacements._step_aside import StepAside, require

ENCODINGS_SHARE = 1 / 8
"""Of the memory that may be spent on speed."""


@dataclass
class PictureMemory:
    """What one optimizer step has done with pictures so far."""

    have_trained: bool = False
    encodings: dict[tuple[Hashable, Content], Encoding] = field(default_factory=dict)
    room: float | None = None
    """In bytes."""

    def clear(self) -> None:
        self.have_trained, self.encodings, self.room = False, {}, None

    def keep(self, settings: Hashable, picture: Content, encoding: Encoding) -> None:
        if self.room is None:
            self.room = 0
            with suppress(StepAside):
                self.room = ENCODINGS_SHARE * min(free_memory(picture.tensors[0].device), _flags.current().max_memory)
        self.room -= sum(each.nbytes for each in (*picture.tensors, *encoding.tensors))
        if self.room >= 0:
            self.encodings[settings, picture.copied()] = encoding


def each_picture_once(inspected: Inspected, towers: Sequence[int], memory: PictureMemory) -> ModelPatch:
    modules = inspected.modules.all
    return ModelPatch(forwards={modules[number]: OnDistinctPictures(inspected, number, memory) for number in towers})


class OnDistinctPictures:
    """Stands for a tower's `forward`."""

    def __init__(self, inspected: Inspected, number: int, memory: PictureMemory) -> None:
        self._module, self._memory = inspected.modules.all[number], memory
        self._forward = self._module.forward
        self._sharded = inspected.findings.engine.joint_forward  # Every rank then has to make the same calls.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._on_distinct_pictures(TowerCall(self._forward, args, kwargs))
        except StepAside:
            return self._forward(*args, **kwargs)

    def _on_distinct_pictures(self, call: TowerCall) -> Any:
        modules, numbers = Modules(self._module), dict[Content, int]()
        order = [numbers.setdefault(each, len(numbers)) for each in contents(call.tensors, call.counts)]
        if self._sharded or modules.trained_parameters or modules.having(ADAPTER_SWITCH):
            require(len(numbers) != len(order), "all pictures differ")
            return joined(call.encoded([each.tensors for each in numbers]), order)

        device = call.pictures[0][0].device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        settings = self._module, self._module.training, autocast, call.settings
        known = {each: self._memory.encodings.get((settings, each)) for each in numbers}
        if missing := [each for each, encoding in known.items() if encoding is None]:
            streams = RandomStreams(device)
            # Checkpointing's hook would give even a frozen tower a backward pass.
            with torch.no_grad(), checkpoints.switched_off(modules):
                new = dict(zip(missing, call.encoded([each.tensors for each in missing]), strict=True))
            for picture, encoding in () if streams.have_moved() else new.items():  # Dropout draws anew each time.
                self._memory.keep(settings, picture, encoding)
            known |= new
        return joined([each for each in known.values() if each], order)
