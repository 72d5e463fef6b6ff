"""`verify`: a few batches, stock and patched, on the user's own model."""

import argparse
import math
import sys
from pathlib import Path

from patcher import _flags
from patcher._cli.exits import Exit, Stop, check_flags
from patcher._cli.verifying import caveats, config_file, verdict
from patcher._cli.verifying.job import PATCHED, REFEREE, STOCK, Config, Job, Outcome
from patcher._cli.verifying.launching import TrialFailed, launch, trial_folder
from patcher._cli.verifying.options import add_options, job_from

__all__ = ["ABOUT", "add_options", "main"]

ABOUT = """Train on a few batches, stock and patched, and compare.

Reports the differences in log-probabilities and gradients, the peak memory, and the speed that a
long run settles at. A run with PATCHER_RECORD=FILE records its own batches for --rollouts.
With --config the model and the settings come from the YAML that `trl grpo` takes.
With --generate the model really samples, and the samples are compared too.
Exits with 0 for a match, 1 for a mismatch, 2 for bad input, and 3 if nothing could be proved."""


def main(options: argparse.Namespace) -> int:
    config = Config()
    if options.config is not None:
        values = config_file.load(options.config)
        check_flags()  # The file may have set some.
        config = config_file.understood(options.config, values)
    config, job = job_from(options, config)
    _flags.warn_about_unknown_names()
    if "head" in _flags.current().disable:
        raise Stop(Exit.INCONCLUSIVE, "PATCHER_DISABLE leaves the scoring to TRL, so there is nothing to compare")
    if reason := config.launch.why_not_served:
        raise Stop(Exit.INCONCLUSIVE, f"NOTHING PROVED: with {config.path} TRL's own scoring runs, since {reason}")
    if config.path:
        print(verdict.not_used(config, job), flush=True)
    with trial_folder() as folder:
        job, stock = _run_stock(job, folder)
        patched = _run_patched(job, folder)
        print(verdict.report(stock, patched), flush=True)
        print(
            f"\n{verdict.bullets('Where your run differs', caveats.of_a_comparison(config, job, patched))}", flush=True
        )
        code, conclusion = _judge(job, folder, stock, patched)
    print(verdict.paragraph(conclusion))
    return code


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
    if patched.draws and not verdict.samples_agree(patched.draws, stock.precision):
        return Exit.PROBLEM, f"MISMATCH: the patched run does not sample as stock TRL does. {_advice('generation')}"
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
    conclusion += _sameness(patched)
    off = [name for name, feature in patched.status.features.items() if not feature.active]
    unproved = f" This proves nothing about what did not run: {', '.join(off)}." if off else ""
    return Exit.OK, conclusion + unproved


def _sameness(patched: Outcome) -> str:
    draws = patched.draws
    if patched.has_noise or patched.had_other_noise:
        return (
            " Dropout was kept from dropping anything. In your run it draws other masks than stock TRL's, so samples "
            "and updates have the same distribution, as with another seed."
        )
    if draws is None:
        return ""
    if draws.different:
        return f" Rounding changed {draws.different} of {draws.total:,} draws, and both runs trained on stock's tokens."
    if patched.precision != "float32":
        return " It drew the same tokens here. Over a run, rounding will change some."
    return " It draws the very same tokens."


def _advice(switched_off: str) -> str:
    return f"Train with PATCHER_DISABLE={switched_off}, and report this with the output of `grpo-patcher doctor`."


def _ask_referee(job: Job, folder: Path) -> tuple[Exit, str]:
    mismatch = "MISMATCH: the patched run does not make stock TRL's update."
    advice = _advice("1")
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
