"""What the rewritten trainer calls. Only this folder knows TRL's releases, and only the transforms may use these names.

Importing TRL needs only `register`. The rest takes a hundred modules, which load when a trainer is first used.
"""

import importlib
from typing import Any

from replacements._trl.registration import register as register

_RUNTIME = {
    "balancing": ("joint_pass",),
    "entry": ("score",),
    "generation": ("generate", "rolling_out"),
    "generation_batch": ("keeps_old_logprobs", "scored_in_parts", "served_ahead", "train_dataloader"),
    "loop": ("evaluation_loop", "get_batch_samples", "train", "training_step"),
    "rewards": ("calculate_rewards",),
    "scores": ("loss_call", "returned_mask", "with_mask"),
    "micro_steps": ("micro_step",),
}


def __getattr__(wanted: str) -> Any:
    if not any(wanted in names for names in _RUNTIME.values()):
        raise AttributeError(f"module {__name__!r} has no attribute {wanted!r}")
    # All at once, so that no later step waits for an import.
    for path, names in _RUNTIME.items():
        module = importlib.import_module(f"{__name__}.{path}")
        globals().update({name: getattr(module, name) for name in names})
    return globals()[wanted]
