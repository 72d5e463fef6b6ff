"""Lets a probe call a model without leaving a trace: in the model, its gradients or any random stream."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed.sharding import unwound_on_failure, whole_shape
from replacements._model.inspected import Inspected
from replacements._model.modules import ADAPTER_SWITCH, Modules, own_attributes
from replacements._model.origin import package_in, user_hooks
from replacements._model.patch import cudnn_attention_off
from replacements._model.random_streams import forked_random_streams
from replacements._model.swap import swapped, without_rotary_offsets
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._step_aside import StepAside

# With this set, bitsandbytes repacks a 4-bit weight on its first call in evaluation mode, for inference only.
_REPACKS = "support_avx512bf16_for_cpu"
# A larger buffer is a table or a quantized weight, and not a running statistic.
_LARGEST_STATISTIC = 2**16


@contextmanager
def probing(
    model: Any,
    device: torch.device,
    subject: str,
    *,
    keep_mode: bool = False,
    quiet: Iterable[nn.Module] = (),
    keep_adapters: bool = False,
) -> Iterator[None]:
    """No gradient, and evaluation mode. With `keep_mode`, only the `quiet` modules leave the mode that they are in.

    Unless `keep_adapters`, adapters are on, but for the head's, whose findings are kept apart.
    """
    modules, head = Modules(model), model.get_output_embeddings()
    evaluated = [*quiet, *plain_embedding(model)] if keep_mode else modules.all
    # Dynamic RoPE keeps the frequencies of the longest input so far, and a short probe would reset them.
    stateful = modules.all if keep_mode else modules.having("rope_type")
    adapted = [] if keep_adapters else modules.having(ADAPTER_SWITCH)
    try:
        with (
            failing_on(subject),
            torch.inference_mode(False),
            torch.no_grad(),
            swapped("training", ((module, False) for module in evaluated)),
            without_rotary_offsets(modules),
            unwound_on_failure(modules.all),
            swapped(_REPACKS, [(module, False) for module in modules.having(_REPACKS)]),
            swapped(ADAPTER_SWITCH, [(each, False) for each in adapted if each is not head]),
            _on_copies_of_state(stateful),
            forked_random_streams(device),
            cudnn_attention_off(),
        ):
            yield
    finally:
        torch.clear_autocast_cache()  # See `with_gradient`.


def probing_without_dropout(
    inspected: Inspected, device: torch.device, subject: str, *, keep_adapters: bool = False
) -> AbstractContextManager[None]:
    """In the model's own mode."""
    modules = inspected.modules.all
    quiet = [each for number in inspected.noise.sources for each in Modules(modules[number]).all]
    return probing(inspected.model, device, subject, keep_mode=True, quiet=quiet, keep_adapters=keep_adapters)


@contextmanager
def failing_on(subject: str) -> Iterator[None]:
    """A model that cannot take a probe says so in its own way. That is the probe's answer, and becomes a StepAside.

    An error in our own code is no answer. It is raised under `PATCHER_STRICT`, and is otherwise reported as ours.
    """
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        place = _place_in_our_code(error)
        if is_out_of_memory(error) or isinstance(error, _status.FallbackError) or (place and _flags.current().strict):
            raise
        what = f"{type(error).__name__}: {error}"
        if place is None:
            raise StepAside(f"the model fails on {subject} ({what})") from error
        reason = f"grpo-patcher's own code failed on {subject}, in {place} ({what})"
        _status.fall_back(f"a slower way runs, since {reason}. Please report this")
        raise StepAside(reason) from error


def _place_in_our_code(error: BaseException) -> str | None:
    """Where we raised it, or called the torch function that did. None if it came out of one of the model's modules."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        name, package = frame.f_globals.get("__name__", ""), package_in(frame.f_globals)
        passes_on = frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__")
        if package == "replacements" and not passes_on:
            return f"{name}, line {line}"
        is_plumbing = package in ("torch", "numpy") or package in sys.stdlib_module_names or passes_on
        if not is_plumbing or name.startswith(("torch.nn.modules.", "torch.autograd.graph")):
            return None
    return None


def plain_embedding(model: Any) -> list[nn.Module]:
    """Its mode changes nothing, so it can tell a tool that counts tokens that these are not training's."""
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


def plain_batch(model: Any, device: torch.device, rows: int, length: int) -> dict[str, Tensor]:
    """The model's inputs for rows without padding."""
    tokens = torch.tensor(probe_tokens(model, rows * length), device=device).view(rows, length)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


@contextmanager
def embedding_gradients(model: Any) -> Iterator[list[Tensor]]:
    """Gives zeros that are added to the input embeddings. Their gradient can be taken without touching a parameter."""
    zeros: list[Tensor] = []

    def add_zeros(module: nn.Module, arguments: Any, embeddings: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + zeros[-1]

    with with_gradient(), model.get_input_embeddings().register_forward_hook(add_zeros):
        yield zeros
