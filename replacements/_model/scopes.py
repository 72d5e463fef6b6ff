"""Process-wide settings that hold while a model call runs, and again while its layers are recomputed."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

_lock = threading.Lock()
_undo = ExitStack()
_users = 0


@contextmanager
def cudnn_attention_off() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, which takes up to a second."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextmanager
def call_scope(*changes: AbstractContextManager[None]) -> Iterator[None]:
    """For a call of a shape of our own, or its recomputation: `changes` hold, and cuDNN's attention is off.

    Autograd has a thread for each GPU, so recomputations can overlap. Whichever leaves last undoes it all.
    """
    global _users
    with _lock:
        _users += 1
        for change in (*changes, cudnn_attention_off()):
            _undo.enter_context(change)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()
