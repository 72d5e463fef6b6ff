"""Finds a model's last linear layer, and runs the model with something else in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed import sharding
from replacements._model.modules import HOOKS
from replacements._model.swap import swapped
from replacements._ops.backends.base import FLOAT_DTYPES
from replacements._step_aside import OwnLogits, StepAside


class LogitRule(NamedTuple):
    scale: float
    softcap: float | None

    def apply(self, products: Tensor) -> Tensor:
        scaled = products * self.scale
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)


class FusedHead(NamedTuple):
    linear: nn.Linear
    rule: LogitRule


def plain_head(model: Any) -> nn.Linear:
    """The output layer, if it is nothing but `hidden @ weight.T + bias`.

    Values cannot show that: a fresh adapter on the head changes no logit, yet has to train.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if type(head).__name__ == "ModulesToSaveWrapper" and not _is_intercepted(head):
        head = _running_copy(head)
    if not isinstance(head, nn.Linear) or sharding.own_type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise OwnLogits(f"the model's head is a {kind}, not a plain linear layer")
    if _has_hooks(head):
        raise OwnLogits("the model's head has hooks")
    forward = getattr(head, _forward_name(head))
    if getattr(forward, "__func__", None) is not nn.Linear.forward and not runs_in_float32(head):
        raise OwnLogits("the forward method of the model's head was replaced")
    if (values := type(sharding.local_values(model, head.weight))) is not Tensor:
        raise StepAside(f"the head's weight is a {values.__name__}, not a plain tensor")
    if head.weight.dtype not in FLOAT_DTYPES:
        raise StepAside(f"the head's weight is {head.weight.dtype}")
    return head


def _has_hooks(module: nn.Module) -> bool:
    return sharding.have_hooks(getattr(module, kind) for kind in HOOKS)


def _is_intercepted(wrapper: Any) -> bool:
    return "forward" in vars(wrapper) or _has_hooks(wrapper)


def _running_copy(wrapper: Any) -> Any:
    """peft's `modules_to_save` hands each call to the original, or to the active adapter's copy of it."""
    active = wrapper.active_adapters
    saved = not wrapper.disable_adapters and active and all(name in wrapper.modules_to_save for name in active)
    return wrapper.modules_to_save[active[0]] if saved else wrapper.original_module


def vocabulary_of(head: nn.Linear) -> int:
    """Not `out_features`, which is wrong on the copy that peft makes of a tied head."""
    return sharding.whole_shape(head.weight)[0]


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
    vocabulary = vocabulary_of(head)  # Read during a call, a weight would be gathered once more by ZeRO-3.

    def keep_results(module: nn.Module, arguments: Any, output: tuple[Tensor, ...]) -> Tensor:
        results.append(output)
        # For the code after the head to work on. NaN, so that any use of it shows.
        return torch.full((1, 1, vocabulary), torch.nan, device=output[0].device)

    def return_results(module: nn.Module, arguments: Any, output: Any) -> Any:
        return results.pop(), getattr(output, "router_logits", None)

    with (
        swapped(_forward_name(head), [(head, run)]),
        head.register_forward_hook(keep_results),
        model.register_forward_hook(return_results, prepend=True),
        sharding.outputs_uncast(model, head),
    ):
        yield
