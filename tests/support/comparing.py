"""Judges a patched run against a stock one."""

import pytest
import torch

SAVINGS = {"patcher/tokens_saved", "patcher/backward_passes_saved", "patcher/model_calls"}
_OURS = {*SAVINGS, "patcher/imbalance"}
_CLOCKS = ("time", "per_second", "mfu", "flos")


def relative_error(actual, expected):
    """Of two tensors, or of two dictionaries of tensors taken as one vector each."""
    if isinstance(expected, dict):
        names = [name for name, value in expected.items() if value is not None]
        actual, expected = (torch.cat([each[name].flatten() for name in names]) for each in (actual, expected))
    difference = (actual.double() - expected.double()).norm().item()
    return difference and difference / max(expected.double().norm().item(), 1e-300)


def assert_same_update(patched, stock, tolerance=1e-4):
    assert len(patched.gradients) == len(stock.gradients) > 0
    for step, (ours, theirs) in enumerate(zip(patched.gradients, stock.gradients, strict=True)):
        assert [n for n, g in ours.items() if g is None] == [n for n, g in theirs.items() if g is None], step
        assert relative_error(ours, theirs) <= tolerance, f"the gradient of step {step}"
    assert relative_error(patched.update, stock.update) <= tolerance, "the update"
    assert torch.equal(patched.random_state, stock.random_state), "the random stream"


def assert_same_logs(patched, stock):
    for ours, theirs in zip(patched.logs, stock.logs, strict=True):
        assert ours.keys() - _OURS == theirs.keys() - _OURS  # A resumed run has its checkpoint's history.
        for name, value in theirs.items():
            if not any(part in name for part in _CLOCKS):
                # transformers 4 rounds the loss to four places.
                margin = 1.1e-4 if name == "loss" else 1e-5
                assert ours[name] == pytest.approx(value, rel=2e-4, abs=margin, nan_ok=True), name


def active_features(run):
    """But for those that follow the checkpointing, the run's length and the ranks. They have tests of their own."""
    return {name for name, feature in run.status.features.items() if feature.active} - {
        "activations",
        "fusion",
        "balancing",
    }


def assert_our_scorer_ran(patched, stock):
    assert stock.stock_scoring_calls > 0
    assert patched.stock_scoring_calls == 0
    assert {"head", "native"} <= active_features(patched)
    assert patched.warnings == []
