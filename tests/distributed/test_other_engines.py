"""Engines that cannot start on a CPU, and that we leave to TRL. Only accelerate's settings are real here."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import DistributedType, ParallelismConfig
from torch.distributed.fsdp import FullyShardedDataParallel

from replacements._step_aside import StepAside
from replacements._trl.eligibility import require_known_engine


def trainer(kind, fsdp_version=2, deepspeed=None, reference=None, **sizes):
    state = SimpleNamespace(
        fsdp_plugin=SimpleNamespace(fsdp_version=fsdp_version),
        deepspeed_plugin=SimpleNamespace(deepspeed_config=deepspeed or {}),
    )
    parallelism = ParallelismConfig(**sizes) if sizes else None
    accelerator = SimpleNamespace(distributed_type=DistributedType[kind], state=state, parallelism_config=parallelism)
    return SimpleNamespace(accelerator=accelerator, model=torch.nn.Linear(1, 1), ref_model=reference)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("FSDP", {"fsdp_version": 1}, "FSDP1"),
        ("FSDP", {"reference": object.__new__(FullyShardedDataParallel)}, "reference model with FSDP1"),
        ("FSDP", {"dp_shard_size": 2, "tp_size": 2}, "tensor, context"),
        ("FSDP", {"dp_shard_size": 2, "cp_size": 2}, "tensor, context"),
        ("MULTI_GPU", {"tp_size": 2}, "tensor, context"),
        ("DEEPSPEED", {"deepspeed": {"tensor_parallel": {"autotp_size": 2}}}, "DeepSpeed's tensor"),
        ("DEEPSPEED", {"deepspeed": {"sequence_parallel_size": 2}}, "DeepSpeed's tensor or sequence"),
        ("DEEPSPEED", {"deepspeed": {"expert_parallel": {"enabled": True}}}, "DeepSpeed's expert"),
        ("DEEPSPEED", {"deepspeed": {"compile": {"deepcompile": True}}}, "DeepCompile"),
        ("MEGATRON_LM", {}, "MEGATRON_LM"),
        ("XLA", {}, "XLA"),
    ],
)
def test_we_step_aside(kind, settings, reason):
    require_known_engine(trainer("FSDP", dp_shard_size=2, dp_replicate_size=2))
    with pytest.raises(StepAside, match=reason):
        require_known_engine(trainer(kind, **settings))
