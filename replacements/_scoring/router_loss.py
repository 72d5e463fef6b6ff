"""The load-balancing loss of a mixture of experts, over all the model calls that make up one of TRL's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from replacements._scoring.model_pass import PassResult


def router_loss(model: Any, results: Sequence[PassResult]) -> Tensor:
    """TRL applies Mixtral's function to every mixture of experts, whatever the model's own is."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    routed = [result for result in results if result.router_logits]
    if not routed:
        return torch.zeros((), device=model.device)
    layers = tuple(torch.cat(parts) for parts in zip(*(result.router_logits for result in routed), strict=True))
    mask = torch.cat([result.attention_mask.flatten() for result in routed]).unsqueeze(0)
    per_token = model.config.get_text_config().num_experts_per_tok
    loss: Tensor = load_balancing_loss_func(layers, layers[0].size(-1), per_token, mask)
    return loss
