"""Compares a compiled module with the eager one on the survey's tokens: its outputs, and its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from replacements._model.graph import without_hooks
from replacements._model.modules import Modules
from replacements._model.precision import precision_of
from replacements._probes.harness import with_gradient
from replacements._probes.tolerance import GROSS, TOLERANCE, relative_errors, typical
from replacements._step_aside import require

_Way = Callable[..., Any]
_ROUNDINGS = 2  # A compiled layer keeps its sums in float32, where the eager one rounds each.


def require_same(module: nn.Module, compiled: _Way, eager: _Way, args: Any, kwargs: Any, *, trains: bool) -> None:
    flat, structure = _pytree.tree_flatten((args, kwargs))
    at, states = next((at, each) for at, each in enumerate(flat) if isinstance(each, Tensor))
    weights = [each for each in module.parameters() if each.requires_grad and trains]
    precision = precision_of(Modules(module), states)

    def outcome(way: _Way) -> list[Tensor]:
        """The output, and then the gradients of the states and of all weights, each with a row for a token."""
        leaf = states.detach().requires_grad_(trains)
        args, kwargs = _pytree.tree_unflatten([*flat[:at], leaf, *flat[at + 1 :]], structure)
        with with_gradient() if trains else torch.no_grad(), without_hooks(weights):
            output = next(each for each in _pytree.tree_leaves(way(*args, **kwargs)) if isinstance(each, Tensor))
            if not trains:
                return [output]
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
            of_states, *of_weights = torch.autograd.grad(output, [leaf, *weights], upstream, materialize_grads=True)
        # Some entries of each, since a layer's gradients may be large.
        samples = [each.flatten()[:: each.numel() // 4096 | 1].float() for each in of_weights]
        return [output.detach(), of_states, torch.cat([*samples, of_states.new_zeros(1).float()]).unsqueeze(0)]

    actual, expected = ([each.flatten(0, -2).float() for each in outcome(way)] for way in (compiled, eager))
    # A layer adds to its input, and a large input would hide a fault in what it adds.
    before = states.flatten(0, -2) if states.flatten(0, -2).shape == expected[0].shape else 0
    change = torch.minimum((expected[0] - before).norm(dim=1), expected[0].norm(dim=1))
    rounding = _ROUNDINGS * torch.finfo(precision).eps * expected[0].norm(dim=1)
    errors = ((actual[0] - expected[0]).norm(dim=1) - rounding) / change.clamp(min=1e-30)
    require(typical(errors, precision) <= TOLERANCE[precision].output, "compiled, it gives another result")
    # In half precision, rounding may send a token to another expert, whose weights then differ.
    of_weights = TOLERANCE[precision].gradient if precision == torch.float32 else GROSS
    for one, other, limit in zip(actual[1:], expected[1:], (TOLERANCE[precision].gradient, of_weights), strict=False):
        require(typical(relative_errors(one, other), precision) <= limit, "compiled, it gives another gradient")
