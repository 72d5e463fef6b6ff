"""Moves tokens between a prefix tree and padded rows, so that each module can run in the layout that suits it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import Indices, PrefixTree
from replacements._model.patch import Forward


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Through plain tuples only: a layer may hand a list or a dictionary on, to be filled."""
    if type(value) is tuple:
        return tuple(map_tensors(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def map_arguments(
    function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return map_tensors(function, args), {name: map_tensors(function, each) for name, each in kwargs.items()}


def padded_paths(paths: Sequence[Indices], width: int) -> Indices:
    """[rows, width]. A row's last token fills it up: in a causal model, padding on the right reaches nothing."""
    return np.stack([path.take(np.arange(width), mode="clip") for path in paths])


class Rows:
    """A tree's sequences as a batch, padded on the right."""

    def __init__(self, tree: PrefixTree, device: torch.device, width: int | None = None) -> None:
        paths = [tree.paths[number] for number in range(len(tree.paths))]
        self.places = padded_paths(paths, width or max(map(len, paths)))
        """The tree's token at each place."""
        self.firsts: Indices = np.unique(self.places, return_index=True)[1]
        """Each of the tree's tokens at its first place, counted through all rows."""
        self._tokens = len(tree.tokens)
        self._spread = Gather(self.places.ravel(), self._tokens, device)
        self._select = Gather(self.firsts, self.places.size, device)

    def from_tree(self, values: Tensor) -> Tensor:
        """A tensor that does not have the tree's tokens is left as it is."""
        if values.shape[:2] == (1, self._tokens):
            return self._spread(values.squeeze(0)).view(*self.places.shape, *values.shape[2:])
        return values

    def to_tree(self, values: Tensor) -> Tensor:
        if values.shape[:2] == self.places.shape:
            return self._select(values.flatten(0, 1)).unsqueeze(0)
        return values

    def on_rows(self, forward: Forward) -> Forward:
        """For a module that mixes tokens, in a model that runs on the tree."""
        return _converted(forward, self.from_tree, self.to_tree)

    def on_distinct_tokens(self, forward: Forward) -> Forward:
        """For a position-wise module, in a model that runs on the rows. Some take their tokens as a flat list."""

        def select(values: Tensor) -> Tensor:
            return self._select(values) if values.shape[:1] == (self.places.size,) else self.to_tree(values)

        def spread(values: Tensor) -> Tensor:
            is_flat = values.shape[:1] == (self._tokens,) and values.shape[:2] != (1, self._tokens)
            return self._spread(values) if is_flat else self.from_tree(values)

        converted = _converted(forward, select, spread)

        def run(*args: Any, **kwargs: Any) -> Any:
            first = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            # Some models lengthen their rows themselves.
            has_our_rows = first.shape[:2] == self.places.shape or len(first) == self.places.size
            return (converted if has_our_rows else forward)(*args, **kwargs)

        return run

    def with_equal_copies(self, forward: Forward) -> Forward:
        """For the first layer. Noise that was drawn before it must not tell the copies of a token apart."""

        def equalised(values: Tensor) -> Tensor:
            has_our_rows = values.is_floating_point() and values.shape[:2] == self.places.shape
            return self.from_tree(self.to_tree(values)) if has_our_rows else values

        return _converted(forward, equalised)


def _converted(
    forward: Forward, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor] = lambda values: values
) -> Forward:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_arguments(before, args, kwargs)
        return map_tensors(after, forward(*args, **kwargs))

    return run
