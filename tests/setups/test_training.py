"""Set-ups that people train with, each against stock TRL."""

import copy
import dataclasses
import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.matrix.cases import score_once_more
from tests.parity.scenarios import REENTRANT
from tests.scoring.test_models import SMALL_CHUNKS, hook_the_head
from tests.support import training
from tests.support.batches import loss_inputs
from tests.support.comparing import (
    active_features,
    assert_our_scorer_ran,
    assert_same_logs,
    assert_same_update,
    relative_error,
)
from tests.support.models import sharpen, with_lora
from tests.support.stacks import skip_before_torch_2_6
from tests.support.training import Scenario
from tests.support.worker import NEW, OLD, ROOT, Worker

_KL = {"beta": 0.1, "num_iterations": 2, "temperature": 0.8}
_ON_THE_HEAD = {"target_modules": ["q_proj", "lm_head"]}
_TIED = {"tie_word_embeddings": True}


def move_the_saved_head(trainer):
    """Away from the original, so that a reference pass which used it would show."""
    with torch.no_grad():
        trainer.model.get_output_embeddings().modules_to_save["default"].weight.mul_(1.1)


OWN_HEADS = {
    "an adapter that is off in the reference pass": Scenario(_KL, lora=_ON_THE_HEAD),
    "a saved head that is off in the reference pass": Scenario(
        _KL, lora={"modules_to_save": ["lm_head"]}, customise=move_the_saved_head
    ),
    "a fresh adapter, one row at a time": Scenario(ONE_AT_A_TIME | REENTRANT, lora=_ON_THE_HEAD | {"fresh": True}),
    "an adapter on a tied head, under a soft cap": Scenario({"temperature": 0.7}, "gemma2", _TIED, _ON_THE_HEAD),
}


@pytest.mark.parametrize("name", OWN_HEADS)
def test_an_adapter_on_the_head_gets_every_feature(train_both, name):
    scenario = OWN_HEADS[name]
    patched, stock = train_both(OLD, scenario, **SMALL_CHUNKS)
    is_fused = "modules_to_save" in scenario.lora
    assert ("own logits are scored in chunks" in patched.status.features["head"].reason) != is_fused
    assert any(change.abs().max() > 1e-5 for name, change in patched.update.items() if "lm_head" in name)
    assert_parity(patched, stock, on=FEATURES - ({"skipping"} if "beta" in scenario.config else set()))


def reading_the_logits(base):
    class Penalising(base):
        def _compute_loss(self, model, inputs):
            seen = []
            with self.model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output)):
                loss = super()._compute_loss(model, inputs)
            return loss + seen[-1][:, -1].square().mean()

    return Penalising


def test_a_loss_that_hooks_the_head_sees_whole_logits(train_both):
    patched, stock = train_both(OLD, Scenario(subclass=reading_the_logits), **SMALL_CHUNKS)
    assert ["Linear has the hook" in warning for warning in patched.warnings] == [True]
    assert_same_update(patched, stock)


def with_adapters_scaled(model):
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 3.0)


@contextmanager
def without_dropout(model):
    model.eval()
    yield
    model.train()


@contextmanager
def with_another_adapter(model):
    model.set_adapter("other")
    yield
    model.set_adapter("default")


def with_adapters_off(model):
    return model.disable_adapter()


def gradient_after_a_pass(changed):
    """The change is undone before the backward pass, which is when a chunk of the head runs again."""
    lora = _ON_THE_HEAD | {"init_lora_weights": False, "lora_dropout": 0.5 * (changed is without_dropout)}
    trainer = training.build_trainer(Scenario(lora=lora))
    model, inputs = trainer.model.train(), loss_inputs()
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("default")
    embedding = sharpen(model).get_input_embeddings().requires_grad_()
    with changed(model):
        loss = (score_once_more(trainer, model, inputs) * inputs["completion_mask"]).sum()
    loss.backward()
    return embedding.weight.grad


@pytest.mark.parametrize("changed", [with_adapters_scaled, without_dropout, with_another_adapter, with_adapters_off])
def test_a_chunk_of_the_head_runs_again_as_it_first_did(workers, changed):
    patched, stock = (workers(OLD, each)(gradient_after_a_pass, changed, flags=SMALL_CHUNKS) for each in (True, False))
    assert relative_error(patched, stock) < 1e-4


def with_token_types(trainer):
    """As a processor gives them for text alone. TRL trims them with each micro-batch's completions."""
    generate = trainer._generate_and_score_completions

    def with_zeros(inputs):
        batch = generate(inputs)
        return batch | {"token_type_ids": 0 * torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)}

    trainer._generate_and_score_completions = with_zeros


def test_token_types_are_regrouped_with_their_rows(train_both):
    assert_parity(*train_both(NEW, Scenario(customise=with_token_types)))


