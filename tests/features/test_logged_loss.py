"""A micro-step whose loss is not finite is logged as stock logs it, although it shared its backward pass."""

import functools

import pytest

from tests.support.comparing import active_features
from tests.support.training import Scenario


def spoil_a_row(value, trainer):
    """Once, and without a gradient, so that the later steps stay finite."""
    generate = trainer._generate_and_score_completions

    def spoiled(inputs):
        batch = generate(inputs)
        if trainer.state.global_step == 1:
            batch["advantages"][3] = value
        return batch

    trainer._generate_and_score_completions = spoiled
    trainer.create_optimizer().register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())


@pytest.mark.parametrize("flags", [{}, {"PATCHER_MAX_TOKENS": "1"}, {"PATCHER_MAX_TOKENS": "60"}], ids=str)
@pytest.mark.parametrize(
    ("value", "config"),
    [("nan", {}), ("inf", {"logging_steps": 3, "loss_type": "grpo"}), ("nan", {"logging_nan_inf_filter": False})],
    ids=["alone", "after other steps", "unfiltered"],
)
def test_the_logged_loss_is_stocks(train_both, release, value, config, flags):
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 3} | config
    scenario = Scenario(config, rewards="distinct", customise=functools.partial(spoil_a_row, float(value)))
    patched, stock = train_both(release, scenario, **flags)
    ours, theirs = ([each["loss"] for each in run.logs if "loss" in each] for run in (patched, stock))
    assert ours == pytest.approx(theirs, abs=1.1e-4, nan_ok=True)
    assert not any(abs(each) < 1e-3 for each in theirs[1:2] or theirs)
    assert "merging" in active_features(patched)
