"""One training run of the benchmark. It needs a process of its own, in which TRL has not been imported."""

import contextlib
import functools
import io
import logging
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import patcher
from benchmarks import families, measure, offline_model
from benchmarks.operators import Operators
from benchmarks.phases import Generation, watching_generation
from benchmarks.tokens import watching_tokens
from benchmarks.tool_loop import calling_tools
from benchmarks.workloads import BY_NAME, WORDS, Workload
from patcher._replay.trainer import load_model, load_tokenizer, replaying_trainer
from patcher._stack import with_stack_room

OURS, FAIR, AS_IT_IS = "grpo-patcher", "TRL", "TRL, scoring padding"
UNTESTED, OWN_LOSS = "grpo-patcher, TRL untested", "grpo-patcher, own loss"
GRAPHS = "grpo-patcher, with graphs"
UNCOMPILED, LEAST_MEMORY = "PATCHER_COMPILE=0", "PATCHER_MAX_MEMORY_MB=0"
UNBALANCED = "PATCHER_DISABLE=balancing"
INVARIANT, LIGER = "grpo-patcher, batch invariant", "TRL with Liger Kernel"
OLD, OURS_ON_OLD = "TRL 0.24", "grpo-patcher on TRL 0.24"
# Each has the features of the one before it, and one more.
FEATURE_BY_FEATURE = {
    "head": "native,packing,skipping,batching,merging,activations",
    "+ native": "packing,skipping,batching,merging,activations",
    "+ packing": "sharing,skipping,batching,merging,activations",
    "+ sharing": "skipping,batching,merging,activations",
    "+ skipping": "batching,merging,activations",
    "+ batching": "merging,activations",
    "+ merging": "activations",
}
_FLAGS = {
    OURS: {},
    OURS_ON_OLD: {},
    UNTESTED: {},
    OWN_LOSS: {"PATCHER_TRUST_HOOKS": "1"},
    UNCOMPILED: {"PATCHER_COMPILE": "0"},
    LEAST_MEMORY: {"PATCHER_MAX_MEMORY_MB": "0"},
    UNBALANCED: {"PATCHER_DISABLE": "balancing"},
    GRAPHS: {"PATCHER_GRAPHS": "1"},
    INVARIANT: {"PATCHER_BATCH_INVARIANT": "1"},
    **{name: {"PATCHER_DISABLE": switched_off} for name, switched_off in FEATURE_BY_FEATURE.items()},
}
_PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OLD_STACK = Path(__file__).parents[1] / ".stacks" / "trl-0.24"


@dataclass(frozen=True)
class Setting:
    workload: str | Workload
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
    step_seconds: list[float]
    step_flops: list[int]
    generation: Generation | None = None


def workload_of(setting):
    return BY_NAME[setting.workload] if isinstance(setting.workload, str) else setting.workload


def _model_and_processor(setting, workload):
    dtype = getattr(torch, setting.dtype)
    if workload.trl_defaults:
        return load_model(setting.model, "float32"), load_tokenizer(setting.model)
    if workload.tower:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        processor = AutoProcessor.from_pretrained(_PICTURE_MODEL, padding_side="left")
        processor.image_processor.do_image_splitting = False  # 17 tiles would take stock TRL minutes a step on a CPU.
        return AutoModelForImageTextToText.from_pretrained(_PICTURE_MODEL, dtype=dtype), processor
    if workload.family:
        model = families.model_of(workload.family, launch_bound=workload.launch_bound)
        return model.to(dtype), offline_model.tokenizer()
    if workload.qwen3:
        return offline_model.qwen3(*workload.qwen3).to(dtype), offline_model.tokenizer()
    if workload.launch_bound:
        return offline_model.launch_bound().to(dtype), offline_model.tokenizer()
    return load_model(setting.model, setting.dtype), load_tokenizer(setting.model)


def _in_four_bits(model, folder, device):
    from transformers import BitsAndBytesConfig

    model.save_pretrained(folder := Path(folder, "model"))
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype)
    return type(model).from_pretrained(folder, dtype=model.dtype, quantization_config=config, device_map=device)


def _noise_picture(seed):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8))


def build_trainer(setting, folder, **config):
    from peft import LoraConfig, get_peft_model

    workload = workload_of(setting)
    groups, ranks = workload.groups(setting.rollouts), int(os.environ.get("WORLD_SIZE", 1))
    model, processor = _model_and_processor(setting, workload)
    if workload.four_bits:
        model = _in_four_bits(model, folder, setting.device)
    torch.manual_seed(0)
    adapted = r".*text_model.*_proj" if workload.tower == "frozen" else "all-linear"
    if workload.trl_defaults:
        config = {"optim": "adamw_torch_fused", "learning_rate": 1e-6, "max_grad_norm": 1.0, "bf16": True} | config
    elif workload.lora_dropout is not None:
        lora = {"r": 16, "lora_alpha": 32, "lora_dropout": workload.lora_dropout, "target_modules": adapted}
        model = get_peft_model(model, LoraConfig(**lora, task_type="CAUSAL_LM"))
    return replaying_trainer(
        model,
        processor,
        groups,
        folder,
        generate=bool(workload.generated_tokens),
        as_messages=bool(workload.tower) or workload.turns > 1,
        pictures=[_noise_picture(number) for number in range(len(groups))] if workload.tower else (),
        per_device_train_batch_size=workload.batch_size,
        gradient_accumulation_steps=workload.accumulation,
        generation_batch_size=math.lcm(ranks * workload.batch_size * workload.accumulation, len(groups[0].completions)),
        max_completion_length=workload.generated_tokens or 1024,
        max_steps=setting.steps or workload.steps,
        gradient_checkpointing=True,
        beta=workload.beta,
        **{"use_cpu": setting.device == "cpu", "bf16": workload.autocast or setting.dtype == "bfloat16"} | config,
    )


