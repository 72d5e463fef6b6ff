"""Whether our scorer can take a call at all: the engine, the inputs and the model."""

from typing import Any

import torch
from torch import nn

from patcher import _flags
from replacements._distributed import sharding
from replacements._distributed.agreement import agreed
from replacements._distributed.engine import FSDP1, OTHER_PARALLELISM, engine_of, require_plain_zero
from replacements._model.inspected import Inspected
from replacements._model.traits import learns_a_prompt
from replacements._scoring import extras
from replacements._scoring.features import require_enabled
from replacements._scoring.router_loss import require_mixtrals_loss
from replacements._scoring.sampling_masks import SAMPLING_MASK
from replacements._step.arguments import ROUTER_LOSS
from replacements._step.protocol import Trainer
from replacements._step_aside import StepAside, require, step_aside_if
from replacements._trl import release
from replacements._trl.state import state_of


def inspect_for(trainer: Trainer, model: nn.Module, device: torch.device, optional: dict[str, Any]) -> Inspected:
    """Raises StepAside if TRL's own scoring has to run. `optional` holds the logprob method's other arguments."""
    state = state_of(trainer)
    require_enabled("head")
    step_aside_if(state.observed.other_scoring)
    require_known_engine(trainer)
    agreed(engine_of(model), lambda: _require_known_call(trainer, optional))
    known = state.merger.inspected if state.merger else {}
    if model not in known:
        known[model] = _inspect(trainer, model, device)
    return known[model]


def _inspect(trainer: Trainer, model: nn.Module, device: torch.device) -> Inspected:
    step_aside_if(release.rival(trainer))
    # All passes are ours, or none: where TRL's scores are wrong, a ratio of ours to theirs would not be 1.
    others = (each for each in (trainer.model_wrapped, trainer.ref_model) if each is not None)
    inspected = state_of(trainer).inspector.for_scoring(model, device, *others)
    if getattr(trainer, "aux_loss_enabled", False):
        require(not learns_a_prompt(inspected.modules), "the router's loss counts prompt learning's own tokens")
        if release.router_loss_is_the_models_own(trainer):
            require_mixtrals_loss(inspected, device)
    return inspected


def _require_known_call(trainer: Trainer, optional: dict[str, Any]) -> None:
    if helper := trainer._patcher_scoring_helpers.replaced():
        raise StepAside(f"TRL's {helper} was replaced, and our scorer would not call it")
    flags, engine = _flags.current(), trainer.accelerator.distributed_type.value
    # Not where ranks depend on each other's scoring, nor where a row's bits must not follow the widest mask.
    takes_masks = engine not in ("FSDP", "DEEPSPEED") and not flags.required_mode
    known = (ROUTER_LOSS, *extras.KNOWN, *[SAMPLING_MASK] * takes_masks)
    given = [name for name, value in optional.items() if name not in known and value is not None]
    if given:
        raise StepAside(f"the batch has {' and '.join(given)}, which our scorer does not take")


def require_known_engine(trainer: Trainer) -> None:
    """Raises StepAside unless the ranks split only the batch, and at most shard the weights. All ranks say the same."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    parallelism = getattr(accelerator, "parallelism_config", None)
    if any(getattr(parallelism, f"{axis}_enabled", False) for axis in ("tp", "cp", "sp", "ep")):
        raise StepAside(OTHER_PARALLELISM)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise StepAside("transformers sharded the model as it loaded it")
    if kind.startswith(("NO", "MULTI_")):
        if sharding.is_fsdp_unit(trainer.model):
            raise StepAside("the model is sharded, and not by accelerate")
        return
    if kind == "FSDP":
        if getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise StepAside(FSDP1)
        if type(trainer.ref_model).__name__ == "FullyShardedDataParallel":
            raise StepAside("this release of TRL shards the reference model with FSDP1")
    elif kind == "DEEPSPEED":
        require_plain_zero(accelerator.state.deepspeed_plugin.deepspeed_config)
    else:
        raise StepAside(f"the engine is {kind}")
    if _flags.current().batch_invariant:
        engine = "FSDP2" if kind == "FSDP" else "DeepSpeed"
        raise StepAside(f"under {engine} the ranks make their model calls together, so no row can run alone. Use DDP")
