"""RLOOTrainer, TRL's experimental subclasses, users' subclasses and Liger: none has its update changed."""

import importlib
import sys
import types
from functools import partial

import pytest
import torch

from tests.matrix.cases import EVERYTHING, HEAD_ONLY, counting_padding, score_once_more
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.models import VOCABULARY, sharpen, tiny_model
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario
from tests.support.worker import WorkerError

WITH_EVERY_SUBCLASS = "1.7.1"
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05, "temperature": 1.3}
ON_EVERY_ROW = EVERYTHING - {"skipping"}
IMAGE = 2


def best_rewarded(group_completions, group_rewards):
    return [[reward + 0.01 * place for place, reward in enumerate(group)] for group in group_rewards]


def with_a_filter(base):
    return partial(base, group_filter_func=best_rewarded)


def with_a_teacher(base):
    return partial(base, teacher_model=tiny_model(seed=5))


def generate_with_logits(trainer):
    """DPPO takes the old policy's scores from generation."""
    replayed = trainer.model.generate

    def generate(input_ids, attention_mask, **ignored):
        sequences = replayed(input_ids, attention_mask)
        mask = torch.nn.functional.pad(attention_mask, (0, sequences.size(1) - input_ids.size(1)), value=1)
        logits = trainer.model(input_ids=sequences, attention_mask=mask).logits[:, input_ids.size(1) - 1 : -1]
        return types.SimpleNamespace(sequences=sequences, logits=logits.unbind(1))

    trainer.model.generate = generate


def on_a_vision_model(base):
    """PAPO needs images. Each prompt gets one, at its end."""
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    class WithImages(base):
        def __init__(self, model, **others):
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4, **sizes}
            config = LlavaConfig(
                vision_config=vision, text_config=model.config, image_token_index=IMAGE, vision_feature_layer=-1
            )
            super().__init__(model=sharpen(LlavaForConditionalGeneration(config)), **others)
            self.model.generate = lambda **inputs: model.generate(**inputs)

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            for name, value in (("prompt_ids", IMAGE), ("prompt_mask", 1)):
                batch[name] = torch.nn.functional.pad(batch[name], (0, 1), value=value)
            return batch | {"pixel_values": torch.randn(len(inputs), 3, 4, 4), "num_images": [1] * len(inputs)}

    return WithImages


def experimental(name, config, **settings):
    return Scenario(config, trainer=f"trl.experimental.{name}", **settings)


_DPPO = {"temperature": 1.3, "beta": 0.02, "num_iterations": 2}
EXPERIMENTAL = {
    "GFPO": (experimental("gfpo.GFPO", {"num_remains_in_group": 2, **OFF_POLICY}, subclass=with_a_filter), EVERYTHING),
    "replay buffer": (experimental("grpo_with_replay_buffer.GRPOWithReplayBuffer", {"max_steps": 3}), EVERYTHING),
    "GSPO-token": (
        experimental("gspo_token.GRPO", {"importance_sampling_level": "sequence_token", **OFF_POLICY}),
        EVERYTHING,
    ),
    "GMPO": (experimental("gmpo.GMPO", OFF_POLICY), EVERYTHING),
    "MiniLLM": (
        experimental("minillm.MiniLLM", {"max_steps": 1}, subclass=with_a_teacher),
        HEAD_ONLY,
    ),
    "DPPO": (experimental("dppo.DPPO", _DPPO, lora={}, customise=generate_with_logits), HEAD_ONLY | {"merging"}),
    "PAPO": (experimental("papo.PAPO", {"loss_type": "grpo"}, subclass=on_a_vision_model), HEAD_ONLY),
}


def train_each(scenarios):
    return [training.train(scenario) for scenario in scenarios]


@pytest.fixture(scope="module")
def experimental_runs(forks):
    runs = forks.both(WITH_EVERY_SUBCLASS, train_each, [scenario for scenario, _ in EXPERIMENTAL.values()])
    return dict(zip(EXPERIMENTAL, zip(*runs, strict=True), strict=True))


def assert_trained_the_same(patched, stock, features):
    assert any(change.abs().max() > 1e-4 for change in stock.update.values())
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert active_features(patched) == features


@pytest.mark.parametrize("name", EXPERIMENTAL)
def test_an_experimental_trainer_makes_the_same_update(experimental_runs, name):
    assert_trained_the_same(*experimental_runs[name], EXPERIMENTAL[name][1])


def test_the_newest_releases_own_subclass_gets_every_feature(train_both):
    assert_trained_the_same(*train_both(NEW, EXPERIMENTAL["GMPO"][0]), EVERYTHING)


@pytest.mark.parametrize(
    "config",
    [{"beta": 0.05, "temperature": 1.3}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}],
    ids=["reference model", "batch of 1"],
)
def test_rloo_gets_every_feature(train_both, release, config):
    assert_trained_the_same(*train_both(release, Scenario(config, trainer="trl.RLOO")), EVERYTHING)


def only_watching(base):
    class Watching(base):
        def compute_loss(self, *args, **kwargs):
            self.last_loss = super().compute_loss(*args, **kwargs)
            return self.last_loss

    return Watching


