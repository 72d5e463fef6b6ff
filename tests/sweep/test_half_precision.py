"""On a real model in bfloat16, the probes tell a position that is off by one from any order of the sums."""

import random
import tempfile
from unittest import mock

import pytest
import torch

from tests.support.batches import padded
from tests.support.worker import NEW, Worker
from tests.sweep.checking import trainer_for

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def features_in_another_order(seed, off_by):
    """cuBLAS splits a product's sums in a way that follows the number of rows."""
    from transformers import AutoModelForCausalLM

    import patcher

    def linear(states, weight, bias=None):
        cut = random.Random(f"{seed} {states.shape} {weight.shape}").randrange(1, weight.size(1))
        parts = (states[..., span].float() @ weight[:, span].float().T for span in (slice(cut), slice(cut, None)))
        return sum(parts).to(states.dtype)

    def misplace(module, arguments, options):
        """Everything from the first seam of a packed row on."""
        positions = options["position_ids"]
        after_a_seam = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1) > 0
        return arguments, options | {"position_ids": positions + off_by * after_a_seam}

    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.bfloat16)
    model.model.rotary_emb.register_forward_pre_hook(misplace, with_kwargs=True)
    with tempfile.TemporaryDirectory() as folder, mock.patch("torch.nn.functional.linear", linear):
        trainer_for(model, folder)._get_per_token_logps_and_entropies(model.train(), *padded())
    return patcher.status().features


@pytest.fixture(scope="module")
def online_worker():
    worker = Worker(NEW, patched=True, HF_HUB_OFFLINE="0")
    yield worker
    worker.close()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("trusted")
def test_rounding_is_accepted(online_worker, seed):
    assert online_worker(features_in_another_order, seed, 0)["sharing"][:2] == (True, "route: prefix tree")


@pytest.mark.parametrize("off_by", [1, -1])
@pytest.mark.usefixtures("trusted")
def test_a_position_that_is_off_by_one_is_not(online_worker, off_by):
    features = online_worker(features_in_another_order, 0, off_by)
    assert features["sharing"][:2] == (True, "route: distinct tokens")
    assert "the model scores a shared row differently from the same row alone" in features["packing"].reason
