"""A subclass's own loss runs once, in its own micro-step. On the user's word it is merged."""

import contextlib
import functools
import gc
import random
import re
import traceback
import types
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.matrix.cases import EVERYTHING, score_once_more
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario
from tests.support.worker import TRUSTED

ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
PADDING, MERGING = {"packing", "sharing"}, {"batching", "merging"}


def with_loss(loss, base):
    class Own(base):
        def _compute_loss(self, model, inputs):
            logprobs, mask = score_once_more(self, model, inputs), inputs["completion_mask"]
            return loss(self, logprobs, mask, inputs["advantages"][:, None]) / 8

    return Own


def own(loss, config=None, **others):
    return Scenario(config or {}, subclass=functools.partial(with_loss, loss), **others)


def reinforce(trainer, logprobs, mask, advantages):
    return -(logprobs * mask * advantages).sum() / mask.sum()


def unmasked(trainer, logprobs, mask, advantages):
    return -(logprobs * advantages).mean()


def weighted_by_padding(trainer, logprobs, mask, advantages):
    return reinforce(trainer, logprobs, mask, advantages) * logprobs.detach().mean() / 8


def only_the_gradient_reads_padding(trainer, logprobs, mask, advantages):
    return reinforce(trainer, logprobs - logprobs.detach(), mask, advantages) * logprobs.detach().mean() / 8


def logging_padding(trainer, logprobs, mask, advantages):
    trainer._metrics["train"]["unmasked"].append(logprobs.mean().item())
    return reinforce(trainer, logprobs, mask, advantages)


def imitating(trainer, logprobs, mask, advantages):
    return reinforce(trainer, logprobs, mask, advantages + 0.3)


def from_the_second_step(loss, trainer, *others):
    return (loss if trainer.state.global_step else reinforce)(trainer, *others)


def with_a_running_baseline(trainer, logprobs, mask, advantages):
    """State of many kinds, and random draws. Running it twice would show."""
    trainer.calls += 1
    trainer.seen.append(float(advantages.abs().sum()))
    trainer.average.lerp_(advantages.abs().mean(), 0.5)
    trainer.schedule.advance()
    trainer.array += trainer.rng.random() / 4
    baseline = 0.1 * trainer.calls + 0.05 * len(trainer.seen) + trainer.average + trainer.schedule.value
    return unmasked(trainer, logprobs, mask, advantages - baseline - trainer.array.item() - torch.rand(()))


class Schedule:
    value = 0.0

    def advance(self):
        self.value += 0.1


def add_state(trainer):
    trainer.calls, trainer.seen, trainer.average, trainer.schedule = 0, [], torch.zeros(()), Schedule()
    trainer.array, trainer.rng = np.zeros(1), random.Random(0)


def masking_in_place(trainer, logprobs, mask, advantages):
    logprobs = logprobs.mul_(mask)
    return -(logprobs * advantages).sum() / mask.sum()


def with_its_own_backward_pass(trainer, logprobs, mask, advantages):
    (0.1 * imitating(trainer, logprobs, mask, advantages)).backward(retain_graph=True)
    return reinforce(trainer, logprobs, mask, advantages)


def with_weight_decay(trainer, logprobs, mask, advantages):
    return reinforce(trainer, logprobs, mask, advantages) + trainer.model.model.norm.weight.square().mean()


def calling_the_model(trainer, logprobs, mask, advantages):
    logits = trainer.model(input_ids=torch.tensor([[5, 6, 7]], device=logprobs.device)).logits
    return reinforce(trainer, logprobs, mask, advantages) + 0.01 * logits.square().mean()


def mixing_in_examples(trainer, logprobs, mask, advantages):
    """An iterator cannot be put back, so this must never run twice."""
    ids = next(trainer.examples).to(logprobs.device)
    return imitating(trainer, logprobs, mask, advantages) + 0.1 * trainer.model(input_ids=ids, labels=ids).loss


def add_examples(trainer):
    trainer.examples = iter(torch.arange(3, 51).view(-1, 1, 6))


def with_a_moving_teacher(trainer, logprobs, mask, advantages):
    with torch.no_grad():
        trainer.teacher.lerp_(trainer.model.model.norm.weight, 0.3)
        gradients = [each.grad.norm().item() for each in trainer.model.parameters() if each.grad is not None]
    trainer._metrics["train"]["so far"].append(sum(gradients))
    return reinforce(trainer, logprobs, mask, advantages) * trainer.teacher.mean().item()