def with_its_own_loss(base):
    class Careless(base):
        def _compute_loss(self, model, inputs):
            return -(score_once_more(self, model, inputs) * (inputs["advantages"][:, None] + 1)).mean()

    return Careless


@pytest.mark.parametrize(
    ("scenario", "reads_everything"),
    [
        (Scenario(subclass=only_watching), False),
        (Scenario(OFF_POLICY, subclass=counting_padding), True),
        (Scenario(subclass=with_its_own_loss), True),
    ],
    ids=["calls TRL's loss", "adds a term on padding", "trains on padding and on rows without advantage"],
)
def test_a_subclass_gets_trls_scores_at_padding_too(train_both, release, scenario, reads_everything):
    features = HEAD_ONLY | ({"packing", "sharing"} if release == NEW else set())
    assert_trained_the_same(*train_both(release, scenario), features if reads_everything else features | {"skipping"})


def clipping_below_trl(base):
    from transformers import Trainer

    class Clipping(Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss

    return type("Mixed", (base, Clipping), {})


def test_a_training_step_between_trls_and_transformers_sees_each_gradient(train_both):
    patched, stock = train_both(NEW, Scenario(subclass=clipping_below_trl))
    assert_trained_the_same(patched, stock, EVERYTHING - {"batching", "merging"})
    assert "Clipping has its own training_step" in patched.status.features["batching"].reason


def hook_the_model(trainer):
    trainer.model.register_forward_hook(lambda *_: None)


def test_trls_own_scores_keep_their_padding_when_it_counts(train_both):
    patched, stock = train_both(OLD, Scenario(OFF_POLICY, subclass=counting_padding, customise=hook_the_model))
    assert patched.stock_scoring_calls == stock.stock_scoring_calls > 0
    assert_same_update(patched, stock, tolerance=0)


def switch_liger_on(trainer):
    """Liger's kernels need a GPU. Like its loss, this one scores every position without asking the trainer."""

    def compute_liger_loss(model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        logits = model(input_ids=ids).logits[:, inputs["prompt_ids"].size(1) - 1 : -1]
        logprobs = logits.log_softmax(2).gather(2, inputs["completion_ids"].unsqueeze(2)).squeeze(2)
        return (logprobs - inputs.get("old_per_token_logps", 0)).square().mean() / VOCABULARY

    setattr(trainer, "use_liger_loss" if hasattr(trainer, "use_liger_loss") else "use_liger_kernel", True)
    trainer.compute_liger_loss = compute_liger_loss
    trainer._forward_redirection = lambda wrapped, model, method, *args: method(*args)


def train_with_liger():
    return train_each([Scenario(config, customise=switch_liger_on) for config in ({"max_steps": 1}, OFF_POLICY)])


@pytest.mark.parametrize("version", [OLD, "1.13.0", "1.14.2"])
def test_ligers_loss_runs_alone_and_the_status_says_so(forks, version):
    for patched, stock in zip(*forks.both(version, train_with_liger), strict=True):
        assert_same_update(patched, stock, tolerance=0)
        assert active_features(patched) == set()
        assert patched.status.features["head"].reason == "Liger's loss is switched on"
        assert len(patched.warnings) == 1


def test_strict_refuses_ligers_loss(workers):
    with pytest.raises(WorkerError, match=r"FallbackError: .*Liger"):
        workers(OLD, True)(train_with_liger, flags={"PATCHER_STRICT": "1"})


def train_beside_unsloth():
    importlib.import_module("trl.trainer.grpo_trainer")
    sys.modules["unsloth"] = types.ModuleType("unsloth")
    return training.train(Scenario({"max_steps": 1}))


def test_a_trainer_that_was_patched_before_unsloth_came_steps_aside(forks):
    patched, stock = forks.both(OLD, train_beside_unsloth)
    assert_same_update(patched, stock, tolerance=0)
    assert (active_features(patched), patched.status.features["head"].reason) == (set(), "Unsloth is loaded")


def own_kind_of_router_loss(trainer):
    """As in a model that adds a z-loss."""
    module = importlib.import_module(type(trainer.model).__module__)
    balance = module.load_balancing_loss_func
    module.load_balancing_loss_func = lambda logits, *others: balance(logits, *others) + logits[0].square().mean()


@pytest.mark.usefixtures("trusted")
def test_before_1_15_a_router_loss_of_another_kind_is_left_to_trl(forks):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    scenario = Scenario({"router_aux_loss_coef": 0.5}, "qwen3_moe", experts)
    other = Scenario(scenario.config, scenario.family, experts, customise=own_kind_of_router_loss)
    (usual, patched), (usual_stock, stock) = forks.both("1.13.0", train_each, [scenario, other])
    assert_trained_the_same(usual, usual_stock, HEAD_ONLY | {"packing", "sharing", "merging"})
    assert_same_update(patched, stock)
    assert "a loss of its own kind" in patched.status.features["head"].reason


def config_after_training(scenario):
    trainer = training.build_trainer(scenario)
    trainer.train()
    return [set(vars(each)) for each in (trainer.args, trainer.model.config, trainer.model)]


def test_nothing_of_ours_is_needed_or_left_on_a_config(workers, release):
    patched, stock = (workers(release, each)(config_after_training, Scenario()) for each in (True, False))
    assert patched == stock
