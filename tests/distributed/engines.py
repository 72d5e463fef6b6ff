"""How each engine is started on CPU ranks, and a training run that reports whole weights under any of them."""

import contextlib
import dataclasses
import gc
import json
import os
import tempfile
from unittest import mock

import torch

from tests.setups.processors import picture_trainer
from tests.support import training
from tests.support.models import tiny_model


class Ddp(contextlib.ExitStack):
    """An engine is set up while its `with` block lasts."""

    def __init__(self, options):
        super().__init__()
        self.options = options
        self.config = {"use_cpu": True}

    def check(self, trainer):
        assert type(trainer.model_wrapped) is torch.nn.parallel.DistributedDataParallel

    def whole(self, parameter):
        return parameter.detach()

    def assign(self, parameter, whole):
        parameter.data.copy_(whole)


class Fsdp2(Ddp):
    def __enter__(self):
        from accelerate import DistributedType, PartialState

        # accelerate shards only on GPUs. With `use_cpu` it would silently run DDP.
        backend = ("gloo", DistributedType.MULTI_GPU)
        self.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=backend))
        # transformers 4 leaves the version and the policy to the launcher's variables.
        launcher = {"FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
        launcher["FSDP_RESHARD_AFTER_FORWARD"] = "true"
        self.enter_context(mock.patch.dict(os.environ, launcher, ACCELERATE_TORCH_DEVICE="cpu"))
        settings = {"version": 2, "reshard_after_forward": True, "cpu_ram_efficient_loading": False}
        self.config = {"use_cpu": False, "fsdp": True, "fsdp_config": settings | self.options}
        return self

    def check(self, trainer):
        from torch.distributed.fsdp import FSDPModule

        assert isinstance(trainer.model_wrapped, FSDPModule)
        assert sum(isinstance(module, FSDPModule) for module in trainer.model.modules()) > 1
        assert trainer.ref_model is None or isinstance(trainer.ref_model, FSDPModule)

    def whole(self, parameter):
        return parameter.detach().full_tensor() if hasattr(parameter, "full_tensor") else parameter.detach()

    def assign(self, parameter, whole):
        from torch.distributed.tensor import distribute_tensor

        parameter.detach().copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements))


class Zero2(Ddp):
    stage = 2

    def __enter__(self):
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        # Without a threshold of 0, tiny weights are never sharded. The usual buckets take gigabytes.
        buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 4000)
        zero = {"stage": self.stage, "stage3_param_persistence_threshold": 0} | buckets | self.options
        automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        settings = dict.fromkeys([*automatic, "gradient_clipping"], "auto") | {"bf16": {"enabled": "auto"}}
        file = self.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json"))
        json.dump(settings | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}, file)
        file.flush()
        variables = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": file.name}
        self.enter_context(mock.patch.dict(os.environ, variables))
        self.enter_context(mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None))  # It would compile.
        self.callback(unset_hf_deepspeed_config)  # Or the next job's model would be born sharded.
        self.config = {"use_cpu": False, "ddp_backend": "gloo"}
        return self

    def check(self, trainer):
        from deepspeed import DeepSpeedEngine

        assert type(trainer.model_wrapped) is DeepSpeedEngine
        assert trainer.model_wrapped.zero_optimization_stage() == self.options.get("stage", self.stage)
        assert trainer.ref_model is None or type(trainer.ref_model) is DeepSpeedEngine


class Zero3(Zero2):
    stage = 3

    def check(self, trainer):
        super().check(trainer)
        head = trainer.model.get_output_embeddings().weight
        assert head.ds_tensor.numel() < head.ds_numel

    def whole(self, parameter):
        if not hasattr(parameter, "ds_tensor"):
            return parameter.detach()
        # From the shards, so that the engine's own account of what is gathered stays as it is.
        shards = [torch.empty_like(parameter.ds_tensor) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(shards, parameter.ds_tensor)
        return torch.cat(shards)[: parameter.ds_numel].view(parameter.ds_shape)

    def assign(self, parameter, whole):
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.data.copy_(whole)


ENGINES = {"ddp": Ddp, "fsdp2": Fsdp2, "zero2": Zero2, "zero3": Zero3}


def build_trainer(scenario, engine):
    from transformers import PreTrainedModel

    @torch.no_grad()
    def pull_towards(reference, policy):
        for theirs, ours in zip(reference.parameters(), policy.parameters(), strict=True):
            engine.assign(theirs, engine.whole(theirs).lerp(engine.whole(ours).to(theirs.dtype), 0.97))

    def unsharded_model(*args, **kwargs):
        # Under ZeRO-3 it would be born sharded, and never get its random weights. The reference model is born so.
        with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
            return tiny_model(*args, **kwargs)

    gc.collect()  # The last job's trainer, at the same point on every rank.
    with (
        mock.patch.object(training, "_pull_towards", pull_towards),
        mock.patch.object(training, "tiny_model", unsharded_model),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        # Each rank saves the reference model to a folder of its own.
        mock.patch.object(PreTrainedModel, "should_save_on_this_rank", return_value=True, create=True),
    ):
        return training.build_trainer(dataclasses.replace(scenario, config=scenario.config | engine.config))


def train(scenario, engine):
    return _train(build_trainer(scenario, engine), scenario, engine)


def train_on_pictures(arguments, engine):
    """`arguments` are those of `picture_trainer`, by name."""
    gc.collect()
    return _train(picture_trainer(**arguments | engine.config), training.Scenario(), engine)


def _train(trainer, scenario, engine):
    """A `training.Run` of whole weights. Its `gradients` are each step's change: DeepSpeed shows no gradient."""
    from transformers import TrainerCallback

    weights = []

    def keep_weights():
        trained = [(name, value) for name, value in trainer.model.named_parameters() if value.requires_grad]
        plain = [(name.replace("_checkpoint_wrapped_module.", ""), value) for name, value in trained]
        weights.append({name: engine.whole(value).to(torch.float64, copy=True) for name, value in plain})

    class KeepWeights(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            engine.check(trainer)
            keep_weights()

    def change(before, after):
        return {name: after[name] - value for name, value in before.items()}

    keep_weights()
    trainer.add_callback(KeepWeights())
    seen = training.train_and_watch(trainer, scenario)
    gradients = list(map(change, weights, weights[1:]))
    return training.Run(update=change(weights[0], weights[-1]), gradients=gradients, **seen)
