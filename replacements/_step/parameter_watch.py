"""Notices what code that we do not know does with parameters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily


class ParameterWatch(TorchFunctionMode):
    def __init__(self, before_use: Callable[[str], None]) -> None:
        """`before_use` is given the name of each function, method or attribute that is about to get a parameter.

        An attribute that is set gets a trailing underscore, like a method that works in place.
        A backward pass counts too, as `backward`.
        """
        super().__init__()
        self._before_use = before_use

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") == "backward":
            self._before_use("backward")
        for argument in args:
            first = argument[0] if isinstance(argument, list | tuple) and argument else argument
            if isinstance(first, nn.Parameter):
                is_attribute = func.__name__ in ("__get__", "__set__")
                name = getattr(func.__self__ if is_attribute else func, "__name__", "")
                self._before_use(f"{name}_" if func.__name__ == "__set__" else name)
                break
        return func(*args, **kwargs or {})

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _pop_mode_temporarily():
            yield
