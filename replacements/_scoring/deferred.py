"""Skipping under a loss that we do not know: the backward pass of idle rows runs only if a gradient reaches them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from replacements._model.graph import nodes_behind, without_hooks


def deferred(scores: tuple[Tensor, ...], on_gradient: Callable[[], None]) -> tuple[Tensor, ...]:
    """The same scores, with the same gradient. Autograd sees one node between them and the parameters."""
    nodes = nodes_behind(*scores)
    # A reentrant checkpoint, such as one in a model's own code, hides its parameters from the graph.
    if not nodes or any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        return scores
    parameters = [node.variable for node in nodes if hasattr(node, "variable")]
    copies: tuple[Tensor, ...] = _Deferred.apply(scores, on_gradient, *parameters)  # type: ignore[no-untyped-call]
    return copies


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: tuple[Tensor, ...], on_gradient: Callable[[], None], *parameters: Tensor) -> Any:
        ctx.on_gradient, ctx.parameters = on_gradient, parameters
        ctx.save_for_backward(*scores)  # So that their graph is freed when autograd frees the rest.
        ctx.set_materialize_grads(False)
        return tuple(each.detach().clone() for each in scores)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [(score, it) for score, it in zip(ctx.saved_tensors, gradients, strict=True) if it is not None]
        trained = [each for each in ctx.parameters if each.requires_grad]  # The loss may have frozen some since.
        found = {}
        if trained and any(gradient.any() for _, gradient in given):
            ctx.on_gradient()
            scores, upstream = zip(*given, strict=True)
            # The loss may run several backward passes.
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
            with without_hooks(trained):
                found = dict(zip(trained, torch.autograd.grad(scores, trained, upstream, **options), strict=True))
        return None, None, *map(found.get, ctx.parameters)
