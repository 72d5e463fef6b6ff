"""Packing, sharing, skipping and batching in whole training runs, against stock TRL."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parity.scenarios import NON_REENTRANT, REENTRANT, SCENARIOS
from tests.scoring import test_loss
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.training import Scenario
from tests.support.worker import NEW

FEATURES = {"packing", "sharing", "skipping", "batching"}
ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
ADAMW = {"optim": "adamw_torch", "learning_rate": 0.003, "weight_decay": 0.1, "adam_epsilon": 1e-4, "max_grad_norm": 1}


def assert_parity(patched, stock, on=FEATURES):
    assert_our_scorer_ran(patched, stock)
    assert active_features(patched) & FEATURES == on
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)


@pytest.mark.parametrize("batches", [{}, ONE_AT_A_TIME], ids=["batch 4", "batch 1"])
@pytest.mark.parametrize("off", sorted(FEATURES))
def test_each_feature_can_be_switched_off_and_saves_work(train_both, workers, release, off, batches):
    scenario = Scenario(batches | REENTRANT | {"max_steps": 3}, prompt_lengths=(10, 20))
    everything, stock = train_both(release, scenario)
    without = workers(release, True)(training.train, scenario, flags={"PATCHER_DISABLE": off})
    assert_parity(everything, stock)
    assert_parity(without, stock, on=FEATURES - {off} - ({"sharing"} if off == "packing" else set()))
    assert without.status.features[off].reason == "switched off by PATCHER_DISABLE"
    assert everything.tokens_with_gradient < without.tokens_with_gradient


# Eight rows a step, in two groups. A row runs its prompt's last token, and its completion less the last.
_EVEN = {"prompt_lengths": (30, 30), "completion_lengths": (6, 6), "rewards": "distinct"}
_ONE_STEP = 2 * 29 + 8 * 6


@pytest.mark.parametrize("checkpoints", [{}, REENTRANT, NON_REENTRANT], ids=["plain", "reentrant", "non-reentrant"])
def test_a_prompt_runs_once_across_micro_steps(train_both, release, checkpoints):
    patched, stock = train_both(release, Scenario(ONE_AT_A_TIME | checkpoints, **_EVEN))
    assert_parity(patched, stock)
    assert (patched.tokens, stock.tokens) == (2 * _ONE_STEP, 2 * 8 * 36)


def test_a_prompt_runs_once_in_the_old_policy_and_reference_passes(train_both, release):
    config = ONE_AT_A_TIME | REENTRANT | {"beta": 0.1, "num_iterations": 2}
    patched, stock = train_both(release, Scenario(config, lora={}, **_EVEN))
    assert_parity(patched, stock, on=FEATURES - {"skipping"})
    assert patched.tokens - patched.tokens_with_gradient == 2 * _ONE_STEP


@pytest.mark.parametrize("batches", [{}, ONE_AT_A_TIME], ids=["batch 4", "batch 1"])
def test_a_system_prompt_runs_once_a_step(train_both, release, batches):
    patched, stock = train_both(release, Scenario(batches | REENTRANT, system_prompt=100, **_EVEN))
    assert_parity(patched, stock)
    assert patched.tokens <= 2 * (100 + _ONE_STEP)


def train_short_of_memory(scenario):
    with mock.patch("replacements._scoring.scorer.free_memory", return_value=10_000):
        return training.train(scenario)


def test_a_record_that_does_not_fit_is_not_made(workers):
    scenario = Scenario(ONE_AT_A_TIME, **_EVEN)
    patched = workers(NEW, True)(train_short_of_memory, scenario)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert patched.tokens == 2 * 8 * 35


@pytest.mark.parametrize("batches", [{}, ONE_AT_A_TIME], ids=["batch 4", "batch 1"])
def test_adamw_steps_on_zeros_when_a_whole_step_is_skipped(train_both, release, batches):
    patched, stock = train_both(release, Scenario(batches | ADAMW, rewards="equal"))
    assert stock.update["lm_head.weight"].any()  # Weight decay, which a gradient of None would not get.
    assert_parity(patched, stock)
    assert patched.tokens_with_gradient == 2 * 2


def scale_the_loss(trainer):
    """As float16 training does. accelerate makes no scaler for a CPU."""
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=1024.0)


def test_loss_scaling_reaches_a_recorded_prompt(train_both, release):
    assert_parity(*train_both(release, Scenario(ONE_AT_A_TIME, customise=scale_the_loss)))


def test_evaluation_between_steps(train_both, release):
    config = ONE_AT_A_TIME | {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    patched, stock = train_both(release, Scenario(config))
    assert sum("eval_loss" in log for log in stock.logs) == 2
    assert_parity(patched, stock)


def reward_a_tenth(trainer):
    trainer.reward_funcs = [lambda prompts, **ignored: [0.1] * len(prompts)]


def test_advantages_of_rounding_noise_are_trained_on(train_both, release):
    patched, stock = train_both(release, Scenario({"num_generations": 8}, customise=reward_a_tenth))
    assert all(gradient.any() for gradient in stock.gradients[0].values())
    assert_parity(patched, stock)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_several_steps_of_adamw(train_both, release, lora):
    config = ADAMW | REENTRANT | {"per_device_train_batch_size": 2, "max_steps": 8}
    patched, stock = train_both(release, Scenario(config, lora=lora))
    assert any(not next(iter(step.values())).any() for step in stock.gradients)
    assert_parity(patched, stock)


@pytest.mark.parametrize("saved_by_patched", [True, False])
def test_resuming_from_either_sides_checkpoint(workers, release, tmp_path, saved_by_patched):
    # The checkpoint falls inside a generation batch, and after an epoch that ended mid-step.
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 4}
    scenario = Scenario(ADAMW | config | {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}, prompts=4)
    workers(release, saved_by_patched)(training.train, scenario, str(tmp_path))
    checkpoint = str(tmp_path / "checkpoint-4")
    patched, stock = (workers(release, side)(training.train, scenario, None, checkpoint) for side in (True, False))
    assert len(stock.gradients) >= 3
    assert_parity(patched, stock)


@st.composite
def scenarios(draw):
    group, batch = draw(st.integers(2, 5)), draw(st.sampled_from([1, 1, 2, 3, 4]))
    per_generation = math.lcm(group, batch) // batch * draw(st.integers(1, 2))
    config = {
        "num_generations": group,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": draw(st.integers(1, 7)),
        "steps_per_generation": per_generation,
        "num_iterations": draw(st.integers(1, 2)),
        "loss_type": draw(st.sampled_from(["grpo", "dapo", "dr_grpo", "bnpo"])),
        "mask_truncated_completions": draw(st.booleans()),
        "beta": draw(st.sampled_from([0.0, 0.0, 0.1])),
        "max_grad_norm": 1.0,  # A huge step would magnify rounding in the next. The logged norm keeps the scale.
        "max_steps": 4,
    } | draw(st.sampled_from([{}, REENTRANT]))
    return Scenario(
        config,
        prompts=per_generation * batch // group * draw(st.integers(1, 2)),  # So short that epochs end mid-step.
        prompt_lengths=draw(st.sampled_from([(1, 2), (1, 20)])),
        system_prompt=draw(st.sampled_from([0, 0, 70])),
        completion_lengths=draw(st.sampled_from([(1, 3), (1, 12)])),
        seed=draw(st.integers(0, 99)),
        customise=keep_dapo_finite,
    )


def keep_dapo_finite(trainer):
    """TRL 0.24 divides by zero when every row is masked."""
    generate = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda batch: (
        (scored := generate(batch)) | {"num_items_in_batch": scored["num_items_in_batch"].clamp(min=1)}
    )


@pytest.mark.parametrize("source", ["generate", "tools"])
@settings(max_examples=12, phases=["generate"])
@given(scenario=scenarios())
def test_any_schedule(train_both, release, source, scenario):
    other_source = source if release == NEW else "vllm"  # TRL 0.24 has no tools.
    scenario = dataclasses.replace(scenario, source=source if source == "generate" else other_source)
    patched, stock = train_both(release, scenario)
    off = {"skipping"} if scenario.config["beta"] else set()
    if scenario.config["loss_type"] == "bnpo" and scenario.config["per_device_train_batch_size"] > 1:
        off.add("batching")
    assert_parity(patched, stock, on=FEATURES - off)


def clip_each_backward_pass(trainer):
    for parameter in trainer.model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def with_its_own_step(base):
    class Halving(base):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 0.5)
            return loss

    return Halving


def with_its_own_mask(base):
    class Median(base):
        @staticmethod
        def get_off_policy_mask(advantages, per_token_logps, mask, **ignored):
            totals = (per_token_logps.detach() * mask).sum(1, keepdim=True)
            return (totals >= totals.median()).float()

    return Median


def end_the_epoch_inside_a_step(trainer):
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = trainer._step == 3

    trainer.add_callback(Stop())


STEPPING_ASIDE = {
    "own mask": (
        Scenario({"off_policy_mask_threshold": 1.0}, subclass=with_its_own_mask),
        dict.fromkeys(["skipping", "batching"], "its own get_off_policy_mask"),
    ),
    "callback": (
        Scenario(ONE_AT_A_TIME | {"max_steps": 6}, customise=end_the_epoch_inside_a_step),
        {"batching": "Stop runs between micro-steps"},
    ),
    "bnpo": (SCENARIOS[NEW, "bnpo"], {"batching": "bnpo is a mean"}),
    "quantile": (SCENARIOS[NEW, "entropy quantile"], {"batching": "entropy quantile"}),
    "kl": (SCENARIOS[NEW, "kl with the adapter off"], {"skipping": "KL penalty"}),
    "bonus": (SCENARIOS[NEW, "entropy bonus"], dict.fromkeys(["skipping", "batching"], "entropy bonus")),
    "router": (SCENARIOS[NEW, "router loss"], dict.fromkeys(FEATURES - {"packing"}, "router's loss")),
    "own loss": (
        Scenario(ONE_AT_A_TIME, subclass=test_loss.shifting_advantages),
        dict.fromkeys(["skipping", "batching"], "Shifting has its own _compute_loss"),
    ),
    "own step": (Scenario(ONE_AT_A_TIME, subclass=with_its_own_step), {"batching": "its own training_step"}),
    "gradient hooks": (Scenario(ONE_AT_A_TIME, customise=clip_each_backward_pass), {"batching": "have hooks"}),
    "one row has no company": (Scenario(ONE_AT_A_TIME | {"loss_type": "bnpo", "top_entropy_quantile": 0.5}), {}),
}


@pytest.mark.parametrize(("scenario", "reasons"), STEPPING_ASIDE.values(), ids=STEPPING_ASIDE)
def test_a_feature_that_would_not_be_exact_steps_aside_alone(train_both, scenario, reasons):
    patched, stock = train_both(NEW, scenario)
    assert_parity(patched, stock, on=FEATURES - reasons.keys())
    for name, reason in reasons.items():
        assert reason in patched.status.features[name].reason


def add_row_fields(trainer):
    """Extra fields of each kind, which the loss's wrapper finds beside their rows."""
    generate, backward = trainer._generate_and_score_completions, trainer.accelerator.backward
    served = []

    def generate_more(batch):
        scored = generate(batch)
        first = scored["completion_ids"][:, 0]
        return scored | {"as_list": first.tolist(), "as_cube": first.view(-1, 1, 1).repeat(1, 2, 3), "nothing": None}

    def check_and_go_on(loss, **kwargs):
        inputs = served.pop()
        assert inputs["as_list"] == inputs["as_cube"][:, 1, 2].tolist() == inputs["completion_ids"][:, 0].tolist()
        assert len({tuple(prompt) for prompt in inputs["prompt_ids"].tolist()}) == 1
        backward(loss, **kwargs)

    def note_inputs(*ignored):
        from replacements._trainer.loss_call import current_loss_call

        served.extend([call.inputs] if (call := current_loss_call()) else [])

    trainer._generate_and_score_completions, trainer.accelerator.backward = generate_more, check_and_go_on
    trainer.model.get_input_embeddings().register_forward_pre_hook(note_inputs)


def test_a_group_sits_in_one_micro_batch_and_every_field_follows_its_row(workers, release):
    scenario = Scenario({"gradient_accumulation_steps": 4}, customise=add_row_fields)
    assert "batching" in active_features(workers(release, True)(training.train, scenario))
