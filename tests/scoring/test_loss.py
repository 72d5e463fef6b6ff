"""`compute_loss`: the returned mask, `return_outputs`, and subclasses."""

import pytest
import torch

from tests.support.batches import ROWS, loss_inputs
from tests.support.comparing import assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.training import Scenario, build_trainer, scored_alone


def ready_trainer(**scenario):
    trainer = build_trainer(Scenario({"loss_type": "grpo"}, **scenario))
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def check_outputs():
    trainer, inputs = ready_trainer(), loss_inputs()
    loss, outputs = trainer.compute_loss(trainer.model, inputs, return_outputs=True)
    assert torch.equal(loss, trainer.compute_loss(trainer.model, inputs))
    assert torch.equal(outputs.completion_mask, inputs["completion_mask"])
    assert outputs.logprobs.shape == outputs.completion_mask.shape
    for ours, mask, row in zip(outputs.logprobs, outputs.completion_mask, ROWS, strict=True):
        torch.testing.assert_close(ours[mask.bool()], scored_alone(trainer.model, *row)[0].float())
    # The caller may train on them, even where the advantage is 0.
    assert inputs["advantages"][1] == 0
    weight = trainer.model.model.norm.weight
    (ours,) = torch.autograd.grad(outputs.logprobs[1].sum(), weight)
    (expected,) = torch.autograd.grad(scored_alone(trainer.model, *ROWS[1])[0].sum(), weight)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("disable", ["", "head"])
def test_return_outputs(workers, release, disable):
    workers(release, True)(check_outputs, flags={"PATCHER_DISABLE": disable})


def narrowing_the_mask(base):
    class Narrowing(base):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            scores = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            scores.completion_mask = scores.completion_mask.index_fill(1, torch.arange(2, 7), 0)
            return scores

    return Narrowing


def loss_and_metrics(subclass, completion_length):
    trainer = ready_trainer(subclass=subclass)
    inputs = loss_inputs()
    inputs["completion_mask"][:, completion_length:] = 0
    inputs["old_per_token_logps"] = torch.linspace(-9, -5, 7).expand(len(ROWS), 7)
    loss = trainer.compute_loss(trainer.model, inputs)
    return {"loss": loss.item()} | {name: values[0] for name, values in trainer._metrics["train"].items()}


def test_the_loss_and_every_metric_follow_the_returned_mask(workers, release):
    narrowed = workers(release, True)(loss_and_metrics, narrowing_the_mask, 7)
    assert narrowed == pytest.approx(workers(release, False)(loss_and_metrics, None, 2), rel=1e-4, nan_ok=True)
    assert narrowed != pytest.approx(workers(release, False)(loss_and_metrics, None, 7), rel=1e-2, nan_ok=True)


def rebuilding_the_scores(base):
    class Rebuilding(base):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logprobs, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return logprobs + 0.1 * logprobs.roll(1, 0)[:, :1], *others

    return Rebuilding


def attending_to_more(base):
    class Attending(base):
        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, *args, **kwargs):
            everything = torch.ones_like(attention_mask)
            return super()._get_per_token_logps_and_entropies(model, input_ids, everything, *args, **kwargs)

    return Attending


def adding_a_loss(base):
    class Imitating(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            logprobs = self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].size(1))[0]
            imitation = -(logprobs * inputs["completion_mask"]).sum() / inputs["completion_mask"].sum()
            return super().compute_loss(model, inputs, *args, **kwargs) + 0.1 * imitation

    return Imitating


def shifting_advantages(base):
    class Shifting(base):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"] + 0.5})

    return Shifting


@pytest.mark.parametrize("subclass", [rebuilding_the_scores, attending_to_more, adding_a_loss, shifting_advantages])
def test_a_subclass_trains_as_it_did(train_both, release, subclass):
    patched, stock = train_both(release, Scenario(subclass=subclass))
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
