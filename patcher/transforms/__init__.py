"""The edits to TRL's trainer, one a file. Private: only the import hook uses them."""

from patcher.transforms import compute_loss, logprobs, loss_mask, prepare_inputs, temperature, trainer_class
from patcher.transforms._registry import Mismatch, apply_all

__all__ = [
    "Mismatch",
    "apply_all",
    "compute_loss",
    "logprobs",
    "loss_mask",
    "prepare_inputs",
    "temperature",
    "trainer_class",
]
