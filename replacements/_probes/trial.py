"""One call of a model on a few tokens, with all that a probe compares: each layer's output, and gradients."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from replacements._model import checkpoints
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules, layers_of
from replacements._model.patch import ModelPatch, Scope
from replacements._model.precision import noting_precision
from replacements._model.swap import swapped, without_own_router_loss
from replacements._probes.harness import embedding_gradients

Outputs = dict[tuple[int, int], Tensor]
"""By a layer's number, and how often it had run before. Each tensor has the call's tokens as its first dimension."""
STATES = (-1, 0)
"""Among the outputs, the states that reach the head. Where no head can be found, the logits."""

_MASKED_LOGIT = 1e4
# Adapters, norms and gates are smaller. The gradient of every weight would take seconds, and the model's memory again.
_LARGEST_PARAMETER = 2**18
_SAMPLES = 128


class Trial(NamedTuple):
    outputs: Outputs
    precision: torch.dtype
    embedding_gradient: Tensor | None = None
    """[tokens, size]."""
    parameter_gradients: Tensor | None = None
    """[parameters, samples]: some entries of each small parameter that trains."""


def run_trial(
    inspected: Inspected,
    inputs: dict[str, Tensor],
    scope: Scope = nullcontext,
    *,
    forced: Mapping[tuple[int, int], Tensor] | None = None,
    upstream: Callable[[Tensor], Tensor] | None = None,
    as_in_training: bool = False,
) -> Trial:
    """Call it inside `probing`. The model runs within `scope()`.

    A layer's output is recorded, and then replaced by the `forced` one, so that rounding does not grow from layer to
    layer. `upstream` gives the gradient of the states. `as_in_training` asks for the parameters' gradients too, under
    the user's own checkpointing. Sharded weights allow neither: their engine would take those gradients as the step's.
    """
    model, modules, sharded = inspected.model, inspected.modules, inspected.findings.engine.joint_forward
    as_in_training = as_in_training and not sharded
    users_checkpoints = as_in_training and checkpoints.kind(modules) != checkpoints.NONE
    small = [each for each in modules.trained_parameters if as_in_training and each.numel() <= _LARGEST_PARAMETER]
    with ExitStack() as stack:
        leaves = [] if sharded else stack.enter_context(stand_in_parameters(modules, small))
        zeros = stack.enter_context(embedding_gradients(model)) if upstream or torch.is_grad_enabled() else []
        if not users_checkpoints:
            stack.enter_context(checkpoints.switched_off(modules))
        if not (users_checkpoints or sharded) and torch.is_grad_enabled() and checkpoints.are_supported(model):
            # Autograd would keep autocast's copy of every weight. ZeRO-3 cannot take this kind of checkpoint.
            stack.enter_context(_checkpointed(layers_of(model), scope).applied())
        # As in training, the scope has ended by the backward pass.
        with scope(), _recording(layers_of(model), inputs["input_ids"].shape, forced or {}) as outputs:
            states, precision = _call(inspected, inputs)
        outputs[STATES] = states.detach()
        if upstream is None:
            return Trial(outputs, precision)
        with torch.autograd.set_detect_anomaly(False):  # A probe may send NaN back on purpose.
            if sharded:
                for each, gradient in zip(zeros, torch.autograd.grad(states, zeros, upstream(states)), strict=True):
                    each.grad = gradient
            else:  # Reentrant checkpoints work with this form alone.
                states.backward(upstream(states))
    gradients = [each.grad for each in zeros if each.grad is not None and each.shape[:2] == inputs["input_ids"].shape]
    by_token = torch.cat([each.flatten(0, 1).flatten(1).float() for each in gradients], 1) if gradients else None
    return Trial(outputs, precision, by_token, _sampled_gradients(leaves, states.device))


def _checkpointed(layers: list[nn.Module], scope: Scope) -> ModelPatch:
    """Whatever the model's mode and settings. The layers are recomputed within `scope()`."""
    options: dict[str, Any] = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), scope())}
    checkpoint = torch.utils.checkpoint.checkpoint
    return ModelPatch(forwards={layer: functools.partial(checkpoint, layer.forward, **options) for layer in layers})


def _call(inspected: Inspected, inputs: dict[str, Tensor]) -> tuple[Tensor, torch.dtype]:
    model: Any = inspected.model
    with noting_precision(model, inspected.modules) as precision, without_own_router_loss(inspected.modules):
        if isinstance(inspected.head, str):
            logits = model(**inputs, use_cache=False).logits
            states = logits.where(logits.abs() < _MASKED_LOGIT, 0)
        else:
            with inspected.states_given_to(lambda states: (states.clone(),)):  # FSDP2 warns of a view.
                (states,), _ = model(**inputs, use_cache=False)
    return states[:, -inputs["input_ids"].size(1) :].flatten(0, 1).float(), precision()


@contextmanager
def _recording(
    layers: list[nn.Module], batch: torch.Size, forced: Mapping[tuple[int, int], Tensor]
) -> Iterator[Outputs]:
    outputs: Outputs = {}
    numbers, calls = {layer: number for number, layer in enumerate(layers)}, Counter[nn.Module]()

    def record(layer: nn.Module, arguments: Any, output: Any) -> Any:
        key, states = (numbers[layer], calls[layer]), output[0] if type(output) is tuple and output else output
        calls[layer] += 1
        if not (isinstance(states, Tensor) and states.is_floating_point()):
            return None
        axis = next((axis for axis in range(states.ndim - 2) if states.shape[axis : axis + 2] == batch), None)
        if axis is None:
            return None
        outputs[key] = states.detach().flatten(axis, axis + 1).movedim(axis, 0).clone()
        if key not in forced or forced[key].shape != outputs[key].shape:
            return None
        # The forced values, with the gradient of the layer's own.
        states = (states - states.detach()) + forced[key].to(states).movedim(0, axis).reshape(states.shape)
        return (states, *output[1:]) if type(output) is tuple else states

    with ExitStack() as hooks:
        for layer in numbers:
            hooks.enter_context(layer.register_forward_hook(record))
        yield outputs


@contextmanager
def stand_in_parameters(modules: Modules, wanted: list[nn.Parameter]) -> Iterator[list[Tensor]]:
    """Freezes the model, so that no gradient or hook of the user's is touched. Gives stand-ins for `wanted`."""
    trained = modules.trained_parameters
    leaves = {each: nn.Parameter(each.detach()) for each in wanted if type(each) is nn.Parameter}
    owners = [module for module in modules.all if leaves and module._parameters]
    swaps = [(owner, {name: leaves.get(each, each) for name, each in owner._parameters.items()}) for owner in owners]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        with swapped("_parameters", swaps):
            yield list(leaves.values())
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _sampled_gradients(leaves: list[Tensor], device: torch.device) -> Tensor | None:
    samples = torch.zeros(len(leaves), _SAMPLES, dtype=torch.float32, device=device)
    for row, leaf in zip(samples, leaves, strict=True):
        if leaf.grad is not None:
            values = leaf.grad.to_dense().flatten()[:: leaf.numel() // _SAMPLES | 1][:_SAMPLES]
            row[: len(values)] = values.real
    return samples if leaves else None
