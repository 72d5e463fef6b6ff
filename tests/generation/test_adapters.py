"""LoRA layers are called directly only where that gives peft's very bits."""

from unittest import mock

import pytest
import torch

from tests.generation.sampling import DIRECT, assert_same_run, both, parts, reason, sampled, train_with
from tests.support.stacks import NEW

_ONE_STEP = {"max_steps": 1}


@pytest.mark.parametrize(
    ("lora", "direct"),
    [({}, True), ({"use_rslora": True}, True), ({"lora_bias": True}, True), ({"use_dora": True}, False)],
    ids=str,
)
def test_only_plain_lora_is_called_directly(train_both, release, lora, direct):
    patched, stock = train_both(release, sampled(_ONE_STEP, lora=lora))
    assert_same_run(patched, stock)
    assert (DIRECT in parts(patched)) == direct, reason(patched)


def outputs_of_a_layer(dtype, autocast):
    import peft

    from replacements._generation import adapters
    from replacements._model.modules import Modules

    config = peft.LoraConfig(r=4, lora_alpha=7, lora_dropout=0.4, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(16, 8)).to(dtype), config)
    states = torch.randn(5, 1, 16, dtype=dtype)

    def run():
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            return model(states)

    theirs = run()
    with (
        adapters.called_directly(adapters.plain_lora_layers(Modules(model))),
        mock.patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError),
    ):
        return run(), theirs


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_the_bits_and_the_dropout_draws_are_pefts(workers, release, dtype, autocast):
    ours, theirs = workers(release, True)(outputs_of_a_layer, dtype, autocast)
    assert ours.dtype == theirs.dtype
    assert torch.equal(ours, theirs)


def with_another_formula(trainer):
    """It shows only once the adapter has left zero."""
    from peft.tuners.lora import Linear

    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    forward = Linear.forward
    return mock.patch.object(Linear, "forward", lambda layer, x: 3 * forward(layer, x) - 2 * layer.base_layer(x))


def test_a_peft_that_computes_something_else_is_left_to_do_so(workers):
    patched, stock = both(workers, NEW, train_with, sampled(lora={}), with_another_formula)
    assert_same_run(patched, stock)
    assert f"without {DIRECT}, since peft's LoRA layer computes something else" in reason(patched)
