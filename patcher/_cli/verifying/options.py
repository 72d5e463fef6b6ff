"""The options of `verify`, and the job that they ask for."""

import argparse
import json
import pickle
import re
from os.path import isdir, isfile  # Unlike Path's, they answer for a name that is too long, or out of reach.
from pathlib import Path
from typing import Any

from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying import verdict
from patcher._cli.verifying.job import SYNTHETIC_GROUP_SIZE, Job
from patcher._replay.rollouts import SIZE_LIMIT, Group, RolloutsError, read_rollouts

# These make the trials one measurable step on recorded completions.
_OUR_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "steps_per_generation"),
    *("num_generations", "num_iterations", "max_steps", "learning_rate", "output_dir", "use_cpu", "use_vllm"),
    *("bf16", "fp16"),
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a name on the Hugging Face Hub, a model's folder, or a peft adapter's folder")
    add("--model", dest="model_option", metavar="MODEL", help="the same, as an option")
    add("--device", type=_device, default="auto", help="cpu, cuda, cuda:1, mps... (default: as the trainer chooses)")
    add(
        "--dtype",
        choices=["auto", *verdict.LIMITS],
        default="auto",
        help="of the weights (default: bfloat16 on a GPU that has it, or float32)",
    )
    add("--bf16", action="store_true", help="compute under bfloat16 autocast, whatever the weights are")
    add("--lora-rank", type=_count, default=16, metavar="R", help="0 trains all the weights (default: 16)")
    add("--lora-targets", default="all-linear", metavar="NAMES", help="a comma list of modules (default: all-linear)")
    add(
        "--rollouts",
        metavar="FILE",
        help=f"JSON Lines with prompt, completions and rewards, up to {SIZE_LIMIT >> 20} MB (default: synthetic)",
    )
    add("--groups", type=_positive, default=4, metavar="N", help="groups in the batch (default: 4)")
    add("--batch-size", type=_positive, metavar="N", help="rows in a micro-batch (default: one group's)")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of GRPOConfig, such as beta=0.04; may be repeated",
    )
    add("--generate", action="store_true", help="compare a whole step, in which the model really samples")
    add("--trust-remote-code", action="store_true", help="let the model's own repository run code")


def job_from(options: argparse.Namespace) -> Job:
    if (options.model is None) == (options.model_option is None):
        raise Stop(Exit.BAD_INPUT, "name one model, as in `grpo-patcher verify HuggingFaceTB/SmolLM2-135M-Instruct`")
    model, adapter = _model_and_adapter(options.model or options.model_option or "")
    recorded = _first_groups(options.rollouts, options.groups) if options.rollouts is not None else []
    names = [name.strip() for name in options.lora_targets.split(",")]
    lora = {
        "r": options.lora_rank,
        "lora_alpha": 2 * options.lora_rank,
        "target_modules": "all-linear" if names == ["all-linear"] else names,
    }
    job = Job(
        model=model,
        adapter=adapter,
        trust_remote_code=options.trust_remote_code,
        device=options.device,
        dtype=options.dtype,
        autocast=options.bf16,
        lora=lora if options.lora_rank and not adapter else None,
        settings=dict(options.set),
        generate=options.generate,
        recorded=recorded,
        group_count=len(recorded) or options.groups,
        batch_size=options.batch_size or (len(recorded[0].completions) if recorded else SYNTHETIC_GROUP_SIZE),
    )
    if job.rows % job.batch_size:
        raise Stop(Exit.BAD_INPUT, f"--batch-size {job.batch_size} does not divide the batch's {job.rows} rows")
    return job


def _model_and_adapter(name: str) -> tuple[str, str | None]:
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


def _first_groups(path: str, count: int) -> list[Group]:
    """If their rewards leave no gradient, the file's first group that has one takes the last place."""
    try:
        groups = read_rollouts(path)
    except RolloutsError as error:
        raise Stop(Exit.BAD_INPUT, str(error)) from None
    trained = next((number for number, group in enumerate(groups) if len(set(group.rewards)) > 1), 0)
    return groups[:count] if trained < count else [*groups[: count - 1], groups[trained]]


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
    if name in _OUR_SETTINGS:
        raise argparse.ArgumentTypeError(f"verify sets {name} itself")
    try:
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        pickle.dumps([[[parsed]]])  # As it will travel to a trial.
    except ValueError:
        return name, value
    except RecursionError:
        raise argparse.ArgumentTypeError(f"the value of {name} is nested too deeply") from None
    return name, parsed
