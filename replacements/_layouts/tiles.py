"""Runs a position-wise module a tile of tokens at a time, so that its wide activations never exist all at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._layouts.rows import map_tensors
from replacements._model.graph import without_hooks
from replacements._model.patch import Forward
from replacements._model.random_streams import RandomStreams, forked_random_streams


def on_one_row(forward: Forward) -> Forward:
    """A position-wise `forward` gets its batch as one row, so that only one size varies."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not _is_only_states(args, kwargs) or len(args[0]) == 1:
            return forward(*args, **kwargs)
        batch, row = args[0].shape[:2], args[0].flatten(0, 1).unsqueeze(0)
        return map_tensors(
            lambda it: it.view(*batch, *it.shape[2:]) if it.shape[:2] == row.shape[:2] else it, forward(row)
        )

    return run


def in_tiles(module: nn.Module, forward: Forward, tile: int) -> Forward:
    """`forward` takes [1, tokens, size]. Each tile runs again in the backward pass."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not _is_only_states(args, kwargs) or args[0].size(1) <= tile:
            return forward(*args, **kwargs)
        (states,), kind = args, args[0].device.type
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def on_tile(part: Tensor) -> Any:
            # A cached cast would have no graph, or would sum the tiles' gradients in half precision.
            with torch.autocast(kind, *autocast, cache_enabled=False):
                return forward(part)

        tiles = -(-states.size(1) // tile)
        tiling = _Tiling(on_tile, tiles, RandomStreams(states.device))
        with torch.no_grad():
            first, *others = states.tensor_split(tiles, 1)
            first = on_tile(first)
        if not isinstance(first, Tensor):  # A mixture of experts may also return its router's logits.
            return forward(states)
        # A checkpoint's recomputation stops at the last tensor saved, so it can leave the other tiles out.
        weights = [each for each in module.parameters() if each.requires_grad]
        output: Tensor = _Tiled.apply(tiling, first, states, *weights)  # type: ignore[no-untyped-call]
        for target, part in zip(output.data.tensor_split(tiles, 1)[1:], others, strict=True):
            with torch.no_grad():
                target.copy_(on_tile(part))
        return output

    return run


def _is_only_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].ndim == 3


class _Tiling(NamedTuple):
    run: Callable[[Tensor], Tensor]
    tiles: int
    """Their number. They are of one size, to within a token."""
    streams: RandomStreams
    """As they were before the first tile, for dropout."""


class _Tiled(torch.autograd.Function):
    """Its output has only the first tile filled in. The weights' gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, first: Tensor, states: Tensor, *weights: Tensor) -> Tensor:
        ctx.tiling, ctx.weights = tiling, weights
        ctx.save_for_backward(states)
        output = first.new_empty(1, states.size(1), first.size(2))
        output[:, : first.size(1)] = first
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (states,), (run, tiles, streams), weights = ctx.saved_tensors, ctx.tiling, ctx.weights
        of_states, totals = torch.empty_like(states), dict[int, Tensor]()
        with forked_random_streams(states.device), without_hooks(weights):
            streams.restore()
            for part, given, target in zip(
                *(it.tensor_split(tiles, 1) for it in (states, upstream, of_states)), strict=True
            ):
                with torch.enable_grad():
                    output = run(leaf := part.detach().requires_grad_())
                own, *found = torch.autograd.grad(output, [leaf, *weights], given, allow_unused=True)
                target.copy_(own)
                for at, each in enumerate(found):
                    if each is not None:
                        wide = torch.promote_types(each.dtype, torch.float32)
                        totals[at] = totals[at].add_(each) if at in totals else each.to(wide, copy=True)
                found.clear()  # Before the next tile has its own.
        return None, None, of_states, *map(totals.get, range(len(weights)))
