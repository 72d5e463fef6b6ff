"""The features in whole training runs, against stock TRL."""

import pytest
import torch

from tests.parity.scenarios import NON_REENTRANT, REENTRANT, SCENARIOS
from tests.scoring import test_loss
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.stacks import skip_before_torch_2_6
from tests.support.training import Scenario
from tests.support.worker import NEW

FEATURES = {"packing", "sharing", "skipping", "batching", "merging"}
NO_MERGING = {"PATCHER_MAX_TOKENS": "1"}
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
    # Rows are regrouped only if the step does not fit into one call.
    budget = {"PATCHER_MAX_TOKENS": "64" if off == "batching" else ""}
    everything, stock = train_both(release, scenario, **budget)
    without = workers(release, True)(training.train, scenario, flags=budget | {"PATCHER_DISABLE": off})
    assert_parity(everything, stock)
    assert_parity(without, stock, on=FEATURES - {off} - ({"sharing"} if off == "packing" else set()))
    assert without.status.features[off].reason == "switched off by PATCHER_DISABLE"
    if off == "merging":
        assert len(everything.calls) < len(without.calls)
    elif off == "batching":
        assert everything.tokens < without.tokens
    else:
        assert everything.tokens_with_gradient < without.tokens_with_gradient


# Eight rows a step, in two groups. A completion's last token does not run.
_EVEN = {"prompt_lengths": (30, 30), "completion_lengths": (6, 6), "rewards": "distinct"}
_ONE_STEP = 2 * 30 + 8 * 5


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


@pytest.mark.parametrize("batches", [{}, ONE_AT_A_TIME], ids=["batch 4", "batch 1"])
def test_adamw_steps_on_zeros_when_a_whole_step_is_skipped(train_both, release, batches):
    patched, stock = train_both(release, Scenario(batches | ADAMW, rewards="equal"))
    assert stock.update["lm_head.weight"].any()  # Weight decay, which a gradient of None would not get.
    assert_parity(patched, stock)
    assert patched.tokens_with_gradient == 2 * 2


def scale_the_loss(trainer):
    """As float16 training does. accelerate makes no scaler for a CPU."""
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=1024.0)


def test_loss_scaling_reaches_every_merged_micro_batch(train_both, release):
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
    skip_before_torch_2_6("Loading an optimizer's state")
    # The checkpoint falls inside a generation batch, and after an epoch that ended mid-step.
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 4}
    scenario = Scenario(ADAMW | config | {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}, prompts=4)
    workers(release, saved_by_patched)(training.train, scenario, str(tmp_path))
    checkpoint = str(tmp_path / "checkpoint-4")
    patched, stock = (workers(release, side)(training.train, scenario, None, checkpoint) for side in (True, False))
    assert len(stock.gradients) >= 3
    assert_parity(patched, stock)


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


def halve_after_each_backward_pass(trainer):
    backward = trainer.accelerator.backward

    def halving(loss, **options):
        backward(loss, **options)
        torch._foreach_mul_([parameter.grad for parameter in trainer.model.parameters()], 0.5)

    trainer.accelerator.backward = halving


def with_its_own_loop(base):
    class Looping(base):
        def _inner_training_loop(self, *args, **kwargs):
            return super()._inner_training_loop(*args, **kwargs)

    return Looping


_WAITING = ["batching", "merging"]
STEPPING_ASIDE = {
    "own mask": (
        Scenario({"off_policy_mask_threshold": 1.0}, subclass=with_its_own_mask),
        dict.fromkeys(_WAITING, "its own get_off_policy_mask"),
    ),
    "callback": (
        Scenario(ONE_AT_A_TIME | {"max_steps": 6}, customise=end_the_epoch_inside_a_step),
        dict.fromkeys(_WAITING, "Stop runs between micro-steps"),
    ),
    "bnpo": (SCENARIOS[NEW, "bnpo"], {"batching": "bnpo is a mean"}),
    "quantile": (SCENARIOS[NEW, "entropy quantile"], {"batching": "entropy quantile"}),
    "kl": (SCENARIOS[NEW, "kl with the adapter off"], {"skipping": "KL penalty"}),
    "bonus": (SCENARIOS[NEW, "entropy bonus"], dict.fromkeys(["skipping", "batching"], "entropy bonus")),
    "router": (SCENARIOS[NEW, "router loss"], dict.fromkeys(["skipping", "batching"], "router's loss")),
    "own loss": (
        Scenario(ONE_AT_A_TIME, subclass=test_loss.shifting_advantages),
        {"skipping": "Shifting has its own _compute_loss, which trains on rows"}
        | dict.fromkeys(_WAITING, "its own _compute_loss"),
    ),
    "own step": (Scenario(ONE_AT_A_TIME, subclass=with_its_own_step), dict.fromkeys(_WAITING, "its own training_step")),
    "gradient hooks": (
        Scenario(ONE_AT_A_TIME, customise=clip_each_backward_pass),
        dict.fromkeys(_WAITING, "have hooks"),
    ),
    "own backward": (
        Scenario(ONE_AT_A_TIME, customise=halve_after_each_backward_pass),
        dict.fromkeys(_WAITING, "backward was replaced"),
    ),
    "own loop": (
        Scenario(ONE_AT_A_TIME, subclass=with_its_own_loop),
        dict.fromkeys(_WAITING, "its own _inner_training_loop"),
    ),
    "one row has no company": (Scenario(ONE_AT_A_TIME | {"loss_type": "bnpo", "top_entropy_quantile": 0.5}), {}),
}


@pytest.mark.parametrize(("scenario", "reasons"), STEPPING_ASIDE.values(), ids=STEPPING_ASIDE)
def test_a_feature_that_would_not_be_exact_steps_aside_alone(train_both, scenario, reasons):
    patched, stock = train_both(NEW, scenario)
    assert_parity(patched, stock, on=FEATURES - reasons.keys())
    for name, reason in reasons.items():
        assert reason in patched.status.features[name].reason


def add_row_fields(trainer):
    """Extra fields of each kind, which the loss must find beside their rows."""
    generate = trainer._generate_and_score_completions

    def generate_more(batch):
        scored = generate(batch)
        first = scored["completion_ids"][:, 0]
        return scored | {"as_list": first.tolist(), "as_cube": first.view(-1, 1, 1).repeat(1, 2, 3), "nothing": None}

    def check_inputs(*ignored):
        if (call := trainer._patcher_state.loss_call) and training.is_training(trainer.model):
            inputs = call.inputs
            assert inputs["as_list"] == inputs["as_cube"][:, 1, 2].tolist() == inputs["completion_ids"][:, 0].tolist()
            assert len({tuple(prompt) for prompt in inputs["prompt_ids"].tolist()}) == 1

    trainer._generate_and_score_completions = generate_more
    trainer.model.get_input_embeddings().register_forward_pre_hook(check_inputs)


@pytest.mark.usefixtures("trusted")
def test_a_group_sits_in_one_micro_batch_and_every_field_follows_its_row(workers, release):
    scenario = Scenario({"gradient_accumulation_steps": 4}, customise=add_row_fields)
    assert "batching" in active_features(workers(release, True)(training.train, scenario, flags=NO_MERGING))
