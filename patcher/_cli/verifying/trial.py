"""One side of `verify`: trains on the batch, keeps what it computed, and compares that with the trials before it."""

import contextlib
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import patcher
from patcher import _flags
from patcher._cli.verifying import scores
from patcher._cli.verifying.building import STEPS, build_trainer
from patcher._cli.verifying.job import PATCHED, REFEREE, STOCK, SURVEY, Job, Outcome
from patcher._cli.verifying.launching import OUT_OF_DISK, OUT_OF_MEMORY
from patcher._cli.verifying.precision import bits_of
from patcher._cli.verifying.sampling import GENERATING_METHODS, Sampling
from patcher._replay import meter
from patcher._stack import with_stack_room
from patcher._status import NOTHING, Feature, Status

_Calls = list[tuple[Tensor, ...]]
_LOGPROB_METHODS = ("_get_per_token_logps_and_entropies", "_get_per_token_logps")
_EARLIER = {STOCK: [], PATCHED: [STOCK], REFEREE: [STOCK, PATCHED], SURVEY: []}
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


class _Measured(Exception):
    """Ends training with the gradient still in place."""


class _NotSaved(Exception):
    """The disk's fault, which says nothing about the run."""


def run_trial(who: str, job: Job, folder: Path, progress: Callable[[str], None]) -> Outcome:
    if who == PATCHED and _flags.current().compile == "auto":
        os.environ["PATCHER_COMPILE"] = "1"  # As a long run comes to. The first step compiles, and is not timed.
    progress(f"loading {job.model}")
    trainer, precision = build_trainer(job, str(folder / "output"), in_float32=who == REFEREE)
    calls, reference_calls = _watch_scoring(trainer, progress, alone=who == REFEREE)
    stocks = torch.load(folder / "draws", weights_only=True) if job.generate and _EARLIER[who] else None
    sampling = Sampling(trainer, stocks, reference_calls.clear) if job.generate and who != SURVEY else None
    if job.generate:
        _vouch_for_watchers(trainer)
    (folder / "training").touch()
    seconds, megabytes = _train(trainer)

    logprobs, reference_logprobs = (
        {row: values for call in each for row, values in scores.by_row(*call).items()}
        for each in (calls, reference_calls)
    )
    gradients = {name: each.grad.cpu() for name, each in trainer.model.named_parameters() if each.grad is not None}
    computed, differences = scores.Computed(logprobs, reference_logprobs, gradients), {}
    if who in (STOCK, PATCHED):
        _save(tuple(computed), folder / who)
    if sampling and who == STOCK:
        _save(sampling.drawn, folder / "draws")
    for earlier in _EARLIER[who]:
        other = scores.Computed(*torch.load(folder / earlier, mmap=True, weights_only=True))
        differences[earlier] = scores.differences(*((other, computed) if who == REFEREE else (computed, other)))
    setting = _in_words(trainer, job, precision, sum(map(len, logprobs.values())))
    status = _status_of(trainer, job, as_proof=who != SURVEY)
    outcome = Outcome(setting, precision, seconds, megabytes, scores.norm(gradients), status, differences)
    if state := vars(trainer).get("_patcher_state"):
        compiling = sum(each.compilation.seconds for each in (state.compile_policy, state.fusion_policy))
        outcome = replace(outcome, compile_seconds=compiling)
    return replace(outcome, generation_seconds=sampling.seconds, draws=sampling.compared()) if sampling else outcome


def _status_of(trainer: Any, job: Job, *, as_proof: bool) -> Status:
    """A feature that was allowed to skip rows, and found none, has not been put to the test."""
    status = patcher.status(trainer)
    if not job.generate:
        status.features["generation"] = Feature(False, "completions are replayed, without --generate")
    if as_proof and status.features["skipping"].saved == NOTHING:
        status.features["skipping"] = Feature(False, "no row of this batch was left out of the backward pass")
    return status


