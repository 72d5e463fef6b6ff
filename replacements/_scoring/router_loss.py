"""The load-balancing loss of a mixture of experts, for each of TRL's micro-batches, whatever calls they ran in."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import Indices
from replacements._model.inspected import Inspected
from replacements._probes.harness import probe_tokens, probing
from replacements._step_aside import StepAside


def router_losses(model: Any, logits: Sequence[tuple[Tensor, ...]], tokens: Sequence[Indices]) -> Tensor:
    """One for each micro-batch. `logits` are each call's, and `tokens` each micro-batch's, counted through the calls.

    From 1.15, TRL applies Mixtral's function to every mixture of experts. Before, see `require_mixtrals_loss`.
    """
    if not logits:
        return torch.zeros(len(tokens), device=model.device)
    device = logits[0][0].device
    every = torch.cat([torch.stack([layer.to(device) for layer in call], 1) for call in logits])
    losses = []
    for own in Gather(np.concatenate(tokens), len(every), device)(every).split([len(each) for each in tokens]):
        layers = (own.flatten(0, 1),) if _pools_layers() else own.unbind(1)
        losses.append(_mixtrals_loss(model, layers, torch.ones(1, len(layers[0]), dtype=torch.long, device=device)))
    return torch.stack(losses)


def require_mixtrals_loss(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside unless the model's own `aux_loss` is what we compute, and leaves padding out as we do."""
    model = inspected.model

    def prove() -> None:
        with probing(model, device, "a probe of its router's loss"):
            input_ids = torch.tensor(probe_tokens(model, 24), device=device).view(2, 12)
            mask = torch.ones_like(input_ids)
            mask[0, 5:] = 0
            output = model(input_ids=input_ids, attention_mask=mask, use_cache=False, output_router_logits=True)
            ours = _mixtrals_loss(model, tuple(output.router_logits), mask)
            if not torch.allclose(output.aux_loss.float(), ours.float(), rtol=2e-6, atol=0):
                raise StepAside("the model's router has a loss of its own kind")

    inspected.findings.once("router loss", prove)


@functools.cache
def _pools_layers() -> bool:
    """Whether Mixtral's function takes one mean over all layers. They can then go in as one, in fewer operators."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = 3 * torch.arange(40.0, device="cpu").square().sin().view(10, 4)
    apart, as_one = (load_balancing_loss_func(layers, 4, 2) for layers in (logits.split(5), (logits,)))
    return bool(abs(apart - as_one) < 1e-5)


def _mixtrals_loss(model: Any, layers: tuple[Tensor, ...], mask: Tensor) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    per_token = model.config.get_text_config().num_experts_per_tok
    loss: Tensor = load_balancing_loss_func(layers, layers[0].size(-1), per_token, mask)
    return loss
