"""Measures the memory that one token takes in a call."""

from typing import Any

import torch
from torch import Tensor

from replacements._model import checkpoints
from replacements._model.costs import size_of
from replacements._model.inspected import Inspected
from replacements._probes.harness import embedding_gradients, probe_tokens, probing

_PROBE_TOKENS = 6
# While a layer's backward pass runs, its activations have gradients and temporaries beside them.
_WORKING_LAYERS = 3
# Unfused attention keeps its weights, and their softmax in float32.
_BYTES_PER_ATTENTION_WEIGHT = 12


def bytes_per_token(inspected: Inspected, device: torch.device, longest_row: int) -> float:
    """The peak memory that each further token adds to a call, under the gradient mode that is now set."""
    layers, heads, _ = size_of(inspected.model)
    training = torch.is_grad_enabled()
    # A pass without a gradient may have the adapters frozen, so its finding must not stand for training.
    saved, state = inspected.findings.once(("memory", training), lambda: _measure(inspected, device))
    layer = (
        saved / layers + _holds_attention_weights(inspected, device) * _BYTES_PER_ATTENTION_WEIGHT * heads * longest_row
    )
    checkpointed = checkpoints.share_of_layers(inspected.modules)
    kept = layers * (state + (1 - checkpointed) * layer) if training else 0
    return kept + _WORKING_LAYERS * layer + 4 * state


def _holds_attention_weights(inspected: Inspected, device: torch.device) -> bool:
    """Before Ampere, as on a T4, no fused kernel of torch's takes grouped heads, and its math kernel runs."""
    if inspected.attention != "sdpa" or device.type != "cuda":
        return inspected.attention == "eager"
    return torch.cuda.get_device_capability(device) < (8, 0)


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
