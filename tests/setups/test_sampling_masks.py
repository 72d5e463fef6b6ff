"""Probabilities among the tokens that the sampler could have drawn (TRL 1.17 and later)."""

import random

import pytest

from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.scoring.test_models import SMALL_CHUNKS, hook_the_head
from tests.support.comparing import assert_same_update
from tests.support.models import VOCABULARY
from tests.support.training import Scenario
from tests.support.worker import NEW


def _sample_among(trainer, candidates):
    turn = trainer._generate_single_turn

    def with_masks(*arguments):
        completions, logprobs, _ = turn(*arguments)
        return completions, logprobs, [[candidates(token) for token in tokens] for tokens in completions]

    trainer._generate_single_turn = with_masks


def varied_candidates(trainer):
    """From the token alone to dozens, in any order, some of them twice."""
    rng = random.Random(0)

    def candidates(token):
        chosen = [token, *rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 5, 60]))]
        return rng.sample(chosen, len(chosen))

    _sample_among(trainer, candidates)


def _masked(config=None, family="llama", customise=varied_candidates, **settings):
    # The replayed sampler knows nothing of the masks, so a correction for it would drop every row.
    config = {"vllm_importance_sampling_correction": False} | (config or {})
    return Scenario(config, family, source="vllm", customise=customise, **settings)


_KL = {"beta": 0.1, "num_iterations": 2, "temperature": 0.7}
SCENARIOS = {
    "a bias": (_masked(family="phi"), set()),
    "a soft cap, in every pass": (_masked(_KL, "gemma2", lora={}), {"skipping"}),
    "a scale, one row at a time": (_masked(ONE_AT_A_TIME, "cohere"), set()),
    "nothing to train": (Scenario(source="vllm with sampling masks", rewards="equal"), set()),
    "entropy over the whole vocabulary": (_masked({"entropy_coef": 0.3}), {"skipping", "batching"}),
}


@pytest.mark.parametrize(("scenario", "off"), SCENARIOS.values(), ids=SCENARIOS)
def test_sampling_masks_get_every_feature(train_both, scenario, off):
    patched, stock = train_both(NEW, scenario, **SMALL_CHUNKS)
    assert any(change.abs().max() > 1e-4 for change in stock.update.values()) == (scenario.rewards != "equal")
    assert_parity(patched, stock, on=FEATURES - off)


def without_the_sampled_token(trainer):
    _sample_among(trainer, lambda token: [0, 2])


def on_a_hooked_head(trainer):
    varied_candidates(trainer)
    hook_the_head(trainer)


@pytest.mark.parametrize(
    ("customise", "reason"), [(without_the_sampled_token, "leaves out a token"), (on_a_hooked_head, "fused head")]
)
@pytest.mark.usefixtures("trusted")
def test_otherwise_trl_scores_them(train_both, customise, reason):
    patched, stock = train_both(NEW, _masked(customise=customise))
    assert patched.stock_scoring_calls == stock.stock_scoring_calls
    assert [reason in warning for warning in patched.warnings] == [True]
    assert_same_update(patched, stock)
