"""Sampling masks: a token's probability among only those that the sampler could have drawn in its place."""

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from patcher import _flags
from replacements._model.head import FusedHead, vocabulary_of
from replacements._model.inspected import Inspected
from replacements._ops.backends.base import Activation
from replacements._step_aside import StepAside

SAMPLING_MASK = "sampling_mask"
_CHUNK_MB = 128


def padding_of(field: str) -> int:
    """0 would be a candidate."""
    return -1 if field == SAMPLING_MASK else 0


def checked_support(
    inspected: Inspected, support: Tensor | None, input_ids: Tensor, attention_mask: Tensor, width: int
) -> Tensor | None:
    """[batch * completion, candidates]. Raises StepAside unless each scored token is among its own candidates."""
    if support is None:
        return None
    if not isinstance(inspected.head, FusedHead):
        raise StepAside("the batch has sampling_mask, which needs the fused head")
    if support.shape[:-1] != (len(input_ids), width):
        raise StepAside("the batch's sampling_mask is not shaped like its completions")
    drawn = (support == input_ids[:, -width:, None]).any(2)
    if (~drawn & (attention_mask[:, -width:] != 0)).any():
        raise StepAside("the batch's sampling_mask leaves out a token that was sampled")
    return support.flatten(0, 1)


def logprobs_within(
    candidates: Tensor, states: Tensor, head: nn.Linear, targets: Tensor, activation: Activation
) -> Tensor:
    """`candidates` is padded with -1. Only those rows of the head's weight are multiplied that some token needs."""
    ordered = candidates.sort(1).values
    repeated = torch.cat([torch.zeros_like(ordered[:, :1], dtype=torch.bool), ordered[:, 1:] == ordered[:, :-1]], 1)
    known = (ordered >= 0) & (ordered < vocabulary_of(head))
    rivals = known & ~repeated & (ordered != targets[:, None])
    ids, columns = torch.cat([targets[:, None], ordered.where(rivals, targets[:, None])], 1).unique(return_inverse=True)
    # In float32, where the chunks' gradients add up.
    weight, bias = head.weight[ids].float(), None if head.bias is None else head.bias[ids].float()

    def score(states: Tensor, columns: Tensor, rivals: Tensor) -> Tensor:
        products = nn.functional.linear(states, weight.to(states.dtype)).gather(1, columns).float()
        scores = activation.inner * (products if bias is None else products + bias[columns])
        scores = scores.tanh() if activation.capped else scores
        # Relative to the target and without it, so that nothing cancels when its probability is near 1.
        margins = (activation.outer * (scores[:, 1:] - scores[:, :1])).masked_fill(
            ~rivals, torch.finfo(scores.dtype).min
        )
        return nn.functional.logsigmoid(-margins.logsumexp(1))

    size = max(1, int((_flags.current().chunk_mb or _CHUNK_MB) * 2**20) // (4 * max(len(ids), columns.size(1))))
    chunks = zip(states.split(size), columns.split(size), rivals.split(size), strict=True)
    if torch.is_grad_enabled():
        return torch.cat([torch.utils.checkpoint.checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([score(*chunk) for chunk in chunks])
