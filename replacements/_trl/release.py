"""What differs between TRL's releases at run time. The scorer asks here, and knows no version."""

import sys
from typing import Any

from replacements._step.protocol import Trainer
from replacements._trl.registration import Release

SCORING = "scoring"
"""Among the unknown parts, the logprob method and its helpers."""


def release_of(trainer: Trainer) -> Release:
    release: Release = trainer._patcher_release
    return release


def loss_type(trainer: Trainer) -> str:
    release = release_of(trainer)
    if release.trainer == "RLOOTrainer":
        return "rloo"
    return (
        "bnpo" if release.within("<0.17") else str(getattr(trainer, "loss_type", ""))
    )  # 0.17 gave the one loss of 0.16 that name.


def uses_tool_mask(trainer: Trainer, inputs: dict[str, Any]) -> bool:
    release = release_of(trainer)
    if release.trainer != "GRPOTrainer" or release.within("<0.26") or "tool_mask" not in inputs:
        return False
    return release.within(">=0.28") or bool(getattr(trainer, "tools", None))


def micro_batch_stride(trainer: Trainer) -> int:
    """The RLOOTrainer of 0.26 counts each micro-step twice, and so passes over every other micro-batch."""
    release = release_of(trainer)
    return 2 if release.trainer == "RLOOTrainer" and release.within("==0.26.*") else 1


def loss_counts_padding(trainer: Trainer) -> bool:
    """`luspo` once took a plain mean over all positions. That is harmless while each row has only one term."""
    release = release_of(trainer)
    if loss_type(trainer) != "luspo" or release.within(">=1.10") or "_compute_loss" in release.unknown:
        return False
    return bool(trainer.importance_sampling_level != "sequence" or trainer.beta != 0)


def router_loss_is_the_models_own(trainer: Trainer) -> bool:
    """Later releases apply Mixtral's function to every mixture of experts."""
    return release_of(trainer).within("<1.15")


def unsloth_is_loaded() -> bool:
    return "unsloth" in sys.modules


def rival(trainer: Trainer) -> str | None:
    """Another library that has taken over the scoring or the loss. From 1.15, Liger changes only the model's layers."""
    if unsloth_is_loaded():
        return "Unsloth is loaded"
    release = release_of(trainer)
    switch = "use_liger_loss" if release.within("<0.25") else "use_liger_kernel"
    has_liger_loss = release.trainer == "GRPOTrainer" and release.within("<1.15")
    return "Liger's loss is switched on" if has_liger_loss and getattr(trainer, switch, False) else None


def begins_generation_batch(trainer: Trainer) -> bool:
    """Whether the next micro-step generates."""
    micro_steps = getattr(trainer.args, "steps_per_generation", None) or trainer.args.gradient_accumulation_steps
    return bool(getattr(trainer, "_step", 0) % (micro_steps * getattr(trainer, "num_iterations", 1)) == 0)
