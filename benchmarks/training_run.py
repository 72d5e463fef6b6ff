"""One training run of the benchmark. It needs a process of its own, in which TRL has not been imported."""

import contextlib
import io
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import patcher
from benchmarks import measure, offline_model
from benchmarks.workloads import WORKLOADS, Workload
from patcher._replay.trainer import load_model, load_tokenizer, replaying_trainer

OURS, FAIR, AS_IT_IS = "grpo-patcher", "TRL", "TRL, scoring padding"
INVARIANT, LIGER = "grpo-patcher, batch invariant", "TRL with Liger Kernel"
OLD, OURS_ON_OLD = "TRL 0.24", "grpo-patcher on TRL 0.24"
# Each has the features of the one before it, and one more.
FEATURE_BY_FEATURE = {
    "head": "native,packing,skipping,batching,merging",
    "+ native": "packing,skipping,batching,merging",
    "+ packing": "sharing,skipping,batching,merging",
    "+ sharing": "skipping,batching,merging",
    "+ skipping": "batching,merging",
    "+ batching": "merging",
}
_FLAGS = {
    OURS: {},
    OURS_ON_OLD: {},
    INVARIANT: {"PATCHER_BATCH_INVARIANT": "1"},
    **{name: {"PATCHER_DISABLE": switched_off} for name, switched_off in FEATURE_BY_FEATURE.items()},
}
OLD_STACK = Path(__file__).parents[1] / ".stacks" / "trl-0.24"


@dataclass(frozen=True)
class Setting:
    workload: str | Workload
    """One that is given by name is one of WORKLOADS."""
    model: str
    rollouts: str | None
    device: str
    dtype: str
    steps: int | None
    warm_up: bool = False
    """The first step runs once before the measured run, so that probes, libraries and kernels have loaded. On a GPU
    every step does, since cuDNN builds a plan for each shape that it has not seen."""


@dataclass
class Result:
    seconds: float
    megabytes: float
    tokens: int
    calls: float
    """Of the model, in each step."""
    operators: float
    """Those that torch dispatches in each step, views included."""
    flops: int
    update: object
    """A NumPy array: a tensor would not outlive the process that sends it."""


class Operators(TorchDispatchMode):
    """Counts operators, and the FLOPs of products and of the pairs of tokens that a causal mask leaves attention."""

    def __init__(self):
        super().__init__()
        self.count = self.flops = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        name = function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            left, right = args[1:3] if "add" in name else args[:2]
            self.flops += 2 * left.numel() * right.size(-1)
        elif name == "_linear_pointwise":
            self.flops += 2 * args[0].numel() * args[1].size(0)
        elif name.startswith(("_scaled_dot_product", "_efficient_attention")):
            backward = name.endswith("backward")
            query, key = args[1:3] if backward else args[:2]
            axis = 1 if name.startswith("_efficient") else 2
            mean_keys = key.size(axis) - (query.size(axis) - 1) / 2
            self.flops += int((10 if backward else 4) * query.numel() * mean_keys)
        return function(*args, **(kwargs or {}))


def workload_of(setting):
    named = isinstance(setting.workload, str)
    return WORKLOADS[setting.workload] if named else setting.workload


def build_trainer(setting, folder, **config):
    from peft import LoraConfig, get_peft_model

    workload = workload_of(setting)
    groups = workload.groups(setting.rollouts)
    if workload.launch_bound:
        model, tokenizer = offline_model.launch_bound()
        model = model.to(getattr(torch, setting.dtype))
    else:
        model, tokenizer = load_model(setting.model, setting.dtype), load_tokenizer(setting.model)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    return replaying_trainer(
        model,
        tokenizer,
        groups,
        folder,
        generate=bool(workload.generated_tokens),
        per_device_train_batch_size=workload.batch_size,
        gradient_accumulation_steps=workload.accumulation,
        generation_batch_size=math.lcm(workload.batch_size * workload.accumulation, len(groups[0].completions)),
        max_completion_length=workload.generated_tokens or 1024,
        max_steps=setting.steps or workload.steps,
        gradient_checkpointing=True,
        bf16=setting.dtype == "bfloat16",
        **{"use_cpu": setting.device == "cpu"} | config,
    )


def _measured_training(trainer, setting, count_operators, turn):
    from transformers import TrainerCallback

    tokens, operators, peak, clock = [], Operators(), measure.PeakMemory(setting.device), {}

    class Clock(TrainerCallback):
        def on_train_begin(self, *ignored, **also_ignored):
            clock["start"] = measure.now(setting.device)

        def on_step_end(self, args, state, control, **ignored):
            if turn:
                paused = measure.now(setting.device)
                turn.give_way()
                clock["start"] += measure.now(setting.device) - paused

    trainer.add_callback(Clock())
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    with operators if count_operators else contextlib.nullcontext():
        trainer.train()
    seconds, steps = measure.now(setting.device) - clock["start"], trainer.state.global_step
    counts = sum(tokens), len(tokens) / steps, operators.count / steps, operators.flops
    return Result(seconds, peak.megabytes(), *counts, update=None)


def train(who, setting, count_operators, turn=None):
    patched = who in _FLAGS
    os.environ |= {"PATCHER_STRICT": "1", "PATCHER_BATCH_INVARIANT": "0"} | _FLAGS.get(who, {"PATCHER_DISABLE": "1"})
    if who in (OLD, OURS_ON_OLD):
        sys.path.insert(0, str(OLD_STACK))
    if who == FAIR and setting.device == "cpu":
        from trl.trainer import utils

        utils._use_triton = lambda device: True  # The head then scores only completion tokens, as on a GPU.

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = build_trainer(setting, folder, use_liger_kernel=who == LIGER)
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained).detach()
        if setting.warm_up:
            with mock.patch.object(trainer.args, "max_steps", 1 if setting.device == "cpu" else trainer.args.max_steps):
                trainer.train()
        with turn or contextlib.nullcontext():
            result = _measured_training(trainer, setting, count_operators, turn)
    update = torch.nn.utils.parameters_to_vector(trained).detach() - before
    if patched:
        for name, feature in patcher.status().features.items():
            if not feature.active and who not in FEATURE_BY_FEATURE:
                print(f"{name} was off: {feature.reason}", file=sys.stderr)
    return replace(result, update=update.float().cpu().numpy())
