"""Finds a function that TRL's methods call, and that the user's script has replaced. It loads with TRL."""

from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from replacements._model.origin import package_of, users_part

# One only times a call, and the other only chooses among TRL's kernels.
_WITHOUT_EFFECT = {"profiling_context", "_use_triton"}


class Helpers:
    """All that some functions reach by a global's name, within TRL, as it is bound now."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._bound: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._foreign: str | None = None
        reached = [part for each in functions for part in _with_wrapped(each)]
        for helper in reached:  # It grows as it is read.
            for table, name in _names_in(helper):
                value = table.get(name)
                self._bound[id(helper if isinstance(helper, type) else table), name] = table, name, value
                if value is not None and users_part(value) is not None:  # Replaced before the trainer's import.
                    self._foreign = name
                elif package_of(value) == "trl":
                    reached += [part for part in _with_wrapped(value) if not any(part is it for it in reached)]

    def replaced(self) -> str | None:
        """The name of one that is not what TRL has bound."""
        changed = [name for table, name, it in self._bound.values() if table.get(name) is not it]
        return changed[0] if changed else self._foreign


def _with_wrapped(code: Any) -> Iterator[Any]:
    while code is not None:
        code = getattr(code, "__func__", code)
        if isinstance(code, FunctionType | type) and package_of(code) == "trl":
            yield code
        code = getattr(code, "__wrapped__", None)


def _names_in(helper: Any) -> list[tuple[Mapping[str, Any], str]]:
    if isinstance(helper, type):  # An autograd function.
        return [(vars(helper), name) for name in ("forward", "backward", "apply")]
    codes: list[CodeType] = [helper.__code__]
    for code in codes:  # It grows as it is read.
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    names = {name for code in codes for name in code.co_names} - _WITHOUT_EFFECT
    return [(helper.__globals__, name) for name in sorted(names) if callable(helper.__globals__.get(name))]
