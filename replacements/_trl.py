"""The names that the rewritten trainer uses. Only the transforms may rely on them."""

from collections.abc import Callable

from replacements._scoring.entry import score
from replacements._scoring.scores import returned_mask, with_mask
from replacements._sequence import turns
from replacements._trainer import stock
from replacements._trainer.batching import micro_batch
from replacements._trainer.generation_batch import keeps_old_logprobs, scored_in_parts, served_ahead
from replacements._trainer.loss_call import LossCall

__all__ = [
    "LossCall",
    "keeps_old_logprobs",
    "micro_batch",
    "register",
    "returned_mask",
    "score",
    "scored_in_parts",
    "served_ahead",
    "with_mask",
]


def register(*, like: str, unknown: tuple[str, ...]) -> Callable[[type], type]:
    """The trainer's class decorator. Turns come first, so that a group's turns are one micro-step of the window."""
    return lambda trainer_class: stock.register(like=like, unknown=unknown)(turns.tracked(trainer_class))
