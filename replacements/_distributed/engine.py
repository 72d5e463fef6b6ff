"""Which engine runs a model, and so which of its calls talk to other ranks."""

from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from replacements._distributed import sharding
from replacements._step_aside import require

FSDP1 = "the model is sharded by FSDP1. Use FSDP2"
OTHER_PARALLELISM = "accelerate's tensor, context, sequence or expert parallelism is switched on"
# These average the ranks' gradients, and at most round them.
_AVERAGING_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


class Engine(NamedTuple):
    joint_backward: bool
    """Every backward pass is a collective call, and each micro-step has exactly one."""
    joint_forward: bool
    """The weights are sharded, so every model call is a collective call too."""


PLAIN = Engine(joint_backward=False, joint_forward=False)  # DDP, or one process.
SHARDED = Engine(joint_backward=True, joint_forward=True)  # FSDP2 and ZeRO-3.
ZERO_2 = Engine(joint_backward=True, joint_forward=False)  # And the stages below it.


def engine_of(wrapped: nn.Module) -> Engine:
    """Below stage 3, a model taken out of DeepSpeed's wrapper is plain. TRL scores with that without a gradient."""
    if sharding.is_fsdp_unit(wrapped) or sharding.has_zero_shards(wrapped):
        return SHARDED
    return ZERO_2 if _is_deepspeeds(wrapped) else PLAIN


def unwrapped(wrapped: Any) -> nn.Module:
    is_wrapper = isinstance(wrapped, DistributedDataParallel) or _is_deepspeeds(wrapped)
    model: nn.Module = wrapped.module if is_wrapper else wrapped
    return model


def require_plain_mean(wrapped: Any) -> None:
    """Raises StepAside if a rank's gradient may be clipped or compressed before it meets the others'."""
    for hook, _ in vars(wrapped).get("_comm_hooks", ()):
        is_torchs = getattr(hook, "__module__", "") == "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
        require(
            is_torchs and hook.__name__ in _AVERAGING_HOOKS,
            "DDP has a communication hook, which sees each rank's gradient",
        )
    if _is_deepspeeds(wrapped):
        has_one_bit = str(wrapped.optimizer_name()).lower().startswith(("onebit", "zeroone"))
        require(not (has_one_bit or wrapped.zero_quantized_gradients()), "DeepSpeed compresses each rank's gradient")


def require_plain_zero(config: dict[str, Any]) -> None:
    """Raises StepAside unless DeepSpeed, with this config, only splits the batch and shards."""
    splits_rows = (
        config.get("tensor_parallel", {}).get("autotp_size", 0) > 1 or config.get("sequence_parallel_size", 1) > 1
    )
    require(not splits_rows, "DeepSpeed's tensor or sequence parallelism is switched on")
    require(not config.get("expert_parallel", {}).get("enabled"), "DeepSpeed's expert parallelism is switched on")
    require(not config.get("compile", {}).get("deepcompile"), "the model is compiled with DeepCompile")


def _is_deepspeeds(wrapped: nn.Module) -> bool:
    return type(wrapped).__module__ == "deepspeed.runtime.engine"
