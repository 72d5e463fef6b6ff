"""Reads autograd's graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def nodes_behind(*tensors: Tensor) -> list[Any]:
    """Every node that their backward pass would run."""
    nodes: list[Any] = list(dict.fromkeys(each.grad_fn for each in tensors if each.grad_fn is not None))
    seen = {None, *nodes}
    for node in nodes:  # It grows as it is read.
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


@contextmanager
def without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """A hook is to see a parameter's whole gradient once, in the outer backward pass."""
    tables = [(each._backward_hooks, dict(each._backward_hooks)) for each in parameters if each._backward_hooks]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