def add_a_teacher(trainer):
    trainer.teacher = torch.nn.Parameter(torch.zeros_like(trainer.model.model.norm.weight))


def beside_the_base_model(trainer, logprobs, mask, advantages):
    with torch.no_grad(), trainer.model.disable_adapter():
        scale = trainer.model(input_ids=torch.tensor([[5, 6, 7]], device=logprobs.device)).logits.std()
    return reinforce(trainer, logprobs, mask, advantages) * scale


def freezing_in_turn(trainer, logprobs, mask, advantages):
    weight = trainer.model.model.layers[0].mlp.up_proj.weight
    weight.requires_grad = trainer._step % 4 != 0
    return reinforce(trainer, logprobs, mask, advantages)


def above_a_quantile(trainer, logprobs, mask, advantages):
    return reinforce(trainer, logprobs, mask, advantages * (logprobs > logprobs.detach().quantile(0.2)))


def logging_a_gradient(trainer, logprobs, mask, advantages):
    loss = reinforce(trainer, logprobs, mask, advantages)
    (gradient,) = torch.autograd.grad(loss, logprobs, retain_graph=True)
    trainer._metrics["train"]["gradient"].append(gradient.norm().item())
    return loss


def compiled(trainer, *others):
    return torch.compile(reinforce, backend="aot_eager")(None, *others)


def checkpointed(trainer, *others):
    return checkpoint(imitating, None, *others, use_reentrant=True)


def through_numpy(trainer, logprobs, mask, advantages):
    threshold = float(np.quantile(logprobs.detach().cpu().numpy(), 0.3))
    return reinforce(trainer, logprobs, mask, advantages * (logprobs > threshold))


def weighted_by_its_gradient(trainer, logprobs, mask, advantages):
    loss = imitating(trainer, logprobs, mask, advantages)
    (gradient,) = torch.autograd.grad(loss, trainer.model.model.norm.weight, retain_graph=True)
    return reinforce(trainer, logprobs, mask, advantages) * gradient.norm()


def hooking_and_freezing_after_scoring(trainer, logprobs, mask, advantages):
    mlp = trainer.model.model.layers[0].mlp
    if not mlp.up_proj.weight._backward_hooks:
        mlp.up_proj.weight.register_hook(lambda gradient: gradient / 2)
    mlp.down_proj.weight.requires_grad_(trainer._step % 2 == 0)
    return imitating(trainer, logprobs, mask, advantages)


def with_trls_decorator(base):
    from trl.extras.profiling import profiling_decorator

    class Own(base):
        @profiling_decorator
        def _compute_loss(self, model, inputs):
            model.model.norm.weight.data *= 0.95
            return super()._compute_loss(model, inputs)

    return Own


_REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
# With whether it trains on idle rows.
LOSSES = {
    "masked": (own(reinforce), False),
    "decorated as TRL's is": (Scenario(subclass=with_trls_decorator), False),
    "hooks and freezes after scoring": (own(hooking_and_freezing_after_scoring, prompts=2), True),
    "in place": (own(masking_in_place), False),
    "weight decay": (own(with_weight_decay), False),
    "unmasked": (own(unmasked), False),
    "a detached weight": (own(weighted_by_padding), False),
    "a value of zero": (own(only_the_gradient_reads_padding), False),
    "an unmasked metric": (own(logging_padding), False),
    "NumPy, later": (own(functools.partial(from_the_second_step, through_numpy)), False),
    "idle rows": (own(imitating), True),
    "only idle rows": (own(imitating, rewards="equal"), True),
    "idle rows later": (own(functools.partial(from_the_second_step, imitating), prompts=2), True),
    "idle rows, reentrant checkpoints": (own(imitating, _REENTRANT, lora={}), True),
    "state": (own(with_a_running_baseline, customise=add_state), True),
    "own backward": (own(with_its_own_backward_pass), True),
    "a gradient of its own": (own(weighted_by_its_gradient), True),
    "a quantile": (own(above_a_quantile), False),
    "a logged gradient": (own(logging_a_gradient), False),
    "compiled": (own(compiled), False),
    "a reentrant checkpoint": (own(checkpointed, prompts=2), True),
    "weights and gradients": (own(with_a_moving_teacher, customise=add_a_teacher), False),
    "a disabled adapter": (own(beside_the_base_model, lora={}), False),
    "a frozen weight": (own(freezing_in_turn, ONE_ROW, rewards="distinct"), False),
    "an iterator": (own(mixing_in_examples, customise=add_examples), True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_by_default_any_loss_makes_stocks_update(train_both, release, name):
    scenario, trains_idle_rows = LOSSES[name]
    patched, stock = train_both(release, scenario)
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    without_a_word = MERGING | (PADDING if release == OLD else set())
    assert active_features(patched) == EVERYTHING - without_a_word - ({"skipping"} if trains_idle_rows else set())
    for feature in without_a_word - {"sharing"}:
        assert re.match(
            "Own has its own _compute_loss. .*PATCHER_TRUST_HOOKS=1", patched.status.features[feature].reason
        )


def test_idle_rows_get_no_backward_pass_until_a_gradient_reaches_them(workers):
    def backward_tokens(patched, loss):
        return workers(NEW, patched)(tokens_in_backward_passes, own(loss, rewards="equal"))

    assert backward_tokens(True, reinforce) < 0.1 * backward_tokens(False, reinforce) < backward_tokens(True, imitating)


def saved_activations_after_training():
    saved = []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.append(weakref.ref(self))

    def keeping_the_loss(trainer, *others):
        losses.append(reinforce(trainer, *others))
        return losses[-1]

    losses = []
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda it: it.tensor):
        run = training.train(own(keeping_the_loss, rewards="equal"))
    gc.collect()
    return run.logs[0]["patcher/backward_passes_saved"], sum(each() is not None for each in saved)


def test_a_loss_that_is_kept_does_not_keep_the_idle_rows_activations(workers):
    assert workers(NEW, True)(saved_activations_after_training) == (1, 0)


def in_a_probe():
    return any(frame.name == "run_trial" for frame in traceback.extract_stack())


def tokens_in_backward_passes(scenario):
    tokens, backward = [], torch.ops.aten.embedding_dense_backward.default

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tokens.extend([args[1].numel()] if function is backward and not in_a_probe() else [])
            return function(*args, **kwargs or {})

    with Count():
        training.train(scenario)
    return sum(tokens)


def halving_in_place(trainer, logprobs, mask, advantages):
    advantages *= 0.5
    return reinforce(trainer, logprobs, mask, advantages)


def dropping_rows(trainer, logprobs, mask, advantages):
    advantages *= 0.5
    kept = (torch.rand(len(advantages), 1) < 0.7).to(mask.device) * (random.random() + np.random.rand())
    return reinforce(trainer, logprobs, mask, advantages * kept)


def clipping_later(trainer, logprobs, mask, advantages):
    if trainer.state.global_step and trainer.accelerator.sync_gradients:
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.05)
    return dropping_rows(trainer, logprobs, mask, advantages)


VOUCHED_FOR = {
    "masked": (own(reinforce), set()),
    "scores in place": (own(masking_in_place), set()),
    "advantages in place, twice": (own(halving_in_place, {"num_iterations": 2}), set()),
    "a disabled adapter": (own(beside_the_base_model, lora={}), set()),
    "idle rows": (own(imitating), {"skipping"}),
    "own backward": (own(with_its_own_backward_pass), {"skipping", "merging"}),
    "own model call": (own(calling_the_model), {"merging"}),
    "gradients, later": (own(clipping_later), {"merging"}),
}


@pytest.mark.parametrize("name", VOUCHED_FOR)
def test_on_the_users_word_a_loss_is_merged_and_the_cheap_checks_stay(train_both, release, name):
    scenario, lost = VOUCHED_FOR[name]
    patched, stock = train_both(release, scenario, **TRUSTED)
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert active_features(patched) == EVERYTHING - {"batching"} - lost
    assert all("Own has its own _compute_loss, which" in patched.status.features[it].reason for it in lost)


def train_and_run_out_of_memory_once(scenario):
    backward, errors = torch.autograd.backward, [torch.OutOfMemoryError("CUDA out of memory")]

    def failing(loss, *args, **kwargs):
        if errors and loss.ndim == 0:  # Not a probe's.
            raise errors.pop()
        return backward(loss, *args, **kwargs)

    with mock.patch("torch.autograd.backward", failing):
        return training.train(scenario)


def test_a_step_that_is_redone_gets_its_random_streams_and_batches_back(workers):
    patched = workers(NEW, True)(train_and_run_out_of_memory_once, own(dropping_rows), flags=TRUSTED)
    assert "ran out of memory" in patched.warnings[0]
    assert_same_update(patched, workers(NEW, False)(training.train, own(dropping_rows)))


