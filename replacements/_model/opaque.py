"""Calls that a compiled layer makes as they are: attention, mixers, experts and other packages' kernels."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


def opaque(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if (interceptor := _interceptor.get()) is None:
            return function(*args, **kwargs)
        with intercepted(None):
            result: _Result = interceptor(marked, args, kwargs)
        return result

    return marked


@contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """In here `interceptor` gets each outermost call of an opaque function, with its arguments, and may make it."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)
