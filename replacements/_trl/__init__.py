"""What the rewritten trainer calls. Only this folder sees a trainer, and only the transforms may use these names."""

from replacements._trl.entry import score
from replacements._trl.generation import generate
from replacements._trl.generation_batch import keeps_old_logprobs, scored_in_parts, served_ahead
from replacements._trl.registration import register
from replacements._trl.scores import LossCall, returned_mask, with_mask
from replacements._trl.window import micro_step

__all__ = [
    "LossCall",
    "generate",
    "keeps_old_logprobs",
    "micro_step",
    "register",
    "returned_mask",
    "score",
    "scored_in_parts",
    "served_ahead",
    "with_mask",
]
