"""The names that the rewritten trainer uses. Only the transforms may rely on them."""

from replacements._scoring.entry import score
from replacements._scoring.scores import returned_mask, with_mask
from replacements._trainer.batching import micro_batch
from replacements._trainer.generation_batch import keeps_old_logprobs, scored_in_parts, served_ahead
from replacements._trainer.loss_call import LossCall
from replacements._trainer.stock import register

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
