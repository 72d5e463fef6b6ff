"""The options of `verify`, and the job that they ask for."""

import argparse
import json
import math
import pickle
import re
from dataclasses import replace
from os.path import isdir, isfile  # Unlike Path's, they answer for a name that is too long, or out of reach.
from pathlib import Path
from typing import Any

from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying import verdict
from patcher._cli.verifying.job import DEFAULT_LORA, OUR_SETTINGS, Config, Job
from patcher._replay.rollouts import SIZE_LIMIT, Group, RolloutsError, read_rollouts

_GROUPS, _RECORDED_BATCHES, _MADE_UP_BATCHES = 4, 4, 2
_OPTION_FOR = {".yaml": "--config", ".yml": "--config", ".jsonl": "--rollouts"}
_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}  # As TRL's own option has it.


def add_set_up_options(parser: argparse.ArgumentParser) -> None:
    """Those that `doctor` takes too. Each is None unless given, so that it can win over the config file."""
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("model", nargs="?", help="a name on the Hugging Face Hub, a model's folder, or a peft adapter's folder")
    add("--model", dest="model_option", metavar="MODEL", help="the same, as an option")
    add("--config", metavar="FILE", help="the YAML that `trl grpo --config` takes; it replaces the defaults below")
    add("--device", type=_device, help="cpu, cuda, cuda:1, mps... (default: as the trainer chooses)")
    add(
        "--dtype",
        choices=["auto", *verdict.LIMITS],
        help="of the weights (default: bfloat16 on a GPU that has it, or float32)",
    )
    add("--bf16", action=switch, help="compute under bfloat16 autocast, whatever the weights are")
    add("--load-in-4bit", action=switch, help="quantize the model with bitsandbytes")
    add("--attn-implementation", metavar="NAME", help="sdpa, eager, flash_attention_2... (default: the model's)")
    add("--lora-rank", type=_count, metavar="R", help="0 trains all the weights (default: 16)")
    add("--lora-targets", metavar="NAMES", help="a comma list of modules (default: all-linear)")
    add("--no-pictures", action="store_true", help="give a picture model text alone")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of GRPOConfig, such as beta=0.04; may be repeated",
    )
    add("--trust-remote-code", action="store_true", help="let the model's own repository run code")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_set_up_options(parser)
    add = parser.add_argument
    add(
        "--rollouts",
        metavar="FILE",
        help=f"JSON Lines with prompt, completions and rewards, up to {SIZE_LIMIT >> 20} MB (default: synthetic)",
    )
    add("--groups", type=_positive, metavar="N", help=f"groups in the batch (default: {_GROUPS})")
    add(
        "--batches",
        type=_positive,
        metavar="N",
        help=f"batches to time (default: up to {_RECORDED_BATCHES} recorded ones, or {_MADE_UP_BATCHES} synthetic)",
    )
    add("--batch-size", type=_positive, metavar="N", help="rows in a micro-batch (default: one group's)")
    add("--generate", action="store_true", help="compare a whole step, in which the model really samples")


def set_up_from(options: argparse.Namespace, config: Config) -> Job:
    """All but the batch."""
    named = [name for name in (options.model, options.model_option) if name is not None]
    if len(named) > 1 or not (named or config.model):
        example = "`grpo-patcher verify HuggingFaceTB/SmolLM2-135M-Instruct`"
        where = f"on the command line, or as model_name_or_path in {config.path}" if config.path else f"as in {example}"
        raise Stop(Exit.BAD_INPUT, f"name one model, {where}")
    model, adapter = _model_and_adapter(named[0] if named else str(config.model))
    loading = dict(config.loading)
    if config.model not in (None, model):  # It is another repository's revision.
        loading.pop("revision", None)
    loading |= {name: value for name in ("attn_implementation", "trust_remote_code") if (value := vars(options)[name])}
    quantization = config.quantization
    if options.load_in_4bit is not None and options.load_in_4bit != bool((quantization or {}).get("load_in_4bit")):
        quantization = _FOUR_BITS if options.load_in_4bit else None
    return Job(
        model=model,
        adapter=adapter,
        loading=loading,
        device=options.device or config.device,
        dtype=options.dtype or config.dtype,
        autocast=config.autocast if options.bf16 is None else options.bf16,
        quantization=quantization,
        pictures=not options.no_pictures,
        lora=None if adapter else _lora(options.lora_rank, options.lora_targets, config),
        settings=config.settings | dict(options.set),
        iterations=config.iterations,
    )


