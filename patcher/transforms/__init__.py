"""The edits to TRL's trainers, one a file. Private: nothing outside grpo-patcher may use them."""

# They apply in the order of these imports. The second group wraps code that the first has to read or wrap.
from patcher.transforms import generate, joint_passes, logprobs, loss_mask, temperature, trainer_class, training_step

# isort: split
from patcher.transforms import compute_loss, generation_batch
from patcher.transforms._identify import Mismatch, identify, is_tested_subclass_loss
from patcher.transforms._registry import REGISTRY, rewrite

__all__ = [
    "REGISTRY",
    "Mismatch",
    "compute_loss",
    "generate",
    "generation_batch",
    "identify",
    "is_tested_subclass_loss",
    "joint_passes",
    "logprobs",
    "loss_mask",
    "rewrite",
    "temperature",
    "trainer_class",
    "training_step",
]