def _save(value: object, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path, torch 2.5 says nothing if the last write fails.
            torch.save(value, file)
    except (OSError, RuntimeError) as error:  # torch's own writer raises the second.
        raise _NotSaved from error


def _watch_scoring(trainer: Any, progress: Callable[[str], None], *, alone: bool) -> tuple[_Calls, _Calls]:
    """The lists fill with ids, masks and log-probabilities: the last step's for the loss, and the reference's."""
    name = next(name for name in _LOGPROB_METHODS if hasattr(trainer, name))
    method, count = getattr(trainer, name), trainer.args.gradient_accumulation_steps
    signature = inspect.signature(method)
    calls: _Calls = []
    reference_calls: _Calls = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        model, input_ids, attention_mask, width, *_ = signature.bind(*args, **kwargs).arguments.values()
        if torch.is_grad_enabled():
            if len(calls) == count:
                calls.clear()
            progress(f"step {trainer.state.global_step + 1} of {STEPS}, micro-batch {len(calls) + 1} of {count}")
        result = method(*args, **kwargs)
        logprobs = result if isinstance(result, Tensor) else result[0]
        if alone:  # TRL's loss stays, and so do its entropy and its router loss.
            batch, pictures = (model, input_ids, attention_mask, width), [dict[str, Tensor]()] * len(input_ids)
            if kwargs.get("pixel_values") is not None:
                pictures = scores.pictures_by_row(
                    model, functools.partial(method, *batch, **kwargs | {"batch_size": 1})
                )
            logprobs = scores.each_row_alone(*batch, trainer.args.temperature, pictures)
            result = logprobs if isinstance(result, Tensor) else (logprobs, *result[1:])
        (calls if torch.is_grad_enabled() else reference_calls).append((input_ids, attention_mask, logprobs.detach()))
        return result

    setattr(trainer, name, watched)
    if hasattr(trainer, "_patcher_stock_methods"):  # Or features would step aside, as for a user's own method.
        trainer._patcher_stock_methods = trainer._patcher_stock_methods | {name: watched}
    return calls, reference_calls


def _vouch_for_watchers(trainer: Any) -> None:
    """Ours around generation change no batch. Taken for a user's, they would cost a picture model its kept scores."""
    if hasattr(trainer, "_patcher_stock_methods"):
        watchers = {name: method for name, method in vars(trainer).items() if name in GENERATING_METHODS}
        trainer._patcher_stock_methods = trainer._patcher_stock_methods | watchers


def _train(trainer: Any) -> tuple[float, float]:
    """The last step's seconds, and the peak memory of all the steps."""
    from transformers import TrainerCallback

    device = trainer.accelerator.device
    starts: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            starts.append(meter.now(device))

        def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            if len(starts) == STEPS:
                raise _Measured

    trainer.add_callback(Clock())
    # Weights that are mapped from a file count as memory only once they have been read.
    for parameter in trainer.model.parameters():
        parameter.detach().sum()
    peak = meter.PeakMemory(device)
    with contextlib.suppress(_Measured):
        with_stack_room(trainer.train)  # Stock too: its stack is not as deep here as in the user's program.
    return meter.now(device) - starts[STEPS - 1], peak.megabytes()


def _in_words(trainer: Any, job: Job, precision: str, tokens: int) -> str:
    import trl

    arguments = trainer.args
    trained = f"the adapter in {job.adapter}" if job.adapter else f"LoRA of rank {job.lora['r']}" if job.lora else None
    cut = f", cut to {job.share_of_text:.0%} of their length" if job.share_of_text < 1 else ""
    quantized = f" in {bits} bits" if (bits := bits_of(trainer.model)) else ""
    attention = f", {name} attention" if (name := job.loading.get("attn_implementation")) else ""
    pictures = ""
    if "image" in trainer.train_dataset.column_names:
        untiled = getattr(trainer.processing_class.image_processor, "do_image_splitting", None) is False
        pictures = f", each with a made-up picture{' in one tile' if untiled else ''}"
    elif getattr(trainer.model.config, "vision_config", None) is not None:
        pictures = ", without pictures"
    return (
        f"{job.model}{quantized}, {trained or 'all weights trained'}{attention}, dropout off\n"
        f"TRL {trl.__version__}, {precision} on {trainer.accelerator.device}\n"
        f"{job.group_count} {'recorded' if job.recorded else 'synthetic'} groups of {arguments.num_generations}"
        f"{cut}{pictures}, "
        f"{tokens:,} completion tokens, batch {arguments.per_device_train_batch_size} "
        f"x {arguments.gradient_accumulation_steps} accumulation steps"
    )


def main(who: str, folder: Path) -> int:
    shown, sys.stdout = sys.stdout, sys.stderr
    job = pickle.loads((folder / "job").read_bytes())
    try:
        outcome = run_trial(who, job, folder, lambda text: print(f"{who}: {text}", file=shown, flush=True))
    except _NotSaved:
        return OUT_OF_DISK
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in _NO_MEMORY)):
            raise
        print(repr(error))
        return OUT_OF_MEMORY
    (folder / "outcome").write_bytes(pickle.dumps(outcome))
    return 0


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # If Linux has to kill for memory, let it be this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
