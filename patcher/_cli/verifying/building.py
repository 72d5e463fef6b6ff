"""Builds a trial's trainer: the same one, weight for weight, in every process."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import nn

from patcher._cli.verifying import noise, precision
from patcher._cli.verifying.batch import groups_for, picture_for, with_fewer_completions
from patcher._cli.verifying.job import Job
from patcher._cli.verifying.loading import load
from patcher._replay.trainer import replaying_trainer

_SAMPLED_TOKENS = 64


class Built(NamedTuple):
    trainer: Any
    precision: str
    """The dtype that the model computes in, or would without `in_float32`."""
    has_noise: bool
    had_other_noise: bool


def for_this_release(job: Job) -> Job:
    """TRL 0.16 shuffles its data whatever it is told, and before 0.18 a generation batch is one step's."""
    if _release() < (0, 17):
        job = replace(job, batches=1, recorded=job.recorded[-job.group_count :])
    return replace(job, updates_per_batch=1) if _release() < (0, 18) else job


def _release() -> tuple[int, ...]:
    import trl

    return Version(trl.__version__).release


def build_trainer(job: Job, folder: str, *, in_float32: bool, is_compared: bool) -> Built:
    release = _release()
    on_cpu = job.device == "cpu" or not _has_accelerator()
    torch.manual_seed(0)
    model, processor = load(job, on_cpu=on_cpu)
    with_pictures = hasattr(processor, "image_processor")
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tokenizer = processor.tokenizer if with_pictures else processor
    groups = groups_for(job, tokenizer, context_length, with_pictures=with_pictures)
    autocast = model.dtype == torch.bfloat16 if job.autocast is None else job.autocast
    model = _with_adapter(model, job)
    if autocast and precision.bits_of(model):
        precision.round_adapter(model)

    batch_size = job.batch_size
    if release < (0, 17):  # Each micro-batch holds whole groups.
        batch_size = max(batch_size, 2)
        groups = [with_fewer_completions(group, batch_size) for group in groups]
    settings: dict[str, Any] = {"gradient_checkpointing": True, "max_completion_length": 1024} | job.settings
    settings["shuffle_dataset"] = False
    if is_compared and settings.get("neftune_noise_alpha"):
        settings["neftune_noise_alpha"] = noise.VANISHING
    micro_batches = job.group_count * len(groups[0].completions) // batch_size
    if job.updates_per_batch > 1:
        settings["steps_per_generation"] = micro_batches
    if job.batches > 1:
        groups = groups[: job.group_count] + groups
    if job.generate:
        longest = job.settings.get("max_completion_length") or _SAMPLED_TOKENS
        settings["max_completion_length"] = math.ceil(longest * job.share_of_text)
    if job.loading and release >= (0, 22):  # For the reference model. Earlier releases refuse it beside a model.
        settings.setdefault("model_init_kwargs", dict(job.loading))
    trainer = replaying_trainer(
        model,
        processor,
        groups,
        folder,
        generate=job.generate,
        as_messages=with_pictures,
        pictures=list(map(picture_for, groups)) if with_pictures else (),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=micro_batches // job.updates_per_batch,
        num_iterations=job.iterations,
        max_steps=job.steps,
        learning_rate=0.0,
        use_cpu=on_cpu,
        bf16=autocast and not in_float32,
        **settings,
    )
    if job.device != "auto" and trainer.accelerator.device.type != job.device.partition(":")[0]:
        raise ValueError(f"torch finds no device {job.device}: the trainer chose {trainer.accelerator.device}")
    if job.lora and "ref" in model.peft_config:  # TRL copies an adapter that it did not make. A new one needs none.
        model.delete_adapter("ref")
    had_other_noise = is_compared and noise.make_harmless(trainer.model)
    if trainer.ref_model is not None and trainer.ref_model.dtype != model.dtype:
        trainer.ref_model.float()  # TRL 0.26 loads it as it was saved, whose rounding the limits do not allow for.
    dtype = precision.narrowest(trainer.model, autocast=autocast)
    if in_float32:  # Last, so that the weights have been rounded as in the other trials.
        for each in filter(None, (trainer.model, trainer.ref_model)):
            precision.widen(each)
    has_noise = noise.adapters_dropout(trainer.model) or bool(settings.get("neftune_noise_alpha"))
    return Built(trainer, dtype, has_noise, had_other_noise)


def _has_accelerator() -> bool:
    kinds = [getattr(torch, kind) for kind in ("cuda", "mps", "xpu", "npu", "hpu") if hasattr(torch, kind)]
    return any(kind.is_available() for kind in kinds)


def _with_adapter(model: Any, job: Job) -> Any:
    if job.adapter is None and job.lora is None:
        return model
    try:
        import peft
    except ModuleNotFoundError as error:
        raise ValueError(f"LoRA needs peft ({error}). Install it, or pass --lora-rank 0") from None
    if job.lora is None:
        return peft.PeftModel.from_pretrained(model, job.adapter, is_trainable=True)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | job.lora))
    for name, parameter in model.named_parameters():
        if "lora_" in name and not parameter.any():  # While one half is zero, the other has no gradient to compare.
            nn.init.normal_(parameter, std=0.002)
    return model
