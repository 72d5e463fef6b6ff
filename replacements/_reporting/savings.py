"""Counts the work that training did not do, and logs its share beside TRL's metrics.

Each process counts its own batches. Nothing here talks to another.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher import _flags

TOKENS_SAVED, BACKWARD_PASSES_SAVED = "patcher/tokens_saved", "patcher/backward_passes_saved"


@dataclass
class _Tally:
    stock_tokens: int = 0
    """Those that stock TRL would run to score the same batches, padding included."""
    tokens_run: int = 0
    rows: int = 0
    rows_skipped: int = 0


_since_last_log: "weakref.WeakKeyDictionary[Any, _Tally]" = weakref.WeakKeyDictionary()
_current: ContextVar[_Tally | None] = ContextVar("tally", default=None)


def _train_metrics(trainer: Any) -> dict[str, list[float]]:
    """A subclass that keeps its metrics in another way gets none of ours."""
    metrics = getattr(trainer, "_metrics", {}).get("train")
    return metrics if isinstance(metrics, dict) else {}


@contextmanager
def counted(trainer: Any) -> Iterator[None]:
    """One micro-step. Every release's `log` hands on what is in `_metrics`, and then empties it."""
    if TOKENS_SAVED not in _train_metrics(trainer) or trainer not in _since_last_log:
        _since_last_log[trainer] = _Tally()
    tally = _since_last_log[trainer]
    token = _current.set(tally)
    try:
        yield
    finally:
        _current.reset(token)
    if not _flags.current().leave_trl_untouched:
        metrics = _train_metrics(trainer)
        metrics[TOKENS_SAVED] = [(tally.stock_tokens - tally.tokens_run) / max(tally.stock_tokens, 1)]
        metrics[BACKWARD_PASSES_SAVED] = [tally.rows_skipped / max(tally.rows, 1)]


@contextmanager
def counted_if(own: bool) -> Iterator[None]:
    """Under sequence parallelism a rank also works on batches that other ranks count."""
    token = _current.set(_current.get() if own else None)
    try:
        yield
    finally:
        _current.reset(token)


def scored(input_ids: Tensor) -> None:
    """Our scorer takes this batch."""
    if tally := _current.get():
        tally.stock_tokens += input_ids.numel()
        tally.rows += len(input_ids) * torch.is_grad_enabled()


def skipped(rows: int) -> None:
    if tally := _current.get():
        tally.rows_skipped += rows


def ran(input_ids: Tensor) -> None:
    """One model call of ours. What the other ranks run of a split row is not saved."""
    if tally := _current.get():
        tally.tokens_run += input_ids.numel() * _flags.current().sequence_parallel


def left_to_trl(input_ids: Tensor) -> None:
    scored(input_ids)
    ran(input_ids)


def regrouped(stock: dict[str, Any], served: dict[str, Any]) -> None:
    """Our micro-batch may be padded wider than the one that it stands for. That padding is no saving."""
    if tally := _current.get():
        tally.stock_tokens += sum(stock[ids].numel() - served[ids].numel() for ids in ("prompt_ids", "completion_ids"))
