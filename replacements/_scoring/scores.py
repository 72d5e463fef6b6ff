"""What the logprob method returns."""

from typing import Any

import torch
from torch import Tensor

from patcher import _flags
from replacements._trainer.loss_call import LossOutputs, current_loss_call


class Scores(tuple[Any, ...]):
    """TRL's own tuple, log-probabilities first, that also carries the mask which lines up with them."""

    completion_mask: Tensor
    attention_mask: Tensor


def make_scores(values: tuple[Any, ...], attention_mask: Tensor, logits_to_keep: int) -> Scores:
    scores = Scores(values)
    scores.attention_mask = attention_mask
    scores.completion_mask = attention_mask[:, -logits_to_keep:]
    call = current_loss_call()
    if call is not None and call.outputs is None:
        call.outputs = LossOutputs(values[0], scores.completion_mask)
    return scores


def with_mask(values: tuple[Any, ...], attention_mask: Tensor, logits_to_keep: int) -> Scores:
    """Dresses what TRL's own scoring returned."""
    logprobs, *others = values
    if "head" not in _flags.current().disable:
        # Another pass may be ours, with 0 at padding. A real score against that 0 can overflow the ratio.
        attended = attention_mask[:, -logits_to_keep:].to(logprobs.device) != 0
        logprobs = torch.where(attended, logprobs, 0)
    return make_scores((logprobs, *others), attention_mask, logits_to_keep)


def returned_mask(scores: tuple[Any, ...], attention_mask: Tensor, completion_mask: Tensor) -> Tensor:
    """The mask for TRL's loss. It stays TRL's own if a subclass rebuilt the scores, or scored another batch."""
    if isinstance(scores, Scores) and scores.attention_mask is attention_mask:
        completion_mask = scores.completion_mask
    if (call := current_loss_call()) is not None:
        call.outputs = LossOutputs(scores[0], completion_mask)
    return completion_mask
