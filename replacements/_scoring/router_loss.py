"""The load-balancing loss of a mixture of experts, for each of TRL's micro-batches, whatever calls they ran in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from replacements._model.inspected import Inspected
from replacements._model.probing import probe_tokens, probing
from replacements._step_aside import StepAside


def router_losses(model: Any, logits: Sequence[tuple[Tensor, ...]], masks: list[Tensor], sizes: list[int]) -> Tensor:
    """One for each micro-batch. `logits` and `masks` are each call's, and `sizes` each micro-batch's tokens in them.

    From 1.15, TRL applies Mixtral's function to every mixture of experts. Before, see `require_mixtrals_loss`.
    """
    if not any(logits):
        return torch.zeros(len(sizes), device=model.device)
    layers = [torch.cat(parts).split(sizes) for parts in zip(*logits, strict=True)]
    micro_batches = zip(zip(*layers, strict=True), torch.cat(masks).split(sizes), strict=True)
    return torch.stack([_mixtrals_loss(model, own, mask.unsqueeze(0)) for own, mask in micro_batches])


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


def _mixtrals_loss(model: Any, layers: tuple[Tensor, ...], mask: Tensor) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    per_token = model.config.get_text_config().num_experts_per_tok
    loss: Tensor = load_balancing_loss_func(layers, layers[0].size(-1), per_token, mask)
    return loss
