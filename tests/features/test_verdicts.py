"""A probe's verdict lasts as long as the model stays as it was, and no longer."""

import dataclasses
import enum
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.features.test_probes import EVEN, the_batchs_mean, with_branch
from tests.features.test_training import FEATURES
from tests.parity.scenarios import REENTRANT
from tests.support import training
from tests.support.comparing import active_features, assert_same_update
from tests.support.training import Scenario
from tests.support.worker import NEW


@dataclasses.dataclass
class AfterTheFirstStep:
    change: object

    def __call__(self, trainer):
        from transformers import TrainerCallback

        class Changing(TrainerCallback):
            def on_step_end(_, args, state, control, **ignored):
                if state.global_step == 1:
                    self.change(trainer.model)

        trainer.add_callback(Changing())


def drop_the_soft_cap(model):
    model.config.final_logit_softcapping = None


def lower_the_soft_cap(model):
    model.config.final_logit_softcapping = 2.0


def change_the_logit_scale(model):
    model.logit_scale = 1.7


def look_ahead(model):
    model.config.is_causal = False


def insert_a_module(model):
    branch = with_branch(the_batchs_mean, model).model.layers[1].mlp.to(model.device)
    branch.weight.requires_grad_(False).copy_(torch.eye(32))


def hook_a_layer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output - output.mean((0, 1)))


def replace_a_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda states: type(mlp).forward(mlp, states - states.mean((0, 1)))


def with_two_adapters(model):
    import peft

    torch.manual_seed(0)
    settings = {"target_modules": ["v_proj"], "init_weights": False}
    model = peft.get_peft_model(model, peft.LoHaConfig(**settings))
    model.add_adapter("noisy", peft.LoHaConfig(**settings, rank_dropout=0.5))
    return model


def use_the_other_adapter_too(model):
    model.base_model.set_adapter(["default", "noisy"])


def raise_a_rate(model):
    for module in model.modules():
        if isinstance(getattr(module, "rank_dropout", None), dict):
            module.rank_dropout["default"] = 0.5


class Mode(enum.Enum):
    APART, MIXED = range(2)


def as_its_settings_say(branch, states):
    return the_batchs_mean(branch, states) if branch.settings.mode is Mode.MIXED else states


def with_settings(model):
    branch = with_branch(as_its_settings_say, model).model.layers[1].mlp
    branch.settings = SimpleNamespace(mode=Mode.APART)
    branch.settings.owner = {"settings": branch.settings}  # A cycle.
    return model


def change_the_settings(model):
    model.model.layers[1].mlp.settings.mode = Mode.MIXED


CHANGES = {
    change_the_settings: ({"adapt": with_settings}, set()),
    drop_the_soft_cap: ({"family": "gemma2"}, FEATURES),
    lower_the_soft_cap: ({"family": "gemma2"}, FEATURES),
    change_the_logit_scale: ({"family": "cohere"}, FEATURES),
    look_ahead: ({}, FEATURES - {"packing", "sharing"}),
    insert_a_module: ({}, set()),
    hook_a_layer: ({}, set()),
    replace_a_forward: ({}, set()),
    use_the_other_adapter_too: ({"adapt": with_two_adapters}, set()),
    raise_a_rate: ({"adapt": with_two_adapters}, set()),
}


def train_on_a_fixed_stream(scenario):
    """LoHa draws a number in each call even at a rate of 0, and the first step has fewer calls than stock's."""
    customise = scenario.customise

    def reseeding(trainer):
        AfterTheFirstStep(lambda model: torch.manual_seed(1))(trainer)
        customise(trainer)

    return training.train(dataclasses.replace(scenario, customise=reseeding))


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_no_verdict_outlives_a_change(workers, change):
    settings, on = CHANGES[change]
    scenario = Scenario({"max_steps": 3}, customise=AfterTheFirstStep(change), **EVEN | settings)
    # TRL's fused head reads the scale and the soft cap once, so the last release with full logits is the oracle.
    patched, stock = (workers("1.13.0", side)(train_on_a_fixed_stream, scenario) for side in (True, False))
    assert active_features(patched) & FEATURES == on
    assert_same_update(patched, stock)


def features_for_a_second_trainer():
    """No attribute tells of this change."""
    from transformers.models.llama import modeling_llama

    import patcher

    model = training.build_trainer(Scenario()).model
    scenario = Scenario({"max_steps": 1}, adapt=lambda _: model)
    training.train(scenario)
    before = patcher.status().features["sharing"].reason
    with mock.patch.object(modeling_llama, "rotate_half", lambda states: states.roll(1, 2)):
        training.train(scenario)
    return before, patcher.status().features["sharing"].reason


@pytest.mark.usefixtures("trusted")
def test_a_new_trainer_probes_again(workers):
    assert workers(NEW, True)(features_for_a_second_trainer) == ("route: prefix tree", "route: distinct tokens")


def probes_in_each_step(scenario):
    from replacements._probes import harness

    trainer, counts = training.build_trainer(scenario), []
    with mock.patch.object(harness, "forked_random_streams", wraps=harness.forked_random_streams) as probes:
        log = trainer.log
        trainer.log = lambda logs, *rest: (
            counts.append(probes.call_count) if "loss" in logs else None,
            log(logs, *rest),
        )
        trainer.train()
    return np.diff(counts, prepend=0).tolist()


def anneal_and_count(trainer):
    def note(module, inputs, output):
        module.log[f"call {module.calls}"] = 1.0
        module.calls, module.norms = module.calls + 1, [*module.norms, output.norm().item()]
        for layer in trainer.model.modules():
            if isinstance(getattr(layer, "scaling", None), dict):
                layer.scaling["default"] = 1 + 0.01 * trainer.state.global_step

    mlp = trainer.model.get_base_model().model.layers[0].mlp
    mlp.calls, mlp.norms, mlp.log = 1, [1.0], dict.fromkeys(range(20), 1.0)
    mlp.register_forward_hook(note)


_BUSY = {"max_steps": 6, "beta": 0.1, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 1}
_BUSY |= {"per_device_eval_batch_size": 4, "save_strategy": "steps", "save_steps": 1} | REENTRANT


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(_BUSY),
        Scenario(_BUSY, lora={"lora_dropout": 0.1}),
        Scenario(_BUSY, lora={}, customise=anneal_and_count),
    ],
    ids=["a reference model", "LoRA", "a schedule and counters"],
)
@pytest.mark.usefixtures("trusted")
def test_a_warm_step_runs_no_probe(workers, release, scenario):
    counts = workers(release, True)(probes_in_each_step, scenario)
    assert counts[0] > 0
    assert counts[2:] == [0] * 4  # The second count has the first evaluation's.


def test_nor_does_the_second_step_of_a_mixture_of_experts(workers):
    assert workers(NEW, True)(probes_in_each_step, Scenario({"max_steps": 3}, "mixtral"))[1:] == [0, 0]
