"""Keeps the depth of Python's stack from deciding a run's speed.

CPython 3.11 and later hold frames in chunks of 16 KB. A call that crosses into a new chunk maps it, and its return
unmaps it (python/cpython#142183). If our wrappers move that edge into a model's layers, each pass takes a third longer.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def with_stack_room(
    function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Calls `function`, with a thousand or so frames below it in one chunk."""
    return function(*args, **kwargs)


# A frame of just over 256 KB gets a chunk of 512 KB, and leaves the other half to those that it calls.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**15)
