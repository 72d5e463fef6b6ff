"""Cuts a vision tower's arguments and output into pictures, and joins them again.

A picture here is what the tower encodes on its own: an entry of its batch, such as a tile, or the patches of one grid.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import Indices
from replacements._model.patch import Forward
from replacements._step_aside import StepAside


class Encoding(NamedTuple):
    """A tower's output, or one picture's part of it."""

    leaves: list[Any]
    structure: Any
    kind: Any = None
    """The class of one of transformers' outputs. It may hold keys that its constructor does not take."""

    @classmethod
    def of(cls, output: Any) -> "Encoding":
        from transformers.utils import ModelOutput

        if isinstance(output, ModelOutput):
            return cls(*_pytree.tree_flatten(dict(output)), type(output))
        return cls(*_pytree.tree_flatten(output))

    def as_output(self) -> Any:
        plain = _pytree.tree_unflatten(self.leaves, self.structure)
        if self.kind is None:
            return plain
        output = self.kind.__new__(self.kind)
        for name, value in plain.items():
            output[name] = value
        return output

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.leaves if isinstance(each, Tensor)]

    def having(self, tensors: Sequence[Tensor]) -> "Encoding":
        return self._replace(leaves=_replaced(self.leaves, tensors))


class TowerCall:
    """Raises StepAside if the arguments cannot be cut into pictures."""

    def __init__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._forward = forward
        self._leaves, self._structure = _pytree.tree_flatten((args, kwargs))
        tensors = [each for each in self._leaves if isinstance(each, Tensor)]
        plain = all(isinstance(each, Tensor | int | float | str | None) for each in self._leaves)
        has_pixels = tensors and tensors[0].is_floating_point() and tensors[0].numel()
        if not (plain and has_pixels and all(each.ndim and not each.requires_grad for each in tensors)):
            raise StepAside("the vision tower's arguments are not pixels and settings")
        sizes = _sizes(tensors)
        if any(len(each) not in (sum(sizes), len(sizes)) for each in tensors):
            raise StepAside("the vision tower's arguments do not have a part for each picture")
        self.tensors, self.counts = (
            tensors,
            [sizes if len(each) == sum(sizes) else [1] * len(sizes) for each in tensors],
        )
        parts = [each.split(counts) for each, counts in zip(tensors, self.counts, strict=True)]
        self.pictures = list(zip(*parts, strict=True))
        # A model may hand its decoder's `use_cache` to the tower too, in the update and not in generation.
        own = {name: value for name, value in kwargs.items() if name != "use_cache"}
        leaves = _pytree.tree_leaves((args, own))
        self.settings = len(args), tuple(own), tuple(each for each in leaves if not isinstance(each, Tensor))

    def whole(self, pictures: Sequence[Sequence[Tensor]]) -> Encoding:
        tensors = [torch.cat(parts) for parts in zip(*pictures, strict=True)]
        args, kwargs = _pytree.tree_unflatten(_replaced(self._leaves, tensors), self._structure)
        encoding = Encoding.of(self._forward(*args, **kwargs))
        if not all(isinstance(each, Tensor | None) for each in encoding.leaves):
            raise StepAside("the vision tower's output is not made of tensors")
        return encoding

    def encoded(self, pictures: Sequence[Sequence[Tensor]]) -> list[Encoding]:
        """A tower gives each picture one entry, or entries in proportion to its patches, which it may merge."""
        encoding, patches = self.whole(pictures), patches_of(pictures)
        parts = []
        for each in encoding.tensors:
            shares = np.ones_like(patches) if len(each) == len(pictures) else patches
            if (shares * len(each) % shares.sum()).any():
                raise StepAside("the vision tower's output is not in proportion to its pictures")
            parts.append(each.split((shares * len(each) // shares.sum()).tolist()))
        return [encoding.having(own) for own in zip(*parts, strict=True)]


def patches_of(pictures: Sequence[Sequence[Tensor]]) -> Indices:
    """Each picture's entries among the pixels. Of padded patches, those with a position: padding's is -1."""
    pixels = pictures[0][0]
    for at, each in enumerate(pictures[0]):
        if pixels.ndim == 3 and each.shape == (1, pixels.size(1), 2) and not each.is_floating_point():
            return (torch.cat([picture[at] for picture in pictures]) >= 0).all(2).sum(1).cpu().numpy()
    return np.array([len(picture[0]) for picture in pictures])


def joined(encodings: list[Encoding], order: list[int]) -> Any:
    """The tower's output for these pictures, in this order."""

    @functools.cache
    def spread(sizes: tuple[int, ...], device: torch.device) -> Gather:
        own = np.split(np.arange(sum(sizes)), np.cumsum(sizes))
        return Gather(np.concatenate([own[number] for number in order]), sum(sizes), device)

    tensors = []
    for parts in zip(*(each.tensors for each in encodings), strict=True):
        if len({part.shape[1:] for part in parts}) > 1:
            raise StepAside("the vision tower pads its output to the largest picture")
        tensors.append(spread(tuple(map(len, parts)), parts[0].device)(torch.cat(parts)))
    return encodings[0].having(tensors).as_output()


def _sizes(tensors: list[Tensor]) -> list[int]:
    """Each picture's entries among the pixels: one, or the patches of its grid of (frames, height, width)."""
    for grid in tensors[1:]:
        if grid.shape[1:] == (3,) and not grid.is_floating_point():
            patches: list[int] = grid.prod(1).tolist()
            if sum(patches) == len(tensors[0]):
                return patches
    return [1] * len(tensors[0])


def _replaced(leaves: list[Any], tensors: Sequence[Tensor]) -> list[Any]:
    new = iter(tensors)
    return [next(new) if isinstance(each, Tensor) else each for each in leaves]
