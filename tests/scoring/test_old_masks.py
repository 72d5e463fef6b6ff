"""Before 4.53, transformers lets each model build its own attention mask. Packing has to find the window in it."""

import pytest

from tests.matrix.cases import EVERYTHING
from tests.parity.test_other_trainers import assert_trained_the_same, train_each
from tests.support.comparing import relative_error
from tests.support.training import Scenario

RELEASE = "0.18.2"
_ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "gradient_checkpointing": True}
# Qwen2 means only its second layer to slide, and its mask does so in both.
_SECOND_LAYER = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}


def scenario(family, model, config=None):
    settings = {"loss_type": "grpo", "beta": 0.0, "max_steps": 1} | (config or {})
    return Scenario(settings, family, model, prompt_lengths=(3, 12), completion_lengths=(1, 30))


CASES = {
    "no window": (scenario("mistral", {"sliding_window": None}), EVERYTHING),
    "sdpa": (scenario("mistral", {"sliding_window": 5}), EVERYTHING),
    "eager, a batch of 1": (scenario("mistral", {"sliding_window": 5, "attention": "eager"}, _ONE_ROW), EVERYTHING),
    "a window that the probes do not reach": (scenario("mistral", {"sliding_window": 24}), EVERYTHING),
    "a window in one layer": (scenario("qwen2", _SECOND_LAYER), EVERYTHING),
    "layers that edit the mask": (scenario("gemma2", {"sliding_window": 5}), EVERYTHING),
}


@pytest.fixture(scope="module")
def runs(forks):
    both = forks.both(RELEASE, train_each, [each for each, _ in CASES.values()])
    return dict(zip(CASES, zip(*both, strict=True), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_window_trains_as_it_does_in_stock(runs, name):
    assert_trained_the_same(*runs[name], CASES[name][1])


@pytest.mark.parametrize("name", ["sdpa", "a window that the probes do not reach"])
def test_the_window_matters(runs, name):
    assert relative_error(runs[name][1].update, runs["no window"][1].update) > 0.01
