"""The edits to TRL's trainers, one a file. Private: only the import hook and the command line use them."""

# They apply in the order of these imports. The second group wraps code that the first has to read or wrap.
from patcher.transforms import generate, logprobs, loss_mask, temperature, trainer_class, training_step

# isort: split
from patcher.transforms import compute_loss, generation_batch
from patcher.transforms._identify import Mismatch, identify
from patcher.transforms._registry import REGISTRY, apply_all, rewrite

__all__ = [
    "REGISTRY",
    "Mismatch",
    "apply_all",
    "compute_loss",
    "generate",
    "generation_batch",
    "identify",
    "logprobs",
    "loss_mask",
    "rewrite",
    "temperature",
    "trainer_class",
    "training_step",
]
