"""The table that ends a run. It is plain ASCII, and narrow enough for a terminal, a log file and a notebook."""

import sys
import textwrap

import torch

from replacements._step.clock import GENERATION, REST, REWARDS, UPDATE
from replacements._step.protocol import Trainer
from replacements._trl.advice import advice
from replacements._trl.state import State, state_of

_WIDTH = 80
_Row = tuple[str, str, float | None, str]
"""A name, an amount, its share, and a remark."""


def summary(trainer: Trainer) -> str:
    state = state_of(trainer)
    steps, clock = state.history.run.steps, state.history.clock
    sections = {
        "Measured": _measured(trainer, state),
        "Saved, counted against stock TRL": _saved(state) or [("nothing", "", None, "")],
        "Estimated": _estimated(state),
    }
    lines = [f"grpo-patcher: {steps:,} step{'s' * (steps != 1)} in {_duration(clock.total)}"]
    lines[0] += ", with this trainer's earlier runs" * (steps > trainer.state.global_step)
    for title, rows in sections.items():
        lines += [f"  {title}", *(_line(*row) for row in rows)] * bool(rows)
    if changes := advice(trainer):
        lines.append("  To gain more")
        lines += [_wrapped(change) for change in changes]
    return "\n".join([*lines, "  Details: patcher.status(trainer). Speed beside stock: grpo-patcher verify."])


def _measured(trainer: Trainer, state: State) -> list[_Row]:
    clock = state.history.clock

    def timed(phase: str, remark: str = "") -> _Row:
        return phase, _duration(clock.seconds[phase]), clock.share(phase), remark

    # Before TRL 0.24 one method generates and scores, and before 0.19 it computes the rewards too.
    apart = {"_calculate_rewards": "rewards", "_generate": "scoring"}
    within = [words for method, words in apart.items() if method not in trainer._patcher_stock_methods]
    rows = [timed(GENERATION, f"with {' and '.join(within)}" * bool(within)), timed(UPDATE)]
    rows += [timed(REWARDS)] * ("rewards" not in within) + [timed(REST, "optimizer, evaluation, saving")]
    if compiling := state.compile_seconds:
        rows.append(("compiling", _duration(compiling), None, "once, within the above"))
    if peak := _peak_bytes(device := trainer.accelerator.device):
        whose = "of the process" if device.type == "cpu" else f"allocated on {device}"
        rows.append(
            ("peak memory", f"{peak / 2**20:,.0f} MB", None, whose + ", rank 0" * (state.history.run.ranks > 1))
        )
    return rows


def _saved(state: State) -> list[_Row]:
    total = state.history.savings.total
    counts = {
        "tokens": (total["stock_tokens"] - total["tokens"], total["stock_tokens"], "padding, repeated prompts"),
        "backward passes": (total["skipped"], total["rows"], "of rows without a gradient"),
        "recomputations": (total["kept"], total["layers"], "of layers, kept in free memory"),
        "model calls": (total["merged"], 0, "by merging micro-batches"),
    }
    saved = ((name, *each) for name, each in counts.items() if each[0] > 0)
    return [(name, f"{count:,}", count / whole if whole else None, remark) for name, count, whole, remark in saved]


def _estimated(state: State) -> list[_Row]:
    savings = state.history.savings
    rows: list[_Row] = [
        ("busiest rank", f"{savings.imbalance:.2f}x", None, f"the mean work of {savings.ranks} ranks"),
        ("waiting saved", "", savings.waiting, "of the time in the model"),
    ]
    return rows if savings.ranks > 1 else []


def _peak_bytes(device: torch.device) -> int:
    """0 where the system keeps no peak."""
    if device.type != "cpu":
        return int(getattr(torch.get_device_module(device), "max_memory_allocated", lambda device: 0)(device))
    if sys.platform != "linux":
        return 0
    import resource

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _line(name: str, amount: str, share: float | None, remark: str) -> str:
    return f"    {name:<18}{amount:>12}{'' if share is None else f'{share:.0%}':>6}  {remark}".rstrip()


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="    - ", subsequent_indent=" " * 6, break_on_hyphens=False)


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 600 * 60 else f"{seconds / 3600:,.1f} h"