@pytest.mark.usefixtures("trusted")
def test_a_head_with_hooks_keeps_the_router_loss_and_the_entropy_bonus(train_both):
    scenario = Scenario({"router_aux_loss_coef": 0.5, "entropy_coef": 0.3}, "mixtral", customise=hook_the_head)
    assert_parity(*train_both(NEW, scenario, **SMALL_CHUNKS), on={"packing", "sharing", "merging"})


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_router_losses(train_both, family):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if family == "qwen3_moe" else {}
    patched, stock = train_both(NEW, Scenario({"router_aux_loss_coef": 0.5}, family, experts))
    assert stock.logs[0]["aux_loss"] > 0
    assert_parity(patched, stock, on={"packing", "sharing", "merging"})


def resize(trainer):
    torch.manual_seed(0)
    trainer.model.resize_token_embeddings(150, mean_resizing=False)


@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings(train_both, release, tied):
    assert_parity(*train_both(release, Scenario(model={"tie_word_embeddings": tied}, customise=resize)))


def test_groups_with_one_prompt_line_up_with_old_reference_and_sampler_scores(train_both, release):
    scenario = Scenario(_KL | {"steps_per_generation": 4}, source="vllm", system_prompt=3, prompt_lengths=(0, 1))
    assert_parity(*train_both(release, scenario), on=FEATURES - {"skipping"})


def train_with_tuned_prompts():
    from peft import PromptTuningConfig, get_peft_model

    def tuned(model, seed):
        torch.manual_seed(seed)
        return get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    with mock.patch.object(training, "with_lora", tuned):
        return training.train(Scenario(lora={}))


def test_prompt_tuning(workers, release):
    patched, stock = (workers(release, each)(train_with_tuned_prompts) for each in (True, False))
    assert "prompt learning" in patched.status.features["packing"].reason
    assert_parity(patched, stock, on=set())


def train_in_float16(scale):
    def as_accelerate_does_on_a_gpu(trainer):
        from accelerate.utils import convert_outputs_to_fp32

        device = trainer.args.device.type
        trainer.model.forward = convert_outputs_to_fp32(torch.autocast(device, torch.float16)(trainer.model.forward))
        trainer.accelerator.scaler = torch.amp.GradScaler(device, init_scale=scale)

    return training.train(Scenario(ONE_AT_A_TIME, customise=as_accelerate_does_on_a_gpu))


def test_float16_with_loss_scaling(workers, release):
    patched, stock = (workers(release, each)(train_in_float16, 1024.0) for each in (True, False))
    assert_our_scorer_ran(patched, stock)
    assert active_features(patched) >= FEATURES
    assert any(change.abs().max() > 1e-4 for change in stock.update.values())
    assert_same_update(patched, stock, tolerance=1e-2)


def test_an_overflow_in_float16_reaches_the_scaler_and_skips_the_step(workers, release):
    for run in (workers(release, each)(train_in_float16, 2.0**40) for each in (True, False)):
        assert not any(change.any() for change in run.update.values())


def train_on_four_bits(compute_dtype, scenario=None):
    import bitsandbytes
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def quantised(model, seed):
        model.save_pretrained(folder)
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=training.DEVICE)
        assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
        # As on a CPU with AVX-512 BF16, where one call in evaluation mode repacks the weights for inference, for good.
        model.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu = True
        return with_lora(model, seed)

    def widen_the_adapter(trainer):
        """TRL makes it bfloat16, whose rounding would hide a fault."""
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data

    sizes = {"hidden_size": 64, "intermediate_size": 128}
    scenario = dataclasses.replace(scenario or Scenario(), model=sizes, lora={}, customise=widen_the_adapter)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(training, "with_lora", quantised):
        return training.train(scenario)


@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_lora_on_a_base_of_four_bits(compute_dtype):
    """The model is float32, and there is no autocast. Only its quantized layers know that they round."""
    stack = ROOT / ".stacks" / "bitsandbytes"
    assert stack.exists(), "bitsandbytes is not installed: run `make setup`"
    pair = [Worker(NEW, patched, PYTHONPATH=f"{ROOT}{os.pathsep}{stack}") for patched in (True, False)]
    try:
        for worker in pair:
            worker.start(train_on_four_bits, compute_dtype)
        patched, stock = (worker.finish() for worker in pair)
    finally:
        for worker in pair:
            worker.close()
    if compute_dtype == "float32":
        assert_parity(patched, stock)
    assert active_features(patched) >= FEATURES
    assert relative_error(patched.gradients[0], stock.gradients[0]) < 0.05


def test_a_compiled_model_is_left_to_trl(train_both):
    skip_before_torch_2_6("Compiling a model of transformers 5")
    patched, stock = train_both(
        NEW, Scenario({"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1})
    )
    assert ["torch.compile" in warning for warning in patched.warnings] == [True]
    assert_same_update(patched, stock, tolerance=0)
    assert_same_logs(patched, stock)