def job_from(options: argparse.Namespace, config: Config) -> tuple[Config, Job]:
    """Also returns the config, which a recorded file may have filled in."""
    groups = _rollouts(options.rollouts) if options.rollouts is not None else []
    if groups and groups[0].recorded and not config.path:
        config = _as_recorded(config, groups[0].recorded.settings)
    job = set_up_from(options, config)
    if options.generate and options.batches not in (None, 1):
        raise Stop(Exit.BAD_INPUT, "--generate times one batch, in which both runs are held to the same tokens")
    size = len(groups[0].completions) if groups else config.group_size
    batch_size = options.batch_size or config.batch_size or size
    count = options.groups or _GROUPS
    if not options.groups and config.batch_size and config.accumulation:
        # One process's share of a generation batch, rounded up to whole groups and whole micro-batches.
        unit = math.lcm(size, batch_size * config.updates_per_batch)
        count = math.ceil(config.batch_size * config.accumulation * config.updates_per_batch / unit) * unit // size
    batches = 1 if options.generate else options.batches or (_RECORDED_BATCHES if groups else _MADE_UP_BATCHES)
    if groups:
        count = min(count, len(groups))
        batches = min(batches, len(groups) // count)
    updates = math.gcd(config.updates_per_batch, count * size)
    job = replace(job, batches=batches, updates_per_batch=updates, group_count=count, group_size=size)
    if options.batch_size and job.rows_in_a_step % batch_size:
        raise Stop(Exit.BAD_INPUT, f"--batch-size {batch_size} does not divide a step's {job.rows_in_a_step} rows")
    recorded = _first_batches(groups, count, batches) if groups else []
    job = replace(job, recorded=recorded, batch_size=job.largest_batch_size(batch_size), generate=options.generate)
    return config, job


def _as_recorded(config: Config, recorded: dict[str, Any]) -> Config:
    """Without a config file, the settings of the run that recorded the rollouts stand in."""
    settings = dict(recorded)
    accumulation = settings.pop("gradient_accumulation_steps", 1)
    micro_batches = settings.pop("steps_per_generation", accumulation)
    rank, dropout = settings.pop("lora_r", DEFAULT_LORA["r"]), settings.pop("lora_dropout", 0)
    unrecorded = "The weights' dtype and quantization, the adapter's targets and the loss are not recorded"
    return replace(
        config,
        lora=DEFAULT_LORA | {"r": rank, "lora_dropout": dropout} if rank else None,
        autocast=settings.pop("bf16", None),
        other_engine="use_vllm" if settings.pop("use_vllm", False) else None,
        effects=[f"{unrecorded}. They are the defaults here, unless you gave options or --config."],
        batch_size=settings.pop("per_device_train_batch_size", None),
        accumulation=min(accumulation, micro_batches),
        updates_per_batch=max(micro_batches // accumulation, 1),
        iterations=settings.pop("num_iterations", 1),
        settings=settings,
    )


def _lora(rank: int | None, targets: str | None, config: Config) -> dict[str, Any] | None:
    if rank is None and targets is None:
        return config.lora
    if rank == 0:
        return None
    lora = dict(config.lora or DEFAULT_LORA)
    if rank is not None:
        lora |= {"r": rank} if config.path and config.lora else {"r": rank, "lora_alpha": 2 * rank}
    if targets is not None:
        names = [name.strip() for name in targets.split(",")]
        lora["target_modules"] = "all-linear" if names == ["all-linear"] else names
    return lora


def _model_and_adapter(name: str) -> tuple[str, str | None]:
    if not isdir(name) and (option := _OPTION_FOR.get(Path(name).suffix.lower())):
        raise Stop(Exit.BAD_INPUT, f"{name:.200} stands where the model goes. Write `{option} {name:.200}`")
    if isfile(name):
        raise Stop(Exit.BAD_INPUT, f"{name} is a file. Name the model's folder, or its name on the Hub")
    if not re.fullmatch(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?", name) and not isdir(name):
        raise Stop(Exit.BAD_INPUT, f"{name!r:.200} is neither a folder nor the name of a model")
    config = Path(name, "adapter_config.json")
    if not isfile(config):
        if isdir(name) and not isfile(Path(name, "config.json")):
            raise Stop(Exit.BAD_INPUT, f"the folder {name} holds no model: it has no config.json")
        return name, None
    try:
        base = json.loads(config.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, RecursionError, TypeError) as error:
        raise Stop(Exit.BAD_INPUT, f"{config} names no base model: {error!r}") from None
    if not base:
        raise Stop(Exit.BAD_INPUT, f"{config} names no base model")
    return str(base), name


def _rollouts(path: str) -> list[Group]:
    try:
        return read_rollouts(path)
    except RolloutsError as error:
        raise Stop(Exit.BAD_INPUT, str(error)) from None


def _first_batches(groups: list[Group], count: int, batches: int) -> list[Group]:
    """The last batch is compared, so it needs a gradient. If none has one, the file's first such group comes in."""
    trained = [number for number, group in enumerate(groups) if len(set(group.rewards)) > 1]
    chosen = groups[: count * batches]
    if trained and trained[0] >= len(chosen):
        return [*chosen[:-1], groups[trained[0]]]
    end = max((number // count + 1 for number in trained if number < len(chosen)), default=batches) * count
    return chosen[end:] + chosen[:end]


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|xpu|npu|hpu|cuda(:[0-9]{1,3})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as cpu, cuda or cuda:1")
    return text


def _count(text: str) -> int:
    if not re.fullmatch("0*[0-9]{1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a whole number below a million")
    return int(text)


def _positive(text: str) -> int:
    if _count(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if name in OUR_SETTINGS:
        raise argparse.ArgumentTypeError(f"verify sets {name} itself")
    try:
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        pickle.dumps([[[parsed]]])  # As it will travel to a trial.
    except ValueError:
        return name, value
    except RecursionError:
        raise argparse.ArgumentTypeError(f"the value of {name} is nested too deeply") from None
    return name, parsed
