"""Lets a layer run in another way than module by module, under DeepSpeed's ZeRO."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from replacements._distributed.sharding import has_zero_shards, have_hooks


def gathered_together(module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Under ZeRO-3, `module` gathers all the weights in it, and the modules in it make no collective call.

    `forward` may then call them any number of times, or read their weights without calling them.
    """
    if not has_zero_shards(module):
        return forward
    for parameter in module.parameters():
        sys.modules["deepspeed"].zero.register_external_parameter(module, parameter)
    inside = [vars(each) for each in module.modules() if each is not module]
    tables = [(state, name) for state in inside for name in ("_forward_hooks", "_forward_pre_hooks")]

    def run(*args: Any, **kwargs: Any) -> Any:
        before = [state[name] for state, name in tables]
        try:
            for state, name in tables:
                state[name] = {key: hook for key, hook in state[name].items() if have_hooks([{key: hook}])}
            return forward(*args, **kwargs)
        finally:
            for (state, name), hooks in zip(tables, before, strict=True):
                state[name] = hooks

    return run


def reduced_together(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The layer's gradients arrive at the end of its backward pass, in one order whichever way `forward` runs.

    ZeRO fills its buckets as they arrive, and adds up the ranks' buckets without a look at what is in them.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        weights = (each for each in layer.parameters() if each.requires_grad)
        states = _Last.apply(args[0] if args else kwargs["hidden_states"], *weights)  # type: ignore[no-untyped-call]
        return forward(states, *args[1:], **kwargs) if args else forward(**kwargs | {"hidden_states": states})

    return run


class _Last(torch.autograd.Function):
    """It adds nothing to the weights' gradients, but autograd holds each back until this has run."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, *weights: Tensor) -> Tensor:
        return states.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
