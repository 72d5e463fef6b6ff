"""Finds a model's last linear layer, and runs the model with something else in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from replacements._distributed import sharding
from replacements._model.swap import swapped
from replacements._ops.backends.base import FLOAT_DTYPES
from replacements._step_aside import OwnLogits, StepAside

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def plain_head(model: Any) -> nn.Linear:
    """The output layer, if it is nothing but `hidden @ weight.T + bias`.

    Values cannot show that: a fresh adapter on the head changes no logit, yet has to train.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not isinstance(head, nn.Linear) or sharding.own_type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise OwnLogits(f"the model's head is a {kind}, not a plain linear layer")
    if any(sharding.has_foreign_hooks(getattr(head, hooks)) for hooks in _HOOKS):
        raise OwnLogits("the model's head has hooks")
    forward = getattr(head, _forward_name(head))
    if getattr(forward, "__func__", None) is not nn.Linear.forward and not runs_in_float32(head):
        raise OwnLogits("the forward method of the model's head was replaced")
    if (values := type(sharding.local_values(model, head.weight))) is not Tensor:
        raise StepAside(f"the head's weight is a {values.__name__}, not a plain tensor")
    if head.weight.dtype not in FLOAT_DTYPES:
        raise StepAside(f"the head's weight is {head.weight.dtype}")
    return head


def runs_in_float32(head: nn.Linear) -> bool:
    """Whether TRL's `cast_lm_head_to_fp32` is at work."""
    forward = getattr(head, _forward_name(head))
    origin = (getattr(forward, "__module__", None), getattr(forward, "__name__", None))
    return origin == ("trl.trainer.grpo_trainer", "cast_forward_to_fp32")


def _forward_name(head: nn.Linear) -> str:
    # accelerate's device hook wraps `forward`, and has to keep moving inputs and loading weights.
    wrapped = hasattr(head, "_hf_hook") and getattr(vars(head).get("forward"), "__wrapped__", None) is not None
    return "_old_forward" if wrapped and hasattr(head, "_old_forward") else "forward"


@contextmanager
def head_replaced(model: nn.Module, head: nn.Linear, run: Callable[[Tensor], tuple[Tensor, ...]]) -> Iterator[None]:
    """In here `model(...)` returns `(run(the head's input), router logits or None)`.

    The results leave as the model's own output, since that is where an engine looks for the graph. They pass through
    its hooks on the head too, which gather a sharded weight for `run`, and again for the backward pass.
    """
    results: list[tuple[Tensor, ...]] = []

    def keep_results(module: nn.Module, arguments: Any, output: tuple[Tensor, ...]) -> Tensor:
        results.append(output)
        # For the code after the head to work on. NaN, so that any use of it shows.
        return torch.full((1, 1, head.out_features), torch.nan, device=output[0].device)

    def return_results(module: nn.Module, arguments: Any, output: Any) -> Any:
        return results.pop(), getattr(output, "router_logits", None)

    with (
        swapped(_forward_name(head), [(head, run)]),
        head.register_forward_hook(keep_results),
        model.register_forward_hook(return_results, prepend=True),
        sharding.outputs_uncast(model, head),
    ):
        yield
