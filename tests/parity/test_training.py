"""The same script, with and without `import patcher`, in two processes."""

import dataclasses

import pytest
import torch

from tests.parity.scenarios import SCENARIOS
from tests.support import training
from tests.support.comparing import (
    active_features,
    assert_our_scorer_ran,
    assert_same_logs,
    assert_same_update,
    relative_error,
)
from tests.support.training import Scenario
from tests.support.worker import NEW, Worker


@pytest.mark.parametrize(("version", "name"), SCENARIOS)
def test_same_update_and_metrics(train_both, workers, version, name):
    patched, stock = train_both(version, SCENARIOS[version, name])
    assert patched.status.trl_version == version
    assert_our_scorer_ran(patched, stock)
    assert any(change.abs().max() > 1e-4 for change in stock.update.values())
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    if "batching" in active_features(patched):  # Without it, every metric is equal.
        in_order = workers(version, True)(
            training.train, SCENARIOS[version, name], flags={"PATCHER_DISABLE": "batching"}
        )
        assert_same_update(in_order, stock)
        assert_same_logs(in_order, stock)


def test_the_off_policy_scenarios_really_clip(workers, release):
    run = workers(release, False)(training.train, SCENARIOS[release, "dapo"])
    assert max(log.get("clip_ratio/region_mean", 0) for log in run.logs) > 0.05


def test_every_row_masked(train_both, release):
    scenario = Scenario(
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        customise=never_finish,
        completion_lengths=(3, 3),
    )
    patched, stock = train_both(release, scenario)
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)


def never_finish(trainer):
    replayed = trainer.model.generate

    def generate(**inputs):
        tokens = replayed(**inputs)
        tokens[:, -1] = 7
        return tokens

    trainer.model.generate = generate


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario({"bf16": True}),
        Scenario({"bf16": True}, lora={}),
        Scenario({"bf16": True}, lora={}, dtype="bfloat16"),
        # No padding on the left: in float64, eager attention gives NaN there.
        Scenario({"temperature": 0.7}, "gemma2", dtype="bfloat16", prompt_lengths=(5, 5)),
    ],
    ids=["autocast", "autocast and lora", "weights, autocast and lora", "weights and a soft cap"],
)
def test_bfloat16_is_as_close_to_float64_as_stock(train_both, workers, release, scenario):
    """The body's rounding dominates, and differs with the layout. So this compares means, over seeds.

    tests/head/test_against_trl.py compares the heads alone, case by case.
    """
    ours, theirs = [], []
    for seed in range(6):
        rounded = dataclasses.replace(scenario, config=scenario.config | {"max_steps": 1}, seed=seed)
        exact = dataclasses.replace(rounded, config=rounded.config | {"bf16": False}, customise=to_float64)
        truth = workers(release, False)(training.train, exact).gradients[0]
        patched, stock = train_both(release, rounded)
        assert_our_scorer_ran(patched, stock)
        ours.append(relative_error(patched.gradients[0], truth))
        theirs.append(relative_error(stock.gradients[0], truth))
    excess = torch.tensor(ours) / torch.tensor(theirs) - 1
    standard_error = excess.std() / len(excess) ** 0.5
    assert excess.mean() <= min(3 * standard_error, 0.15), (ours, theirs)


def to_float64(trainer):
    trainer.model.double()


def test_disabled_is_stock_bit_for_bit(workers, release):
    scenario = SCENARIOS[release, "kl with the adapter off"]
    worker = Worker(release, patched=True, PATCHER_DISABLE="1")
    try:
        disabled = worker(training.train, scenario)
    finally:
        worker.close()
    stock = workers(release, False)(training.train, scenario)
    assert all(torch.equal(disabled.update[name], change) for name, change in stock.update.items())
    assert disabled.stock_scoring_calls == stock.stock_scoring_calls
    assert {feature.reason for feature in disabled.status.features.values()} == {"switched off by PATCHER_DISABLE"}


def test_head_switched_off_is_stock_bit_for_bit(train_both, release):
    patched, stock = train_both(release, Scenario(), PATCHER_DISABLE="head", PATCHER_STRICT="1")
    assert all(torch.equal(patched.update[name], change) for name, change in stock.update.items())
    assert patched.stock_scoring_calls == stock.stock_scoring_calls
    assert patched.warnings == []


@pytest.mark.parametrize("flags", [{"PATCHER_DISABLE": "native"}, {"PATCHER_BACKEND": "torch"}], ids=str)
def test_the_torch_back_end_trains_the_same(train_both, flags):
    patched, stock = train_both(NEW, SCENARIOS[NEW, "soft cap"], PATCHER_CHUNK_MB="0.001", **flags)
    assert (patched.status.backend, patched.stock_scoring_calls) == ("torch", 0)
    assert_same_update(patched, stock)
