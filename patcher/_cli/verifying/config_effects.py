"""What the settings that a trial leaves out do to the run. One that is not known to do nothing gets a sentence."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.specifiers import SpecifierSet

from patcher._cli.verifying.job import Launch

OTHER_ENGINES = ("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching")
# They change no feature, and no time or memory of generation and the update.
_INERT = re.compile(
    r"(.*_)?(log|logging|hub|wandb|print|eval|save|dir|path|repo|url|dataset|datasets|metric|metrics|reward)(_.*)?"
    r"|(adam|lr|warmup|optim|dataloader|trackio|do|label|lora|bnb|ref_model|include|data|test_split)(_.*)?"
    r"|learning_rate|weight_decay|max_grad_norm|max_steps|num_train_epochs|report_to|run_name|project|seed|debug"
    r"|disable_tqdm|resume_from_checkpoint|ignore_data_skip|restore_callback_states_from_checkpoint|streaming"
    r"|load_best_model_at_end|greater_is_better|prediction_loss_only|remove_unused_columns|length_column_name"
    r"|enable_jit_checkpoint|local_rank|sync_ref_model|train_sampling_strategy|use_(rslora|dora|bnb_nested_quant)"
    r"|ignore_bias_buffers|accelerator_config|average_tokens_across_devices|env\.(WANDB|HF|MLFLOW|TRACKIO)_.*"
    r"|model_init_kwargs\.cache_dir"
)
# The sentences on the engine and on vLLM speak for these.
_OF_THE_LAUNCH = re.compile(
    r".*(fsdp|deepspeed|vllm|parallelism|transformers_(paged|continuous)|zero|offload_.*_device).*|(ds3|ddp|rdzv)_.*"
    r"|accelerate_config|config_file|num_(processes|machines)|nproc_per_node|nnodes|multi_gpu|main_process_.*|gpu_ids"
    r"|(machine|node)_rank|master_(addr|port)|standalone|dynamo_.*|mixed_precision"
)
_EFFECTS = {
    "fp16": "The run computes under float16 autocast, and this trial does not. Its times and rounding are others",
    "tf32": "The run's float32 products are faster than here, so the host's time weighs more",
    "auto_find_batch_size": "The run may settle on a smaller batch",
    "torch_empty_cache_steps": "Emptying the allocator's cache takes time, with or without us",
    "ddp_static_graph": "With several ranks, `merging`, `batching` and `balancing` step aside in training",
    "steps_per_generation": "Here each step has a generation batch of its own. The run's are cut otherwise, so it "
    "may share and merge less, and run an old-policy pass",
}
_EFFECTS["generation_batch_size"] = _EFFECTS["steps_per_generation"]
_ON_ONE_DEVICE = (
    "Here the model is on one device. Spread or offloaded, it gets no static cache and fewer compiled layers"
)
_SHARDED = (
    "With sharded weights `skipping` acts only where it shortens the slowest rank, `generation` has no traced or "
    "compiled layers, and gathering weights takes time that only `merging` saves"
)


def effects_of(left_out: list[str], values: dict[str, Any], launch: Launch) -> Iterator[str]:
    """`values` are the file's, over TRL's defaults."""
    yield from _of_the_launch(launch)
    yield from _of_generation(values)
    unknown = []
    for name in left_out:
        if name in _EFFECTS:
            yield from [f"{name}: {_EFFECTS[name]}."] * (values.get(name) not in (None, False, "no"))
        elif name.startswith("model_init_kwargs.") and not _INERT.fullmatch(name):
            yield f"{name}: {_ON_ONE_DEVICE}."
        elif not (_INERT.fullmatch(name) or _OF_THE_LAUNCH.fullmatch(name)):
            unknown.append(name)
    if unknown:
        yield f"{', '.join(unknown)}: It is not known whether a feature or a figure depends on that."


def _of_the_launch(launch: Launch) -> Iterator[str]:
    for path in launch.unread:
        yield f"{path} cannot be read, so its engine may be one that we step aside for."
    if launch.has_float16:
        yield f"mixed_precision: {_EFFECTS['fp16']}."
    if launch.has_fsdps_checkpoints:
        yield "FSDP's checkpointing is not used here. With it `activations` keeps no layer, and the update gains less."
    if launch.engine == "FSDP":
        yield "FSDP's version is not given. Under FSDP1 we step aside."
    if launch.engine and not launch.why_not_served:
        ranks = f" on {launch.ranks} ranks" * (launch.ranks > 1)
        is_sharded = launch.engine.startswith("FSDP") or launch.engine in ("ZeRO-3", "DeepSpeed")
        yield (
            f"{launch.engine}{ranks}: One process was tried. So `balancing` was not, nor the time that ranks "
            f"communicate. The run spends a quarter of its free memory on speed, "
            f"and not half.{f' {_SHARDED}.' * is_sharded}"
        )


def _of_generation(values: dict[str, Any]) -> Iterator[str]:
    import trl

    if engine := next(filter(values.get, OTHER_ENGINES), None):
        words = f"{engine}: That engine generates, so `generation` is off, and only the update gains."
        if engine == "use_vllm" and values.get("vllm_mode") == "colocate":
            words += " Unless vLLM sleeps, it leaves less memory for `merging` and `activations`."
        corrects = engine == "use_vllm" and values.get("vllm_importance_sampling_correction")
        if corrects and SpecifierSet("<1.18").contains(trl.__version__, prereleases=True):
            words += " This TRL also runs an old-policy pass for it, which gains from `packing` and `sharing` alone."
        yield words