def _tool_loop(trainer, turns):
    if turns == 1:
        return contextlib.nullcontext()
    trainer.max_completion_length = 1024  # Of all turns. One turn's limit is in the generation config.
    return calling_tools(trainer, turns, lambda ids: " ".join(WORDS[: 10 + sum(ids) % 17] * 2))


def _warm_up(trainer, device, *, samples):
    with contextlib.ExitStack() as briefly:
        if device == "cpu":
            briefly.enter_context(mock.patch.object(trainer.args, "max_steps", 1))
        if device == "cpu" and samples:  # A whole step would take stock TRL minutes.
            short = trainer.train_dataset.map(lambda row: {"prompt": row["prompt"][-200:]})
            briefly.enter_context(mock.patch.object(trainer, "train_dataset", short))
            briefly.enter_context(mock.patch.object(trainer.generation_config, "max_new_tokens", 4))
        trainer.train()


def measured_training(trainer, setting, count_operators, turn):
    from transformers import TrainerCallback

    tokens, operators, peak, clock = [], Operators(), measure.PeakMemory(setting.device), {}
    step_ends, flops = [0.0], [0]

    class Clock(TrainerCallback):
        def on_train_begin(self, *ignored, **also_ignored):
            clock["start"] = measure.now(setting.device)

        def on_step_end(self, args, state, control, **ignored):
            paused = measure.now(setting.device)
            step_ends.append(paused - clock["start"])
            flops.append(operators.flops)
            if turn:
                turn.give_way()
                clock["start"] += measure.now(setting.device) - paused

    trainer.add_callback(Clock())
    counting = watching_tokens(trainer.model, lambda _, ids: tokens.append(ids.numel()))
    with counting, operators if count_operators else contextlib.nullcontext():
        with_stack_room(trainer.train)  # So that bad luck in the depth of its stack cannot slow the baseline.
    seconds, steps = measure.now(setting.device) - clock["start"], trainer.state.global_step
    counts = sum(tokens), len(tokens) / steps, operators.count / steps, operators.flops
    return Result(seconds, peak.megabytes(), *counts, None, np.diff(step_ends).tolist(), np.diff(flops).tolist())


def _call_for_checks(trainer, who):
    """After the warm-up, so that the first checks are timed too."""
    if who == UNTESTED:
        every_part = ("scoring", "compute_loss", "_compute_loss", "_prepare_inputs", "training_step")
        trainer._patcher_release = trainer._patcher_release._replace(unknown=every_part)
    elif who == OWN_LOSS:
        trainer.compute_loss = functools.partial(type(trainer).compute_loss, trainer)


def become(who, setting, turn):
    """Sets this process up as that contestant, before TRL is imported."""
    os.environ |= {"PATCHER_STRICT": "1", "PATCHER_BATCH_INVARIANT": "0"} | _FLAGS.get(who, {"PATCHER_DISABLE": "1"})
    logging.getLogger("patcher").setLevel(logging.WARNING)
    if turn and workload_of(setting).launch_bound and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # A virtual machine's cores drift apart.
    if who in (OLD, OURS_ON_OLD):
        sys.path.insert(0, str(OLD_STACK))
    if workload_of(setting).four_bits:
        sys.path.append(str(OLD_STACK.with_name("bitsandbytes")))
    if who == FAIR and setting.device == "cpu":
        from trl.trainer import utils

        utils._use_triton = lambda device: True  # The head then scores only completion tokens, as on a GPU.


def train(who, setting, count_operators, turn=None, watch=None):
    """`watch` is a context for the measured run."""
    patched, workload = who in _FLAGS, workload_of(setting)
    become(who, setting, turn)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = build_trainer(setting, folder, use_liger_kernel=who == LIGER)
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained).detach()
        generation = watching_generation(trainer) if workload.generated_tokens else None
        with _tool_loop(trainer, workload.turns):
            if setting.warm_up:
                _warm_up(trainer, setting.device, samples=bool(generation))
                if generation:
                    generation.clear()
            _call_for_checks(trainer, who)
            with turn or contextlib.nullcontext(), watch or contextlib.nullcontext():
                result = measured_training(trainer, setting, count_operators, turn)
    update = torch.nn.utils.parameters_to_vector(trained).detach() - before
    if patched:
        for name, feature in patcher.status(trainer).features.items():
            if name == "generation":
                print(f"{name}: {feature.reason}\n" * bool(generation), end="", file=sys.stderr)
            elif not feature.active and who not in FEATURE_BY_FEATURE and name not in ("fusion", "balancing"):
                print(f"{name} was off: {feature.reason}", file=sys.stderr)
    return replace(result, update=update.float().cpu().numpy(), generation=generation)
