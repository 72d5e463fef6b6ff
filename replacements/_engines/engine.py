"""Which engine runs a model, and so which of its calls talk to other ranks."""

from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from patcher import _flags
from replacements._engines import sharding
from replacements._step_aside import StepAside


class Engine(NamedTuple):
    name: str
    joint_backward: bool
    """Every backward pass is a collective call, and each micro-step has exactly one."""
    joint_forward: bool
    """The weights are sharded, so every model call is a collective call too."""


PLAIN = Engine("DDP or one process", joint_backward=False, joint_forward=False)
FSDP2 = Engine("FSDP2", joint_backward=True, joint_forward=True)
ZERO_2 = Engine("DeepSpeed", joint_backward=True, joint_forward=False)  # And the stages below it.
ZERO_3 = Engine("ZeRO-3", joint_backward=True, joint_forward=True)


def engine_of(wrapped: nn.Module) -> Engine:
    """Below stage 3, a model taken out of DeepSpeed's wrapper is plain. TRL scores with that without a gradient."""
    if sharding.is_fsdp_unit(wrapped):
        return FSDP2
    if sharding.is_zero_shard(next(wrapped.parameters(), None)):
        return ZERO_3
    return ZERO_2 if _is_deepspeeds(wrapped) else PLAIN


def unwrapped(wrapped: Any) -> nn.Module:
    is_wrapper = isinstance(wrapped, DistributedDataParallel) or _is_deepspeeds(wrapped)
    model: nn.Module = wrapped.module if is_wrapper else wrapped
    return model


def _is_deepspeeds(wrapped: nn.Module) -> bool:
    return type(wrapped).__module__ == "deepspeed.runtime.engine"


def require_known_engine(trainer: Any) -> None:
    """Raises StepAside unless the ranks split only the batch, and at most shard the weights. All ranks say the same."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    parallelism = getattr(accelerator, "parallelism_config", None)
    if any(getattr(parallelism, f"{axis}_enabled", False) for axis in ("tp", "cp", "sp", "ep")):
        raise StepAside("accelerate's tensor, context, sequence or expert parallelism is switched on")
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise StepAside("transformers sharded the model as it loaded it")
    if kind.startswith(("NO", "MULTI_")):
        if sharding.is_fsdp_unit(trainer.model):
            raise StepAside("the model is sharded, and not by accelerate")
        return
    if kind == "FSDP":
        if getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise StepAside("the model is sharded by FSDP1. Use FSDP2")
        if type(trainer.ref_model).__name__ == "FullyShardedDataParallel":
            raise StepAside("this release of TRL shards the reference model with FSDP1")
    elif kind == "DEEPSPEED":
        _require_plain_zero(accelerator.state.deepspeed_plugin.deepspeed_config)
    else:
        raise StepAside(f"the engine is {kind}")
    if _flags.current().batch_invariant:
        engine = "FSDP2" if kind == "FSDP" else "DeepSpeed"
        raise StepAside(f"under {engine} the ranks make their model calls together, so no row can run alone. Use DDP")


def _require_plain_zero(config: dict[str, Any]) -> None:
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1 or config.get("sequence_parallel_size", 1) > 1:
        raise StepAside("DeepSpeed's tensor or sequence parallelism is switched on")
    if config.get("expert_parallel", {}).get("enabled"):
        raise StepAside("DeepSpeed's expert parallelism is switched on")
    if config.get("compile", {}).get("deepcompile"):
        raise StepAside("the model is compiled with DeepCompile")
