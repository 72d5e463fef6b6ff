"""Rounding and extreme values, through the whole scorer."""

import pytest
import torch

from tests.features.test_models import LONG_ROWS
from tests.scoring.test_models import SMALL_CHUNKS, edit_logits, hook_the_head
from tests.support.batches import padded
from tests.support.comparing import relative_error
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW

_HEADS = {"fused": None, "own logits": hook_the_head}


def _scores(trainer, rows=LONG_ROWS):
    return trainer._get_per_token_logps_and_entropies(trainer.model, *padded(rows), compute_entropy=True)[:2]


def error_of_a_float32_head():
    trainer = build_trainer(Scenario({"cast_lm_head_to_fp32": True}, dtype="bfloat16"))
    ids, _, width = padded(LONG_ROWS[-1:])
    states = trainer.model.model(ids).last_hidden_state[0, -width - 1 : -1]
    truth = (states.double() @ trainer.model.lm_head.weight.double().T).log_softmax(1).gather(1, ids[0, -width:, None])
    return relative_error(_scores(trainer, LONG_ROWS[-1:])[0][0], truth.squeeze(1))


def test_a_float32_head_on_a_bfloat16_body_rounds_as_float32(workers):
    # Without packing, the body's states have the same bits as the oracle's.
    assert workers(NEW, True)(error_of_a_float32_head, flags={"PATCHER_DISABLE": "packing"}) < 1e-6


def gradient_of_a_hooked_head(dtype, autocast):
    trainer = build_trainer(Scenario({"bf16": autocast}, dtype=dtype, customise=hook_the_head))
    _scores(trainer, [([5, 6], [3 + n % 7 for n in range(400)])])[0].sum().backward()
    return trainer.model.lm_head.weight.grad


@pytest.mark.parametrize(("dtype", "autocast"), [("bfloat16", False), ("float32", True)])
@pytest.mark.usefixtures("trusted")
def test_the_gradients_of_many_chunks_add_up_in_float32(workers, dtype, autocast):
    run = workers(NEW, True)
    at_once, chunked = (run(gradient_of_a_hooked_head, dtype, autocast, flags=flags) for flags in ({}, SMALL_CHUNKS))
    assert 0 < relative_error(chunked, at_once) < 2.0**-8


def gradients_of_two_backward_passes(head):
    trainer = build_trainer(Scenario(customise=_HEADS[head]))
    logprobs, entropy = _scores(trainer)
    strided = torch.randn(logprobs.shape[::-1], generator=torch.Generator().manual_seed(0)).T.to(logprobs.device)
    parameters = dict(trainer.model.named_parameters())
    return [
        dict(zip(parameters, torch.autograd.grad(logprobs + entropy, [*parameters.values()], each, True), strict=True))
        for each in (strided, strided.contiguous())
    ]


@pytest.mark.parametrize("head", _HEADS)
def test_backward_twice_and_with_strides(workers, head):
    first, second = workers(NEW, True)(gradients_of_two_backward_passes, head, flags=SMALL_CHUNKS)
    assert all(gradient.any() for gradient in first.values())
    assert relative_error(first, second) < 1e-6


def scores_with_a_masked_logit(value):
    trainer = build_trainer(Scenario({"temperature": 0.5}))
    edit_logits(trainer, lambda logits, model: logits.index_fill(-1, torch.tensor([2]), value))
    logprobs, entropy = _scores(trainer)
    (logprobs + entropy).sum().backward()
    return logprobs.detach(), entropy.detach(), trainer.model.lm_head.weight.grad


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_logit_of_minus_infinity_counts_for_nothing(workers, value):
    run = workers(NEW, True)
    torch.testing.assert_close(run(scores_with_a_masked_logit, value), run(scores_with_a_masked_logit, -1e4))


def scores_with_a_broken_embedding(head):
    trainer = build_trainer(Scenario(customise=_HEADS[head]))
    with torch.no_grad():
        trainer.model.get_input_embeddings().weight[4] = torch.nan
        return _scores(trainer, [([5, 6], [7, 8]), ([4, 6], [7, 8])])[0]


@pytest.mark.parametrize("head", _HEADS)
def test_a_nan_stays_visible_and_in_its_row(workers, head):
    assert workers(NEW, True)(scores_with_a_broken_embedding, head).isnan().tolist() == [[False, False], [True, True]]
