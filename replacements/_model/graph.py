"""Reads autograd's graph."""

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
