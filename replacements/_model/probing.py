"""Lets a probe call a model without leaving a trace: in the model, its gradients or any random stream."""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replacements._distributed.sharding import unwound_on_failure, whole_shape
from replacements._model.modules import ADAPTER_SWITCH, Modules, own_attributes, user_hooks
from replacements._model.scopes import cudnn_attention_off
from replacements._model.swap import swapped, without_rotary_offsets
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._step_aside import StepAside

# With this set, bitsandbytes repacks a 4-bit weight on its first call in evaluation mode, for inference only.
_REPACKS = "support_avx512bf16_for_cpu"
# A larger buffer is a table or a quantized weight, and not a running statistic.
_LARGEST_STATISTIC = 2**16


@contextmanager
def probing(
    model: Any, device: torch.device, subject: str, *, keep_mode: bool = False, quiet: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """No gradient, and evaluation mode. With `keep_mode`, only the `quiet` modules leave the mode that they are in.

    Adapters are on, but for the head's, whose findings are kept apart.
    """
    modules, head = Modules(model), model.get_output_embeddings()
    evaluated = [*quiet, *plain_embedding(model)] if keep_mode else modules.all
    # Dynamic RoPE keeps the frequencies of the longest input so far, and a short probe would reset them.
    stateful = modules.all if keep_mode else modules.having("rope_type")
    try:
        with (
            failing_on(subject),
            torch.inference_mode(False),
            torch.no_grad(),
            swapped("training", ((module, False) for module in evaluated)),
            without_rotary_offsets(modules),
            unwound_on_failure(modules.all),
            swapped(_REPACKS, [(module, False) for module in modules.having(_REPACKS)]),
            swapped(ADAPTER_SWITCH, [(each, False) for each in modules.having(ADAPTER_SWITCH) if each is not head]),
            _on_copies_of_state(stateful),
            forked_random_streams(device),
            cudnn_attention_off(),
        ):
            yield
    finally:
        torch.clear_autocast_cache()  # See `with_gradient`.


@contextmanager
def failing_on(subject: str) -> Iterator[None]:
    """A model that cannot take a probe says so in its own way. That is the probe's answer, and becomes a StepAside."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise StepAside(f"the model fails on {subject} ({type(error).__name__}: {error})") from error


def plain_embedding(model: Any) -> list[nn.Module]:
    """Its mode changes nothing, so it can tell a hook that counts tokens that these are not training's."""
    embedding = model.get_input_embeddings()
    has_noise = hasattr(embedding, "neftune_noise_alpha") or user_hooks(embedding._forward_hooks)
    return [embedding] if isinstance(embedding, nn.Embedding) and not has_noise else []


def small_buffers(module: nn.Module) -> dict[str, Tensor]:
    present = ((name, buffer) for name, buffer in module._buffers.items() if buffer is not None)
    return {name: buffer for name, buffer in present if buffer.numel() <= _LARGEST_STATISTIC}


@contextmanager
def _on_copies_of_state(modules: list[Any]) -> Iterator[None]:
    """What a call writes to these modules' attributes and running statistics is thrown away."""
    with ExitStack() as undo:
        for module in modules:
            own = own_attributes(module)
            copies = {name: copy(value) for name, value in own.items() if _holds_state(value, module)}
            if module._buffers:
                undo.callback(_drop_what_came_with_a_buffer, module, set(vars(module)), copies)
                own["_buffers"] = module._buffers
                copies["_buffers"] = module._buffers | {name: it.clone() for name, it in small_buffers(module).items()}
            if own:
                undo.callback(vars(module).update, own)
                vars(module).update(copies)
        yield


def _drop_what_came_with_a_buffer(module: nn.Module, names: set[str], copies: dict[str, Any]) -> None:
    """A module that sets itself up in its first call must do so again, since its new buffer was on the copy."""
    if copies["_buffers"].keys() - module._buffers.keys():
        for name in vars(module).keys() - names:
            del vars(module)[name]


def _holds_state(value: object, owner: nn.Module) -> bool:
    """A container, or a helper that was written for this module, such as a store of noise that was drawn ahead."""
    is_helper = type(value).__module__ == type(owner).__module__ and not callable(value)
    return type(value) in (dict, list, set) or is_helper


def forked_torch_stream(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def forked_random_streams(device: torch.device) -> Iterator[None]:
    with ExitStack() as undo, forked_torch_stream(device):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def with_gradient() -> Iterator[None]:
    """Older releases of torch let autocast reuse a weight that it cast without a graph, which loses its gradient."""
    torch.clear_autocast_cache()
    with torch.enable_grad():
        yield


def probe_tokens(model: Any, count: int) -> list[int]:
    """Ordinary, varied token ids: special ones sit at the ends of a vocabulary."""
    inputs = whole_shape(model.get_input_embeddings().weight)[0]
    vocabulary = min(inputs, getattr(model.get_output_embeddings(), "out_features", inputs))
    return [vocabulary // 4 + (7919 * index) % max(vocabulary // 2, 1) for index in range(count)]


@contextmanager
def embedding_gradients(model: Any) -> Iterator[list[Tensor]]:
    """Gives zeros that are added to the input embeddings. Their gradient can be taken without touching a parameter."""
    zeros: list[Tensor] = []

    def add_zeros(module: nn.Module, arguments: Any, embeddings: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + zeros[-1]

    with with_gradient(), model.get_input_embeddings().register_forward_hook(add_zeros):
        yield zeros
