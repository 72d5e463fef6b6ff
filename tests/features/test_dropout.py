"""Under dropout the features stay on. The draws differ from TRL's, and the mean gradient does not."""

import pytest
import torch

from tests.features.test_faults import lose_the_prompts_gradient, with_fault
from tests.features.test_training import FEATURES
from tests.parity.scenarios import REENTRANT
from tests.support import training
from tests.support.comparing import active_features
from tests.support.training import Scenario
from tests.support.worker import NEW

_DRAWS = 60


def sampling_the_same_step(rate):
    """At a learning rate of 0, every step is another draw of one gradient."""
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.0}
    return Scenario(
        config | REENTRANT | {"max_steps": _DRAWS, "logging_strategy": "no"},
        model={"num_hidden_layers": 1},
        lora={"lora_dropout": rate, "lora_alpha": 16, "target_modules": ["k_proj", "v_proj", "up_proj"]},
        prompts=1,
        prompt_lengths=(8, 8),
        completion_lengths=(2, 3),
        rewards="distinct",
    )


def draws(run):
    return torch.stack([torch.cat([gradient.flatten() for gradient in step.values()]) for step in run.gradients])


def distance_in_standard_errors(first, second):
    noise = (first.var(0) / len(first) + second.var(0) / len(second)).sum().sqrt()
    return ((first.mean(0) - second.mean(0)).norm() / noise).item()


@pytest.fixture(scope="module")
def runs(train_both):
    return train_both(NEW, sampling_the_same_step(0.3))


def test_the_mean_gradient_agrees_with_stock(runs):
    patched, stock = runs
    assert active_features(patched) >= FEATURES
    assert "dropout draws differ" in patched.status.features["sharing"].reason
    assert patched.tokens < stock.tokens / 2
    assert distance_in_standard_errors(draws(patched), draws(stock)) < 2


def test_that_comparison_sees_a_lost_prompt_gradient(runs, workers):
    faulty = workers(NEW, True)(with_fault, lose_the_prompts_gradient, training.train, sampling_the_same_step(0.3))
    assert distance_in_standard_errors(draws(faulty), draws(runs[1])) > 3