def with_a_likelihood_term(base):
    class Likely(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            return loss - 0.01 * (score_once_more(self, model, inputs) * inputs["completion_mask"]).sum()

    return Likely


@pytest.mark.parametrize("kind", ["logging", "a likelihood term", "a second call"])
def test_on_the_users_word_a_batch_of_one_runs_under_half_of_the_tokens(train_both, release, kind):
    subclass = {"logging": logging_elsewhere, "a second call": with_a_likelihood_term}.get(kind)
    scenario = own(imitating, ONE_ROW | {"num_generations": 8}, prompt_lengths=(65, 65), rewards="distinct")
    patched, stock = train_both(release, replace(scenario, subclass=subclass or scenario.subclass), **TRUSTED)
    assert_same_update(patched, stock)
    assert patched.tokens <= 0.45 * stock.tokens
    assert len(patched.calls) == (4 if kind == "a second call" else 2)


_calls = []


def logging_elsewhere(base):
    class Logging(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            _calls.append((self._step, inputs["completion_ids"].tolist(), loss.item()))
            return loss

    return Logging


def train_and_list_calls(scenario):
    _calls.clear()
    return training.train(scenario), list(_calls)


@pytest.mark.parametrize("flags", [{}, TRUSTED], ids=["by default", "on the user's word"])
def test_a_loss_runs_once_on_each_of_trls_own_micro_batches(workers, release, flags):
    scenario, flags = Scenario(ONE_ROW, subclass=logging_elsewhere), flags | {"PATCHER_MAX_TOKENS": "40"}
    (patched, calls), (stock, stock_calls) = (
        workers(release, each)(train_and_list_calls, scenario, flags=flags) for each in (True, False)
    )
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert [call[:2] for call in calls] == [call[:2] for call in stock_calls]
    assert [call[2] for call in calls] == pytest.approx([call[2] for call in stock_calls], abs=1e-5)


def reading_the_old_policys_padding(base):
    class Shaping(base):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": batch["advantages"] * batch["old_per_token_logps"].mean(1) / 5}

    return Shaping


@pytest.mark.slow
def test_other_code_that_is_handed_scores_gets_padding_scored_and_training_still_packs(train_both):
    config = {"num_iterations": 2, "temperature": 0.1, "learning_rate": 1e-5}  # Padding then scores below -88.
    patched, stock = train_both(OLD, Scenario(config, subclass=reading_the_old_policys_padding))
    assert_same_update(patched, stock, 1e-3)
    assert active_features(patched) == EVERYTHING
    assert "the scores are handed to _generate_and_score_completions" in patched.status.features["packing"].reason


def from_the_logits(base):
    class Direct(base):
        def _compute_loss(self, model, inputs):
            return model(input_ids=inputs["completion_ids"]).logits.square().mean() / 8

    return Direct


def test_a_loss_that_asks_for_no_scores_is_said_to_get_nothing(train_both):
    patched, stock = train_both(NEW, Scenario(subclass=from_the_logits))
    assert_same_update(patched, stock)
    assert (active_features(patched), patched.tokens) == (set(), stock.tokens)
    assert patched.status.features["packing"].reason == "the loss does not ask TRL for its scores"


def counting_steps(base):
    class Counting(base):
        def training_step(self, *args):
            self.epsilon_low = self.epsilon_high = 0.002 * (1 + self._step % 4)
            return super().training_step(*args)

    return Counting


def add_a_context_manager(trainer):
    trainer.compute_loss_context_manager = contextlib.nullcontext


def add_a_callback(trainer):
    from transformers import TrainerCallback

    callback = TrainerCallback()
    callback.on_substep_end = types.MethodType(lambda *args, **kwargs: None, callback)
    trainer.add_callback(callback)


@pytest.mark.parametrize(
    "settings",
    [{"subclass": counting_steps}, {"customise": add_a_callback}, {"customise": add_a_context_manager}],
    ids=["step", "callback", "on the instance"],
)
def test_code_between_micro_steps_keeps_merging_on_the_users_word(train_both, settings):
    scenario = Scenario(ONE_ROW | {"num_iterations": 2}, **settings)
    doubted, _ = train_both(NEW, scenario)
    assert "PATCHER_TRUST_HOOKS=1" in doubted.status.features["merging"].reason
    trusted, stock = train_both(NEW, scenario, PATCHER_TRUST_HOOKS="1")
    assert_same_update(trusted, stock)
    assert_same_logs(trusted, stock)
    assert active_features(trusted) == EVERYTHING
    assert len(trusted.calls) < len(doubted.calls) / 2
