"""Changes to a model that are undone on the way out, whatever happens."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn

from replacements._distributed.sharding import unwound_on_failure, whole_shape
from replacements._model.memory import is_out_of_memory
from replacements._model.modules import Modules
from replacements._step_aside import StepAside

_ABSENT = object()
# With this set, bitsandbytes repacks a 4-bit weight on its first call in evaluation mode, for inference only.
_REPACKS = "support_avx512bf16_for_cpu"


@contextmanager
def swapped(name: str, replacements: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Sets the instance attribute `name` of each (owner, value) pair."""
    originals = []
    try:
        for owner, value in replacements:
            originals.append((owner, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for owner, original in reversed(originals):
            if original is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original


class Snapshot:
    """How some modules are set now: their mode, hooks and adapters, and which of their parameters train."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = {
            module: {name: copy(it) if isinstance(it, dict | list | set) else it for name, it in vars(module).items()}
            for module in modules
        }
        self._trains = {p: p.requires_grad for module in self._attributes for p in module.parameters(recurse=False)}

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module, attributes in self._attributes.items():
                undo.callback(setattr, module, "__dict__", vars(module))
                module.__dict__ = attributes
            for parameter, trains in self._trains.items():
                if parameter.requires_grad != trains:
                    undo.callback(parameter.requires_grad_, not trains)
                    parameter.requires_grad_(trains)
            yield


@contextmanager
def probing(model: nn.Module, device: torch.device, subject: str, *, keep_mode: bool = False) -> Iterator[None]:
    """Evaluation mode and no gradient, with the random state and the rotary caches put back afterwards.

    A model that cannot take the probe says so in its own way. That is the probe's answer, and becomes a StepAside.
    """
    # Dynamic RoPE keeps the frequencies of the longest input so far, and a short probe would reset them.
    modules = Modules(model)
    rotaries = [(module, dict(vars(module)), dict(module._buffers)) for module in modules.having("rope_type")]
    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            swapped("training", ((module, False) for module in modules.all if not keep_mode)),
            without_rotary_offsets(modules),
            unwound_on_failure(modules.all),
            swapped(_REPACKS, [(module, False) for module in modules.having(_REPACKS)]),
            torch.random.fork_rng(devices, device_type=device.type),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise StepAside(f"the model fails on {subject} ({type(error).__name__}: {error})") from error
    finally:
        torch.clear_autocast_cache()  # See `with_gradient`.
        for module, attributes, buffers in rotaries:
            vars(module).update(attributes)
            module._buffers.update(buffers)


def without_rotary_offsets(modules: Modules) -> AbstractContextManager[None]:
    """Qwen's vision-language models keep the offsets of their last batch with images, and may add them to the next."""
    return swapped("rope_deltas", [(module, None) for module in modules.having("rope_deltas")])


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
def embedding_gradients(model: Any) -> Iterator[list[torch.Tensor]]:
    """Gives zeros that are added to the input embeddings. Their gradient can be taken without touching a parameter."""
    zeros: list[torch.Tensor] = []

    def add_zeros(module: nn.Module, arguments: Any, embeddings: torch.Tensor) -> torch.Tensor:
        zeros.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + zeros[-1]

    with with_gradient(), model.get_input_embeddings().register_forward_hook(add_zeros):
        yield zeros
