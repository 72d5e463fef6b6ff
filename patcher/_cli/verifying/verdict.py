"""Judges the differences by the dtype, and words the report."""

import math
import textwrap
from collections.abc import Iterable

from patcher._cli.verifying.job import PATCHED, STOCK, Config, Differences, Draws, Job, Outcome

LIMITS = {
    "float32": Differences(largest_logprob=1e-3, mean_logprob=1e-4, gradient=5e-4),
    "float16": Differences(largest_logprob=0.1, mean_logprob=0.005, gradient=0.01),
    "bfloat16": Differences(largest_logprob=0.5, mean_logprob=0.03, gradient=0.05),
}
# Some models round worse than the limits allow, in stock TRL too. Past the second factor it is no longer rounding.
_TIMES_STOCKS_ERROR, _TIMES_THE_LIMIT = 1.5, 4
_ROWS = ("log-probabilities, largest", "log-probabilities, mean", "gradient, relative")


def within(differences: Differences, limits: Differences) -> bool:
    return all(value <= limit for value, limit in zip(differences, limits, strict=True))  # False for NaN.


def is_rounding(differences: Differences, precision: str) -> bool:
    return within(differences, Differences(*(_TIMES_THE_LIMIT * limit for limit in LIMITS[precision])))


def limits_against_referee(referee: Outcome) -> Differences:
    """The dtype's own, widened only by as much as stock TRL's rounding shows to be needed."""
    limits, stock = LIMITS[referee.precision], referee.differences[STOCK]
    if not is_rounding(stock, referee.precision):
        return limits
    return Differences(*(max(limit, _TIMES_STOCKS_ERROR * error) for limit, error in zip(limits, stock, strict=True)))


def report(stock: Outcome, patched: Outcome) -> str:
    memory: tuple[str, ...] = ("not measured",) * 2
    if not math.isnan(stock.megabytes):
        ratio = f"{patched.megabytes / stock.megabytes:.2f}x the memory" if stock.megabytes >= 1 else ""
        memory = (f"{stock.megabytes:,.0f} MB", f"{patched.megabytes:,.0f} MB", ratio)
    gains = [
        _row("a step, once settled", STOCK, PATCHED),
        *_times(stock, patched),
        _row("peak memory above idle", *memory),
    ]
    table = _table("difference from stock", {PATCHED: patched.differences[STOCK], "limit": LIMITS[stock.precision]})
    samples = [_samples(patched.draws, stock.precision)] if patched.draws else []
    return "\n\n".join([stock.setting, str(patched.status), "\n".join(gains), *samples, table])


def not_used(config: Config, job: Job) -> str:
    """What the trials do otherwise than a config file says."""
    shape = {
        "num_generations": (config.group_size, job.group_size),
        "per_device_train_batch_size": (config.batch_size, job.batch_size),
        "gradient_accumulation_steps": (config.accumulation, job.rows_in_a_step // job.batch_size),
    }
    changes = [f"{name} is {ours}, not {theirs}" for name, (theirs, ours) in shape.items() if ours != theirs]
    lines = [f"Left out of {config.path}: {', '.join(config.left_out) or 'nothing'}."]
    lines += [f"In this batch {'; '.join(changes)}."] if changes else []
    return "".join(textwrap.fill(line, 100, break_long_words=False, break_on_hyphens=False) + "\n" for line in lines)


def _times(stock: Outcome, patched: Outcome) -> list[str]:
    def row(name: str, theirs: float, ours: float) -> str:
        return _row(name, f"{theirs:.3g} s", f"{ours:.3g} s", f"{theirs / ours:.2f}x the speed")

    once = [_row("compiling, once for a run", "", f"{patched.compile_seconds:.3g} s")] * bool(patched.compile_seconds)
    once.append(_row("warming up, once for a run", *(f"{each.warm_up_seconds:.3g} s" for each in (stock, patched))))
    if stock.generation_seconds is None or patched.generation_seconds is None:
        return [row("time, without generation", stock.seconds, patched.seconds), *once]
    return [
        row("time of the whole step", stock.seconds, patched.seconds),
        row("  generation", stock.generation_seconds, patched.generation_seconds),
        row("  update", stock.seconds - stock.generation_seconds, patched.seconds - patched.generation_seconds),
        *once,
    ]


def _limits_of(draws: Draws, precision: str) -> Draws:
    """Two half-precision runs each have their own rounding. A draw differs about as often as its probability does."""
    largest, mean, _ = (limit * (1 if precision == "float32" else _TIMES_THE_LIMIT) for limit in LIMITS[precision])
    return Draws(draws.total, 1 + math.floor(mean * draws.total), largest, mean)


def samples_agree(draws: Draws, precision: str) -> bool:
    return all(value <= limit for value, limit in zip(draws, _limits_of(draws, precision), strict=True))


def _samples(draws: Draws, precision: str) -> str:
    limits = _limits_of(draws, precision)
    rows = [_row("sampling, against stock's", PATCHED, "limit")]
    rows += [_row(f"other tokens, of {draws.total:,}", str(draws.different), str(limits.different))]
    rows += [
        _row(name, f"{n:.1e}", f"{limit:.1e}") for name, n, limit in zip(_ROWS, draws[2:], limits[2:], strict=False)
    ]
    return "\n".join(rows)


def referees_report(referee: Outcome) -> str:
    columns = {**referee.differences, "limit": limits_against_referee(referee)}
    return _table("difference from the referee", columns)


def bullets(title: str, sentences: Iterable[str]) -> str:
    lines = (
        textwrap.fill(it, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
        for it in sentences
    )
    return "\n".join([title, *lines])


def paragraph(text: str) -> str:
    return "\n" + textwrap.fill(text, 100)


def _table(title: str, columns: dict[str, Differences]) -> str:
    rows = zip(_ROWS, *columns.values(), strict=True)
    return "\n".join([_row(title, *columns), *(_row(name, *(f"{n:.1e}" for n in values)) for name, *values in rows)])


def _row(name: str, *cells: str) -> str:
    return f"{name:<30}{''.join(f'{cell:<14}' for cell in cells)}".rstrip()
