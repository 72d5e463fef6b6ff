"""One side of `verify`: trains on the batch, keeps what it computed, and compares that with the trials before it."""

import contextlib
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import patcher
from patcher import _flags
from patcher._cli.verifying import scores
from patcher._cli.verifying.building import Built, build_trainer, for_this_release
from patcher._cli.verifying.job import PATCHED, REFEREE, STOCK, SURVEY, Job, Outcome
from patcher._cli.verifying.launching import OUT_OF_DISK, OUT_OF_MEMORY
from patcher._cli.verifying.precision import bits_of
from patcher._cli.verifying.sampling import Sampling
from patcher._cli.verifying.timing import timed_training
from patcher._status import NOTHING, Feature, Status

_Calls = list[tuple[Tensor, ...]]
_LOGPROB_METHODS = ("_get_per_token_logps_and_entropies", "_get_per_token_logps")
_EARLIER = {STOCK: [], PATCHED: [STOCK], REFEREE: [STOCK, PATCHED], SURVEY: []}
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


class _NotSaved(Exception):
    """The disk's fault, which says nothing about the run."""


def run_trial(who: str, job: Job, folder: Path, progress: Callable[[str], None]) -> Outcome:
    job, would_decide = for_this_release(job), _flags.current().compile == "auto"
    if who == PATCHED and would_decide:
        os.environ["PATCHER_COMPILE"] = "1"  # As a long run comes to. The first step compiles, and is not timed.
    progress(f"loading {job.model}")
    built = build_trainer(job, str(folder / "output"), in_float32=who == REFEREE, is_compared=who != SURVEY)
    trainer = built.trainer
    calls, reference_calls = _watch_scoring(trainer, progress, alone=who == REFEREE)
    _reseed_after_generation(trainer)
    stocks = torch.load(folder / "draws", weights_only=True) if job.generate and _EARLIER[who] else None
    sampling = None
    if job.generate and who != SURVEY:
        sampling = Sampling(trainer, job, stocks, reference_calls.clear, has_noise=built.has_noise)
    (folder / "training").touch()
    times = timed_training(trainer, job)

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
    return Outcome(
        _in_words(built, job, [len(each) for each in logprobs.values()]),
        built.precision,
        times.step,
        times.megabytes,
        scores.norm(gradients),
        _status_of(trainer, job, as_proof=who != SURVEY),
        differences,
        generation_seconds=sampling.seconds / job.steps_per_batch if sampling else None,
        draws=sampling.compared() if sampling else None,
        compile_seconds=times.compiling,
        warm_up_seconds=times.warm_up,
        steps_to_compile=_steps_to_compile(trainer, job) if would_decide else {},
        has_noise=built.has_noise,
        had_other_noise=built.had_other_noise,
    )


def _status_of(trainer: Any, job: Job, *, as_proof: bool) -> Status:
    """A feature that was allowed to skip rows, and found none, has not been put to the test."""
    if not as_proof and (state := vars(trainer).get("_patcher_state")):
        state.history.run.why_nothing = {}  # What so small a batch saves says nothing.
    status = patcher.status(trainer)
    if not job.generate:
        status.features["generation"] = Feature(False, "completions are replayed, without --generate")
    if as_proof and (skipping := status.features["skipping"]).saved == NOTHING:
        status.features["skipping"] = Feature(False, f"it left no row out, since {skipping.reason}")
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
            step = f"step {trainer.state.global_step + 1} of {trainer.args.max_steps}"
            progress(f"{step}, micro-batch {len(calls) + 1} of {count}")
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


def _reseed_after_generation(trainer: Any) -> None:
    """TRL then shuffles the rows, with a stream that noise has moved by other amounts in the two runs."""
    method = trainer._generate_and_score_completions

    def reseeding(*args: Any, **kwargs: Any) -> Any:
        batch = method(*args, **kwargs)
        torch.manual_seed(trainer.state.global_step)
        return batch

    trainer._generate_and_score_completions = reseeding


def _steps_to_compile(trainer: Any, job: Job) -> dict[str, float]:
    state = vars(trainer).get("_patcher_state")
    policies = (state.fusion_policy, state.compile_policy) if state else ()
    return {it.compilation.purpose: it.steps_to_repay(trainer, job.steps) for it in policies if it.compilation.seconds}


def _in_words(built: Built, job: Job, lengths: list[int]) -> str:
    import trl

    trainer, arguments = built.trainer, built.trainer.args
    reuse = f", {job.steps_per_batch} steps for each generation batch" * (job.steps_per_batch > 1)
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
        f"{job.model}{quantized}, {trained or 'all weights trained'}{attention}{', with dropout' * built.has_noise}\n"
        f"TRL {trl.__version__}, {built.precision} on {trainer.accelerator.device}\n"
        f"{f'{job.batches} batches of ' * (job.batches > 1)}"
        f"{job.group_count} {'recorded' if job.recorded else 'synthetic'} groups of {arguments.num_generations}"
        f"{cut}{pictures}, "
        f"completions of {sum(lengths) / max(len(lengths), 1):,.0f} tokens on average\n"
        f"batch {arguments.per_device_train_batch_size} x {arguments.gradient_accumulation_steps} accumulation steps"
        f"{reuse}"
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
