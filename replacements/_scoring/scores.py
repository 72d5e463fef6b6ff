"""What the logprob method returns."""

from typing import Any

import torch
from torch import Tensor

from patcher import _flags
from replacements._trainer.loss_call import LossOutputs, current_loss_call
from replacements._trainer.padded_scores import why_padding_counts
from replacements._trainer.release import rival


class Scores(tuple[Any, ...]):
    """TRL's own tuple, log-probabilities first, that also carries the mask which lines up with them."""

    completion_mask: Tensor
    attention_mask: Tensor

    def bare(self) -> Tensor:
        """Before 0.20 the method returns the log-probabilities alone, so the tensor carries the masks."""
        logprobs: Tensor = self[0]
        vars(logprobs).update(vars(self))
        return logprobs


def make_scores(values: tuple[Any, ...], attention_mask: Tensor, logits_to_keep: int) -> Scores:
    scores = Scores(values)
    scores.attention_mask = attention_mask
    scores.completion_mask = attention_mask[:, -logits_to_keep:]
    call = current_loss_call()
    if call is not None and call.outputs is None:
        call.outputs = LossOutputs(values[0], scores.completion_mask)
    return scores


def with_mask(trainer: Any, values: tuple[Any, ...], attention_mask: Tensor, logits_to_keep: int) -> Scores:
    """Dresses what TRL's own scoring returned."""
    logprobs, *others = values
    if not ("head" in _flags.current().disable or rival(trainer) or why_padding_counts(trainer)):
        # Another pass may be ours, with 0 at padding. A real score against that 0 can overflow the ratio.
        attended = attention_mask[:, -logits_to_keep:].to(logprobs.device) != 0
        logprobs = torch.where(attended, logprobs, 0)
    return make_scores((logprobs, *others), attention_mask, logits_to_keep)


def returned_mask(scores: Any, attention_mask: Tensor, completion_mask: Tensor) -> Tensor:
    """The mask for TRL's loss. It stays TRL's own if a subclass rebuilt the scores, or scored another batch."""
    if getattr(scores, "attention_mask", None) is attention_mask:
        completion_mask = scores.completion_mask
    if (call := current_loss_call()) is not None:
        call.outputs = LossOutputs(scores if isinstance(scores, Tensor) else scores[0], completion_mask)
    return completion_mask
