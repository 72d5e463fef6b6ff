"""A layer's arguments, taken apart."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Hashable, ...]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Unlike torch's, this looks into any mapping: Gemma 4 passes keys on in one of its own."""
    if not isinstance(value, Tensor) and isinstance(value, tuple | list | Mapping):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def settings_in(arguments: dict[Path, Any]) -> dict[Path, Any]:
    """What a trace has baked in of them."""
    return {path: it if isinstance(it, int | float | str) else type(it) for path, it in arguments.items()}
