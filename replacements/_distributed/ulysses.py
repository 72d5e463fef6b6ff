"""Sequence parallelism, as in DeepSpeed-Ulysses: each rank of a group runs one slice of a packed row.

Outside attention a rank holds every head of its own tokens. Inside, it holds its own heads of every token.
"""

import math
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replacements._step_aside import StepAside

_Value = TypeVar("_Value")

_groups: WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]] = WeakKeyDictionary()


def own_group(size: int, timeout: timedelta) -> dist.ProcessGroup:
    """Neighbouring ranks, which a launcher puts on one machine. They wait here for each other's generation."""
    assert dist.group.WORLD is not None
    by_size = _groups.setdefault(dist.group.WORLD, {})
    if size not in by_size:
        by_size[size], _ = dist.new_subgroups(size, timeout=timeout)
    return by_size[size]


def gathered(value: _Value, group: dist.ProcessGroup, device: torch.device) -> list[_Value]:
    """Each rank's value, in the order of the ranks, with its tensors on `device`."""
    from accelerate.utils import send_to_device

    values: list[Any] = [None] * group.size()
    # A pickled tensor would come back on its sender's GPU.
    dist.all_gather_object(values, send_to_device(value, "cpu"), group=group)
    return [send_to_device(each, device) for each in values]


class Split:
    def __init__(self, group: dist.ProcessGroup, total: int) -> None:
        self._group = group
        self._ranks, self._rank = group.size(), group.rank()
        self.total = total
        self.length = -(-total // self._ranks)
        """The length of each slice. Filler after the row's end makes them equal, and never reaches attention."""
        self.start = self._rank * self.length
        self._filler = self.length * self._ranks - total

    def own_slice(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes inputs shaped [1, total]. The filler repeats the last token."""
        device = inputs["input_ids"].device
        indices = torch.arange(self.start, self.start + self.length, device=device).clamp(max=self.total - 1)
        return {name: values[:, indices] for name, values in inputs.items()}

    def summed(self, values: Tensor) -> Tensor:
        """The sum over the group. Every rank then computes one loss, so each already has the sum's whole gradient."""
        total: Tensor = _Sum.apply(values, self._group)  # type: ignore[no-untyped-call]
        return total

    def joined(self, values: Tensor) -> Tensor:
        """[slice, size] on each rank becomes [total, size] on all."""
        after = self.total + self._filler - self.start - self.length
        return self.summed(nn.functional.pad(values, (0, 0, self.start, after)))[: self.total]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[slice, heads, size] becomes [total, own heads, size], in one exchange."""
        if query.size(1) % self._ranks:
            raise StepAside(f"a layer has {query.size(1)} attention heads, which {self._ranks} does not divide")
        # A key head that the query heads of several ranks use goes to each of them.
        copies = math.lcm(key.size(1), self._ranks) // key.size(1)
        if copies > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        originals = (query, key, value)
        parts = [each.unflatten(1, (self._ranks, -1)).transpose(0, 1).flatten(2) for each in originals]
        received = self._exchanged(torch.cat(parts, dim=2)).flatten(0, 1)[: self.total]
        query, key, value = (
            part.unflatten(1, (-1, like.size(2))).to(like.dtype)
            for part, like in zip(received.split([part.size(2) for part in parts], dim=1), originals, strict=True)
        )
        return query, key, value

    def to_positions(self, output: Tensor) -> Tensor:
        """[total, own heads, size] becomes [slice, heads, size]."""
        whole = nn.functional.pad(output, (0, 0, 0, 0, 0, self._filler)) if self._filler else output
        return self._exchanged(whole.unflatten(0, (self._ranks, -1))).transpose(0, 1).flatten(1, 2)

    def own_heads(self, values: Tensor) -> Tensor:
        """This rank's part of a tensor that has one entry for each head."""
        return values.chunk(self._ranks)[self._rank]

    def _exchanged(self, parts: Tensor) -> Tensor:
        received: Tensor = _AllToAll.apply(parts, self._group)  # type: ignore[no-untyped-call]
        return received


class _AllToAll(torch.autograd.Function):
    """Part `i` goes to rank `i`, and the gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_to_all(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


def _all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return received


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
