"""Measures the memory that a call's layers take."""

import functools
import math
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from replacements._distributed.sharding import has_zero_shards, whole_shape
from replacements._model import checkpoints
from replacements._model.costs import size_of
from replacements._model.inspected import Inspected
from replacements._model.modules import layers_of
from replacements._model.patch import around
from replacements._probes.harness import embedding_gradients, probe_tokens, probing

_PROBE_TOKENS, _USUAL_CHUNK = 6, 64
# Unfused attention keeps its weights, and their softmax in float32.
_BYTES_PER_ATTENTION_WEIGHT = 12


class Footprint(NamedTuple):
    gradient: bool
    layers: int
    never_checkpointed: float
    layer: float
    """The bytes that autograd saves for one token in one layer."""
    state: int
    """Those of a float32 hidden state."""
    weights: float = 0
    """Those that it saves in one layer whatever the tokens, such as autocast's copies of the weights."""
    text_layers: tuple[int, ...] = ()
    """By their place in `Modules.all`."""
    trained: float = 0
    """The number of weights that train in one layer."""
    others: float = 0
    """A token's bytes outside the layers."""


def footprint_of(inspected: Inspected, device: torch.device, longest_row: int, *, has_rows: bool = False) -> Footprint:
    """Under the gradient mode that is now set."""
    size, gradient = size_of(inspected.model), torch.is_grad_enabled()
    # A pass without a gradient may have the adapters frozen, so its finding must not stand for training.
    measure = functools.partial(_measure, inspected, device, _chunk_size(inspected) if has_rows else _PROBE_TOKENS)
    saved, fixed, state, places, trained = inspected.findings.once(("memory", gradient, has_rows), measure)
    scores = _holds_attention_weights(inspected, device) * _BYTES_PER_ATTENTION_WEIGHT * size.heads * longest_row
    layers = len(places) or size.layers
    unchecked = layers * (1 - checkpoints.share_of_layers(inspected.modules))
    return Footprint(
        gradient, layers, unchecked, saved / layers + scores, state, fixed / layers, places, trained / layers
    )


def _chunk_size(inspected: Inspected) -> int:
    """A mixer pads a shorter row to a whole chunk."""
    sizes = (getattr(inspected.modules.text_config, name, None) for name in ("chunk_size", "mamba_chunk_size"))
    return next((each for each in sizes if isinstance(each, int) and each > 0), _USUAL_CHUNK)


def _holds_attention_weights(inspected: Inspected, device: torch.device) -> bool:
    """Whether eager attention runs, or torch's math kernel."""
    if inspected.attention != "sdpa":
        return inspected.attention == "eager"
    if device.type == "cuda":  # Before Ampere, as on a T4, no fused kernel takes grouped heads.
        return torch.cuda.get_device_capability(device) < (8, 0)
    # Elsewhere none takes dropout, which attention draws in its own code.
    return any(type(inspected.modules.all[at]) is not nn.Dropout for at in inspected.noise.sources)


def _measure(inspected: Inspected, device: torch.device, length: int) -> tuple[float, float, int, tuple[int, ...], int]:
    """The bytes that autograd saves for a token and for a call, a state's, the layers, and what trains there."""
    sizes: list[int] = []
    seen, ran = WeakSet[torch.UntypedStorage](), dict[nn.Module, None]()
    sharded = inspected.engine.joint_forward  # The engine then frees the gathered weights only in a backward pass.
    # ZeRO-3 cannot free a gathered weight of which autograd has saved a view.
    weights_are_free = not has_zero_shards(inspected.model)

    def count(tensor: Tensor) -> Any:
        storage = tensor.untyped_storage() if type(tensor) is Tensor and tensor.layout == torch.strided else None
        is_weight = isinstance(tensor, nn.Parameter) or (weights_are_free and isinstance(tensor._base, nn.Parameter))
        if storage is not None and storage not in seen and not is_weight:
            seen.add(storage)
            sizes[-1] += storage.nbytes()
        return tensor.detach() if sharded else None  # Autocast's copies of the weights would add up.

    def noting(layer: nn.Module) -> Any:
        return lambda forward, /, *args, **kwargs: ran.setdefault(layer) or forward(*args, **kwargs)

    # Two equal rows against one: both reach the same experts.
    with (
        probing(inspected.model, device, "the probe of its memory"),
        checkpoints.switched_off(inspected.modules),
        around({layer: noting(layer) for layer in layers_of(inspected.model)}).applied(),
    ):
        for rows in (1, 2):
            sizes.append(0)
            seen.clear()
            tokens = torch.tensor([probe_tokens(inspected.model, length)] * rows, device=device)
            mask = torch.ones_like(tokens)
            with (
                embedding_gradients(inspected.model) as embeddings,
                inspected.states_given_to(lambda states: (states.clone(),)),
            ):
                with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
                    (states,), _ = inspected.model(input_ids=tokens, attention_mask=mask, use_cache=False)
                if sharded:
                    torch.autograd.grad(states.sum(), embeddings)
    row = max(sizes[1] - sizes[0], 0)
    places = tuple(map(inspected.modules.all.index, ran))
    trained = sum(math.prod(whole_shape(each)) for layer in ran for each in layer.parameters() if each.requires_grad)
    return row / length, max(sizes[0] - row, 0), 4 * states.size(-1), places, trained
