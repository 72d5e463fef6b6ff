"""Has TRL's parser read a config's values, and sorts them into what a trial uses and what it leaves out.

No GRPOConfig is built here: with the user's values, that alone can start DeepSpeed or claim a GPU.
"""

import argparse
import dataclasses
import json
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying.config_effects import OTHER_ENGINES, effects_of
from patcher._cli.verifying.config_engine import launch_of
from patcher._cli.verifying.config_file import FLAG_PREFIX
from patcher._cli.verifying.config_hints import refuse_unknown
from patcher._cli.verifying.job import AS_SAVED, OUR_SETTINGS, Config
from patcher._cli.verifying.verdict import LIMITS

# Most of transformers' arguments save, push, report or optimize, so one is left out unless it is named here.
_OF_TRANSFORMERS = re.compile(
    r"(gradient|activation)_checkpointing.*|torch_compile.*|.*liger_kernel.*|use_cache|seed|neftune_.*|full_determinism"
)
# Most of GRPO's own shape the loss or the samples, so one is used unless it matches this.
_NOT_OF_GRPO = re.compile(
    r"vllm|(^|_)(log|hub|wandb|print|eval|ds3|dir|path|repo|url|transformers)(_|$)|reward_weights|ref_model_|_ref_model"
)
_COUNTS = {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
_COUNTS |= {"num_iterations": 1}
_GENERATION_BATCH = ("steps_per_generation", "generation_batch_size")
_READ_HERE = (*_COUNTS, "bf16", "use_cpu", "model_init_kwargs", "trust_remote_code")
_FOR_THE_REPORT = re.compile(
    r"fp16|tf32|max_steps|fsdp.*|deepspeed|parallelism_config|vllm_(mode|importance_sampling_correction)"
)
# Arguments of `from_pretrained` that spread the model over devices, or name a folder to write to.
_PLACEMENT = re.compile(r"device_map|max_memory|tp_.*|offload_.*|cache_dir")
_LORA = {
    **{"lora_r": "r", "lora_alpha": "lora_alpha", "lora_task_type": "task_type", "lora_dropout": "lora_dropout"},
    **{"lora_target_modules": "target_modules", "lora_target_parameters": "target_parameters"},
    **{"lora_modules_to_save": "modules_to_save", "use_rslora": "use_rslora", "use_dora": "use_dora"},
}
_FOUR_BITS = {
    **{"load_in_4bit": "load_in_4bit", "bnb_4bit_quant_type": "bnb_4bit_quant_type"},
    **{"use_bnb_nested_quant": "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage": "bnb_4bit_quant_storage"},
}
_OF_EVERY_MODEL = (
    *("model_name_or_path", "model_revision", "dtype", "torch_dtype", "attn_implementation"),
    *("use_peft", "load_in_4bit", "load_in_8bit"),
)


def config_from(path: str, values: dict[Any, Any]) -> Config:
    try:
        return _config(path, values)
    except (argparse.ArgumentError, ValueError) as error:
        cause = re.sub(r"^argument --(\w+)[^:]*", r"\1", str(error))
        raise Stop(Exit.BAD_INPUT, f"{path}: {cause}") from None


def _config(path: str, values: dict[Any, Any]) -> Config:
    from transformers import TrainingArguments
    from trl import GRPOConfig, ModelConfig
    from trl.scripts.grpo import make_parser

    parser = make_parser()
    refuse_unknown(values, {name for each in parser.dataclass_types for name in _fields(each)} | {"env"})
    grpos = _fields(GRPOConfig) - _fields(TrainingArguments) - {*OUR_SETTINGS, *_READ_HERE}
    passed_on = {name for name in grpos if not _NOT_OF_GRPO.search(name)}
    passed_on |= set(filter(_OF_TRANSFORMERS.fullmatch, _fields(TrainingArguments)))
    needed = {*passed_on, *_READ_HERE, *_fields(ModelConfig), *OTHER_ENGINES, *_GENERATION_BATCH}
    needed |= set(filter(_FOR_THE_REPORT.fullmatch, _fields(GRPOConfig)))
    parsed = _parsed(parser, {name: value for name, value in values.items() if name in needed})
    parsed |= {name: _as_table(name, parsed.get(name)) for name in _tables_of(GRPOConfig)}
    model = vars(ModelConfig(**{name: parsed[name] for name in _fields(ModelConfig)}))

    settings = {name: parsed[name] for name in sorted(passed_on) if name in values}
    # A trial has defaults of its own for these three. The last has two names, and `--set` has to win under either.
    settings |= {name: parsed[name] for name in ("beta", "max_completion_length")}
    newer = settings.pop("activation_checkpointing", None)
    settings["gradient_checkpointing"] = parsed["gradient_checkpointing"] if newer is None else newer
    loading, not_loaded = _loading(parsed, model)
    notes = list(_ignored_by_trl(values, loading))
    dtype = _dtype(loading)
    quantization, launch = _quantization(loading, model, dtype), launch_of(values, parsed)
    updates = _updates_per_batch(parsed, launch.ranks)
    used = {*passed_on, *_READ_HERE, *_OF_EVERY_MODEL, "env", *(_GENERATION_BATCH if updates else ())}
    used |= {*(_LORA if model["use_peft"] else ()), *(_FOUR_BITS if model["load_in_4bit"] else ())}
    variables = [f"env.{name}" for name in values.get("env", {}) if not str(name).startswith(FLAG_PREFIX)]
    left_out = sorted([*(values.keys() - used), *not_loaded, *variables])
    return Config(
        path=path,
        model=model["model_name_or_path"] and str(model["model_name_or_path"]),
        loading=loading,
        device="cpu" if parsed["use_cpu"] else "auto",
        dtype=dtype,
        autocast=not parsed["fp16"] if parsed["bf16"] is None else bool(parsed["bf16"]),
        lora=_renamed(model, _LORA) if model["use_peft"] else None,
        quantization=quantization,
        settings=settings,
        group_size=parsed["num_generations"],
        batch_size=parsed["per_device_train_batch_size"],
        accumulation=parsed["gradient_accumulation_steps"],
        updates_per_batch=updates or 1,
        iterations=parsed["num_iterations"],
        max_steps=parsed["max_steps"] if isinstance(parsed["max_steps"], int) else -1,
        other_engine=next(filter(parsed.get, OTHER_ENGINES), None),
        launch=launch,
        left_out=left_out,
        effects=[
            *notes,
            *effects_of(left_out, parsed | {name: values[name] for name in values.keys() - needed}, launch),
        ],
    )


def _fields(dataclass: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(dataclass) if field.init}


def _renamed(model: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {theirs: model[name] for name, theirs in names.items() if model.get(name) is not None}


def _parsed(parser: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Every key, with TRL's defaults. The parser converts what YAML left as text, such as `1e-5`, and nothing else."""
    for name, value in values.items():
        if isinstance(parser.get_default(name), int | float) and not isinstance(value, int | float | str | None):
            raise ValueError(f"{name} takes one number, or true or false, and not {value!r:.200}")
    parser.exit_on_error = False
    parser.set_defaults_with_config(**values, dataset_name="")  # Early releases insist on a data set.
    parsed: dict[str, Any] = vars(parser.parse_args([]))
    for name, least in _COUNTS.items():
        if type(parsed[name]) is not int or not least <= parsed[name] < 10**6:
            raise ValueError(f"{name} must be a whole number from {least} to below a million, not {parsed[name]!r:.80}")
    return parsed


def _tables_of(config: Any) -> list[str]:
    return list(getattr(config, "_VALID_DICT_FIELDS", ("model_init_kwargs", "fsdp_config", "deepspeed")))


def _as_table(name: str, value: Any) -> Any:
    """TRL also takes a table as JSON text."""
    from transformers.training_args import _convert_str_dict

    try:
        return _convert_str_dict(json.loads(value)) if isinstance(value, str) and value.startswith("{") else value
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def _updates_per_batch(parsed: dict[str, Any], ranks: int) -> int | None:
    """The optimizer steps that a generation batch is cut into. None if that is not a whole number."""
    for name in _GENERATION_BATCH:
        if not (parsed.get(name) is None or (type(parsed[name]) is int and 0 < parsed[name] < 10**6)):
            raise ValueError(f"{name} must be a whole number from 1 to below a million, not {parsed[name]!r:.80}")
    accumulation, rows = parsed["gradient_accumulation_steps"], parsed.get("generation_batch_size")
    micro_batches = (
        rows / (parsed["per_device_train_batch_size"] * ranks) if rows else parsed.get("steps_per_generation")
    )
    updates = (micro_batches or accumulation) / accumulation
    return int(updates) if updates.is_integer() else None


def _ignored_by_trl(values: dict[str, Any], loading: dict[str, Any]) -> Iterator[str]:
    """A script of the user's may do what `trl grpo` does not. Where the two may differ, that is said."""
    import trl

    release = Version(trl.__version__).release
    of_the_model = ("dtype", "torch_dtype", "attn_implementation", "load_in_4bit", "load_in_8bit", "model_revision")
    ignored = of_the_model if release < (0, 26) else ("model_init_kwargs",) if release < (1, 14) else ()
    if names := ", ".join(filter(values.get, ignored)):
        yield f"{names}: Used here, as by a script that passes it on. This release's `trl grpo` ignores it."
    if loading.get("dtype") and loading.get("torch_dtype") not in (None, loading["dtype"]):
        yield f"model_init_kwargs.torch_dtype: TRL loads {loading['dtype']} all the same, as here. Set dtype."


def _loading(parsed: dict[str, Any], model: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `from_pretrained`, and the names of those that are left out."""
    extra = parsed["model_init_kwargs"] or {}
    if not (isinstance(extra, dict) and all(isinstance(name, str) for name in extra)):
        raise ValueError("model_init_kwargs must hold lines of `name: value`")
    loading = {
        "revision": model["model_revision"] and str(model["model_revision"]),
        "attn_implementation": model["attn_implementation"],
        "trust_remote_code": parsed["trust_remote_code"],
        "dtype": model.get("dtype"),
        "torch_dtype": None if "dtype" in model else model.get("torch_dtype"),
    }
    loading = {name: value for name, value in loading.items() if value} | extra
    placing = list(filter(_PLACEMENT.fullmatch, extra))
    kept = {name: value for name, value in loading.items() if name not in placing}
    return kept, [f"model_init_kwargs.{name}" for name in placing]


def _dtype(loading: dict[str, Any]) -> str:
    """Takes it out of `loading`. In transformers the newer name wins."""
    import transformers

    unset = "auto" if Version(transformers.__version__).major >= 5 else "float32"
    dtype = str(next(filter(None, [loading.pop(name, None) for name in ("dtype", "torch_dtype")]), unset))
    if dtype not in ("auto", *LIMITS):
        raise ValueError(f"dtype must be auto, {', '.join(LIMITS)}, and not {dtype!r:.80}")
    return AS_SAVED if dtype == "auto" else dtype


def _quantization(loading: dict[str, Any], model: dict[str, Any], dtype: str) -> dict[str, Any] | None:
    """Takes bitsandbytes' settings out of `loading`, so that options can override them."""
    spelled_out = loading.get("quantization_config")
    if isinstance(spelled_out, dict) and (spelled_out.get("load_in_4bit") or spelled_out.get("load_in_8bit")):
        return {"bnb_4bit_compute_dtype": "float32", **loading.pop("quantization_config")}
    if model["load_in_4bit"]:
        # TRL's layers compute in the model's `dtype`, also where `model_init_kwargs` loads another.
        differs = model.get("dtype") in LIMITS and model["dtype"] != dtype
        return _renamed(model, _FOUR_BITS | ({"dtype": "bnb_4bit_compute_dtype"} if differs else {}))
    return {"load_in_8bit": True} if model["load_in_8bit"] else None


def main(exchange: Path) -> None:
    answer: Config | str
    try:
        answer = config_from(*pickle.loads(exchange.read_bytes()))
    except Stop as stop:
        answer = str(stop)
    exchange.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
