"""What the logprob method returns, and what `compute_loss` hands on of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patcher import _flags, _status
from replacements._model.swap import swapped
from replacements._scoring.request import Scored
from replacements._step.arguments import ROUTER_LOSS
from replacements._step.protocol import Inputs, Trainer
from replacements._trl.loss_terms import scores_padding, why_padding_counts
from replacements._trl.release import rival
from replacements._trl.state import LossCall, state_of

_OLD = "old_per_token_logps"


class LossOutputs(NamedTuple):
    """What `compute_loss(..., return_outputs=True)` returns beside the loss. Both are [batch, completion]."""

    logprobs: Tensor
    completion_mask: Tensor


@contextmanager
def loss_call(trainer: Trainer, inputs: Inputs, return_outputs: bool) -> Iterator[tuple[Inputs, Callable[..., Any]]]:
    """Around TRL's `compute_loss`. Gives the inputs that it is to use, and a function from its loss to its result."""
    if reason := rival(trainer):  # Its loss never reaches our scorer, which would say so.
        _status.leave_to_trl(reason)
    call = LossCall(inputs, return_outputs)

    def result(loss: Tensor) -> Tensor | tuple[Tensor, LossOutputs]:
        if not return_outputs:
            return loss
        if call.outputs is None:
            raise ValueError("return_outputs=True needs per-token log-probabilities, and this loss computed none")
        return loss, LossOutputs(*call.outputs)

    with swapped("loss_call", [(state_of(trainer), call)]):
        old, mask = inputs.get(_OLD), inputs.get("completion_mask")
        if (
            isinstance(old, Tensor)
            and isinstance(mask, Tensor)
            and old.shape == mask.shape
            and _zeroes_padding(trainer)
        ):
            inputs = inputs | {_OLD: old.where(mask != 0, 0)}
        yield inputs, result


def _zeroes_padding(trainer: Trainer) -> bool:
    """Whether we give 0 where TRL gives a score. A real score from another pass could overflow the ratio to that 0."""
    is_off = "head" in _flags.current().disable or rival(trainer)
    return scores_padding(trainer) and not (is_off or why_padding_counts(trainer))


class Scores(tuple[Any, ...]):
    """TRL's own tuple, log-probabilities first, that also carries the mask which lines up with them."""

    completion_mask: Tensor
    attention_mask: Tensor

    def bare(self) -> Tensor:
        """Before 0.20 the method returns the log-probabilities alone, so the tensor carries the masks."""
        logprobs: Tensor = self[0]
        vars(logprobs).update(vars(self))
        return logprobs


def as_trl_returns(
    scored: Scored, optional: dict[str, Any], compute_entropy: bool, entropy_gradient: bool
) -> tuple[Any, ...]:
    entropy = (scored.entropy if entropy_gradient else scored.entropy.detach()) if compute_entropy else None
    router_loss = None if scored.router_losses is None else scored.router_losses.mean()
    return (scored.logprobs, entropy, router_loss) if ROUTER_LOSS in optional else (scored.logprobs, entropy)


def make_scores(trainer: Trainer, values: tuple[Any, ...], attention_mask: Tensor, logits_to_keep: int) -> Scores:
    scores = Scores(values)
    scores.attention_mask = attention_mask
    scores.completion_mask = attention_mask[:, -logits_to_keep:]
    state = state_of(trainer)
    if state.loss_call is not None and state.loss_call.outputs is None:
        state.loss_call.outputs = values[0], scores.completion_mask
    if state.chunk:
        state.chunk.returned[-1].append(tuple(None if each is None else each.detach() for each in values))
    return scores


def with_mask(trainer: Trainer, values: Any, attention_mask: Tensor, logits_to_keep: int, *, bare: bool = False) -> Any:
    """Adds the masks to what TRL's own scoring returned. An untested release may return anything."""
    as_tuple = (values,) if bare else values
    if state_of(trainer).observed.is_comparing:
        return as_tuple
    if not (type(as_tuple) is tuple and as_tuple and all(it is None or isinstance(it, Tensor) for it in as_tuple)):
        return values
    logprobs, *others = as_tuple
    if _zeroes_padding(trainer):
        attended = attention_mask[:, -logits_to_keep:].to(logprobs.device) != 0
        logprobs = torch.where(attended, logprobs, 0)
    scores = make_scores(trainer, (logprobs, *others), attention_mask, logits_to_keep)
    return scores.bare() if bare else scores


def returned_mask(trainer: Trainer, scores: Any, attention_mask: Tensor, completion_mask: Tensor) -> Tensor:
    """The mask for TRL's loss. It stays TRL's own if a subclass rebuilt the scores, or scored another batch."""
    if getattr(scores, "attention_mask", None) is attention_mask:
        completion_mask = scores.completion_mask
    if (call := state_of(trainer).loss_call) is not None:
        call.outputs = scores if isinstance(scores, Tensor) else scores[0], completion_mask
    return completion_mask
