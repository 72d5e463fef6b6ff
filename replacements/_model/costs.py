"""What one token costs a model, in arithmetic and in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed.sharding import whole_shape
from replacements._model import checkpoints
from replacements._model.inspected import Inspected
from replacements._model.probing import embedding_gradients, probe_tokens, probing

_PROBE_TOKENS = 6
# While a layer's backward pass runs, its activations have gradients and temporaries beside them.
_WORKING_LAYERS = 3
# Eager attention keeps its weights, and their softmax in float32.
_BYTES_PER_ATTENTION_WEIGHT = 12
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"
_EXPERTS_PER_TOKEN = "num_experts_per_tok", "top_k_experts"


class Size(NamedTuple):
    layers: int
    heads: int
    parameters_per_layer: float
    """Those that a token is multiplied by."""


def size_of(inspected: Inspected) -> Size:
    model: Any = inspected.model

    def measure() -> Size:
        config = model.config.get_text_config()
        layers, heads = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
        layers, heads = (count if isinstance(count, int) and count > 0 else 1 for count in (layers, heads))
        return Size(layers, heads, _active_parameters(model, config) / layers)

    return inspected.findings.once("size", measure)


def _active_parameters(model: nn.Module, config: Any) -> float:
    """An embedding is only looked up, and a token reaches few of the experts."""
    chosen, experts = (
        next((count for name in names if isinstance(count := getattr(config, name, None), int) and count > 0), None)
        for names in (_EXPERTS_PER_TOKEN, _EXPERTS)
    )
    share = chosen / experts if chosen and experts else 1
    return sum(
        math.prod(whole_shape(each)) * (share if "experts" in name.split(".") else 1)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        for each in module.parameters(recurse=False)
    )


def bytes_per_token(inspected: Inspected, device: torch.device, longest_row: int) -> float:
    """The peak memory that each further token adds to a call, under the gradient mode that is now set."""
    layers, heads, _ = size_of(inspected)
    training = torch.is_grad_enabled()
    # A pass without a gradient may have the adapters frozen, so its finding must not stand for training.
    saved, state = inspected.findings.once(("memory", training), lambda: _measure(inspected, device))
    layer = saved / layers + (inspected.attention == "eager") * _BYTES_PER_ATTENTION_WEIGHT * heads * longest_row
    checkpointed = checkpoints.share_of_layers(inspected.modules)
    kept = layers * (state + (1 - checkpointed) * layer) if training else 0
    return kept + _WORKING_LAYERS * layer + 4 * state


def _measure(inspected: Inspected, device: torch.device) -> tuple[float, int]:
    """For one token: the bytes that autograd saves without checkpointing, and those of a float32 hidden state."""
    sizes: list[int] = []
    sharded = inspected.engine.joint_forward  # The engine then frees the gathered weights only in a backward pass.

    def count(tensor: Tensor) -> Any:
        sizes[-1] += tensor.numel() * tensor.element_size()
        return tensor.detach() if sharded else None  # Autocast's copies of the weights would add up.

    # Two equal rows against one: the weights cancel, and both reach the same experts.
    with probing(inspected.model, device, "the probe of its memory"), checkpoints.switched_off(inspected.modules):
        for rows in (1, 2):
            sizes.append(0)
            tokens = torch.tensor([probe_tokens(inspected.model, _PROBE_TOKENS)] * rows, device=device)
            mask = torch.ones_like(tokens)
            with (
                embedding_gradients(inspected.model) as embeddings,
                inspected.states_given_to(lambda states: (states.clone(),)),
            ):
                with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
                    (states,), _ = inspected.model(input_ids=tokens, attention_mask=mask, use_cache=False)
                if sharded:
                    torch.autograd.grad(states.sum(), embeddings)
    return max(sizes[1] - sizes[0], 0) / _PROBE_TOKENS, 4 * states.size(-1)
