"""Other `forward` methods and settings for a model's modules, which hold for one call and its recomputation."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from replacements._model import checkpoints
from replacements._model.modules import Modules
from replacements._model.swap import swapped

Forward = Callable[..., Any]
Scope = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class ModelPatch:
    """Its parts are applied in this order. The first two also hold wherever a checkpointed layer is recomputed."""

    settings: tuple[Scope, ...] = ()
    """Those that all layers share, such as which attention runs."""
    forwards: Mapping[nn.Module, Forward] = field(default_factory=dict)
    """These modules run another `forward`."""
    changes: tuple[Scope, ...] = ()
    """Those around the layers, such as the head."""

    def __add__(self, other: "ModelPatch") -> "ModelPatch":
        forwards = {**self.forwards, **other.forwards}
        return ModelPatch(self.settings + other.settings, forwards, self.changes + other.changes)

    @contextmanager
    def applied(self, checkpointed: Modules | None = None) -> Iterator[None]:
        """`checkpointed` are the model's modules, if the call may have a backward pass."""

        @functools.cache
        def forwards_in(owner: nn.Module) -> dict[nn.Module, Forward]:
            inside = Modules(owner).all if self.forwards else ()
            return {each: self.forwards[each] for each in inside if each in self.forwards}

        @contextmanager
        def in_layers(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
            with _shared(settings), swapped("forward", forwards.items()):
                yield

        settings = self.settings
        with ExitStack() as undo:
            undo.enter_context(in_layers(self.forwards))
            if checkpointed is not None and (settings or self.forwards):
                undo.enter_context(checkpoints.running_within(checkpointed, lambda it: in_layers(forwards_in(it))))
            for change in self.changes:
                undo.enter_context(change())
            yield


def around(wrappers: Mapping[nn.Module, Forward]) -> ModelPatch:
    """Each wrapper gets its module's present `forward`, and then the arguments."""

    def wrapped(forward: Forward, wrapper: Forward) -> Forward:
        @functools.wraps(forward)  # `generate` reads the signature, to know which arguments a model takes.
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(forward, *args, **kwargs)

        return replacement

    return ModelPatch(forwards={module: wrapped(module.forward, wrapper) for module, wrapper in wrappers.items()})


@contextmanager
def cudnn_attention_off() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, which takes up to a second."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


_lock = threading.Lock()
_undo_shared = ExitStack()
_sharers = 0


@contextmanager
def _shared(settings: tuple[Scope, ...]) -> Iterator[None]:
    """Autograd has a thread for each GPU, so recomputations can overlap. Whichever leaves last undoes the settings."""
    global _sharers
    if not settings:
        yield
        return
    with _lock:
        _sharers += 1
        for setting in settings:
            _undo_shared.enter_context(setting())
    try:
        yield
    finally:
        with _lock:
            _sharers -= 1
            if _sharers == 0:
                _undo_shared.close()
