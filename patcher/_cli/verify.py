"""`verify`: one batch, stock and patched, on the user's own model."""

import argparse
import json
import math
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from patcher import _flags
from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying import verdict
from patcher._cli.verifying.job import PATCHED, REFEREE, STOCK, SYNTHETIC_GROUP_SIZE, Job, Outcome
from patcher._cli.verifying.launching import TrialFailed, launch
from patcher._replay.rollouts import SIZE_LIMIT, Group, RolloutsError, read_rollouts

ABOUT = """Train on one batch, stock and patched, and compare.

Reports the differences in log-probabilities and gradients, the speed and the peak memory.
Exits with 0 for a match, 1 for a mismatch, 2 for bad input, and 3 if nothing could be proved."""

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
    add("--trust-remote-code", action="store_true", help="let the model's own repository run code")


def main(options: argparse.Namespace) -> int:
    job = _job(options)
    _flags.warn_about_unknown_names()
    if "head" in _flags.current().disable:
        raise Stop(Exit.INCONCLUSIVE, "PATCHER_DISABLE leaves the scoring to TRL, so there is nothing to compare")
    with _tidy_on_termination(), tempfile.TemporaryDirectory(prefix="grpo-patcher-") as name:
        folder = Path(name)
        job, stock = _run_stock(job, folder)
        patched = _run_patched(job, folder)
        print(verdict.report(stock, patched), flush=True)
        code, conclusion = _judge(job, folder, stock, patched)
    print(verdict.paragraph(conclusion))
    return code


@contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """A scheduler's SIGTERM then ends the running trial too, and removes gigabytes of gradients."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _run_stock(job: Job, folder: Path) -> tuple[Job, Outcome]:
    """Also returns the job that fitted in memory."""
    while True:
        try:
            return job, launch(STOCK, job, folder)
        except TrialFailed as failure:
            if not failure.out_of_memory:
                if not failure.was_training:
                    raise Stop(Exit.BAD_INPUT, f"stock TRL's trainer could not be set up: {failure}") from None
                raise Stop(Exit.INCONCLUSIVE, f"stock TRL itself fails here:\n{failure}") from None
            if not failure.was_training:
                raise Stop(Exit.INCONCLUSIVE, "the model itself does not fit in memory. Try another --dtype") from None
        if (smaller := job.smaller()) is None:
            raise Stop(Exit.INCONCLUSIVE, "stock TRL runs out of memory even on the smallest batch")
        job = smaller
        cut = f", with texts cut to {job.share_of_text:.0%}" if job.share_of_text < 1 else ""
        print(f"Stock TRL ran out of memory. Going on at a batch size of {job.batch_size}{cut}.", flush=True)


def _run_patched(job: Job, folder: Path) -> Outcome:
    try:
        return launch(PATCHED, job, folder)
    except TrialFailed as failure:
        if "FallbackError" in str(failure):
            raise Stop(Exit.INCONCLUSIVE, f"the patched run refused to fall back:\n{failure}") from None
        how = "ran out of memory" if failure.out_of_memory else "failed"
        raise Stop(Exit.PROBLEM, f"the patched run {how}, and stock TRL did not:\n{failure}") from None


def _judge(job: Job, folder: Path, stock: Outcome, patched: Outcome) -> tuple[Exit, str]:
    if not math.isfinite(stock.gradient_norm):
        return Exit.INCONCLUSIVE, "NOTHING PROVED: stock TRL's own gradient is not finite. Try a wider --dtype."
    conclusion = f"MATCH: the patched run makes stock TRL's update, within {stock.precision} rounding."
    if not verdict.within(patched.differences[STOCK], verdict.LIMITS[stock.precision]):
        code, conclusion = _ask_referee(job, folder)
        if code != Exit.OK:
            return code, conclusion
    if patched.status.backend is None:
        reason = patched.status.features["head"].reason
        return Exit.INCONCLUSIVE, f"NOTHING PROVED: the patched run fell back to TRL's own scoring ({reason})."
    if stock.gradient_norm == 0:
        return Exit.INCONCLUSIVE, "NOTHING PROVED about gradients: both are zero. A group's rewards must differ."
    off = [name for name, feature in patched.status.features.items() if not feature.active]
    unproved = f" This proves nothing about what did not run: {', '.join(off)}." if off else ""
    return Exit.OK, conclusion + unproved


def _ask_referee(job: Job, folder: Path) -> tuple[Exit, str]:
    mismatch = "MISMATCH: the patched run does not make stock TRL's update."
    advice = "Train with PATCHER_DISABLE=1, and report this with the output of `grpo-patcher doctor`."
    print("The runs differ. A referee now scores each row alone, in float32.", file=sys.stderr, flush=True)
    try:
        referee = launch(REFEREE, job, folder)
    except TrialFailed as failure:
        print(failure, file=sys.stderr)
        how = "ran out of memory" if failure.out_of_memory else "failed"
        return Exit.PROBLEM, f"{mismatch} The referee {how}, so it is not known which is right. {advice}"
    print(f"\n{verdict.referees_report(referee)}")
    if not verdict.within(referee.differences[PATCHED], verdict.limits_against_referee(referee)):
        return Exit.PROBLEM, f"{mismatch} {advice}"
    if verdict.is_rounding(referee.differences[STOCK], referee.precision):
        return Exit.OK, f"MATCH: the runs differ by {referee.precision} rounding, of which stock TRL has as much."
    return Exit.OK, (
        "MATCH with each row scored alone, from the model's own logits. Stock TRL is wrong on this model: "
        "it lets padding shift positions, or its fused head leaves out a step of the model's."
    )


def _job(options: argparse.Namespace) -> Job:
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
        recorded=recorded,
        group_count=len(recorded) or options.groups,
        batch_size=options.batch_size or (len(recorded[0].completions) if recorded else SYNTHETIC_GROUP_SIZE),
    )
    if job.rows % job.batch_size:
        raise Stop(Exit.BAD_INPUT, f"--batch-size {job.batch_size} does not divide the batch's {job.rows} rows")
    return job


def _model_and_adapter(name: str) -> tuple[str, str | None]:
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not (name and Path(name).is_dir()):
        raise Stop(Exit.BAD_INPUT, f"{name!r} is neither a folder nor the name of a model")
    config = Path(name, "adapter_config.json")
    if not config.is_file():
        if Path(name).is_dir() and not Path(name, "config.json").is_file():
            raise Stop(Exit.BAD_INPUT, f"the folder {name} holds no model: it has no config.json")
        return name, None
    try:
        base = json.loads(config.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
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
    if not re.fullmatch(r"auto|cpu|mps|xpu|npu|hpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as cpu, cuda or cuda:1")
    return text


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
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
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value
