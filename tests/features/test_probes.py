"""A probe has to see the model as it will be: once it has trained, and in its backward pass."""

import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from tests.features.test_faults import lose_the_prompts_gradient
from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support import training
from tests.support.comparing import active_features, assert_same_update
from tests.support.training import Scenario
from tests.support.worker import NEW, OLD

# Without padding on the left, which leaks into a layer that mixes tokens under stock TRL.
EVEN = {"prompt_lengths": (8, 8)}


class Branch(nn.Module):
    """An adapter beside a layer's MLP. It starts at zero, and feeds on `reads(states)`."""

    def __init__(self, mlp, reads):
        super().__init__()
        self.mlp, self.reads, self.weight = mlp, reads, nn.Parameter(torch.zeros(32, 32))
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, states):
        return self.mlp(states) + self.reads(self, states) @ self.weight.to(states.dtype)


def with_branch(reads, model):
    model.model.layers[1].mlp = Branch(model.model.layers[1].mlp, reads)
    return model


def the_token_before(branch, states):
    return nn.functional.pad(states, (0, 0, 1, -1))


def the_token_after(branch, states):
    return nn.functional.pad(states, (0, 0, -1, 1))


def the_batchs_mean(branch, states):
    return states.mean((0, 1)).expand_as(states)


def the_batchs_mean_detached(branch, states):
    return the_batchs_mean(branch, states).detach()


def the_rows_mean(branch, states):
    return states.mean(1, keepdim=True).expand_as(states)


def the_batchs_mean_in_training(branch, states):
    return the_batchs_mean(branch, states) if branch.training else states


def a_running_mean(branch, states):
    if branch.training:
        branch.mean.lerp_(states.detach().mean((0, 1)), 0.1)
    return states - branch.mean.clone()


class _MixesBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean((0, 1))


def a_gradient_that_is_centred(branch, states):
    return _MixesBackward.apply(states)


def its_own_token(branch, states):
    return states.tanh()


def a_coin_for_each_call(branch, states):
    return states * (torch.rand(()) < 0.5) if branch.training else states


def a_coin_for_each_row(branch, states):
    return states * (torch.rand(len(states), 1, 1, device=states.device) < 0.5) if branch.training else states


def dropout_on_a_weight(branch, states):
    return states @ nn.functional.dropout(torch.eye(32, device=states.device), 0.3, branch.training)


def a_coin_that_never_falls(branch, states):
    return states * 0 if torch.rand(()) < 0.0 else states


def pythons_coin(branch, states):
    return states * (random.random() < 0.5)


def numpys_coin(branch, states):
    return states * (np.random.rand() < 0.5)


def a_sample_for_each_token(branch, states):
    return states + torch.randn_like(states) * branch.training


BRANCHES = {
    its_own_token: (FEATURES, ""),
    the_token_before: (FEATURES, ""),
    the_token_after: (set(), "padded row"),
    the_rows_mean: (set(), "padded row"),
    the_batchs_mean: (set(), "mixes the rows of a batch"),
    the_batchs_mean_detached: (set(), "padded row another gradient"),
    the_batchs_mean_in_training: (set(), "mixes the rows of a batch"),
    a_gradient_that_is_centred: (set(), "mixes the rows of a batch"),
    a_running_mean: (set(), "Branch updates a buffer in each call"),
    a_coin_for_each_call: (set(), "Branch draws noise once for each call or row"),
    a_coin_for_each_row: (set(), "Branch draws noise once for each call or row"),
    dropout_on_a_weight: (set(), "Branch draws noise once for each call or row"),
    pythons_coin: (set(), "with Python or NumPy"),
    numpys_coin: (set(), "with Python or NumPy"),
    a_sample_for_each_token: (set(), "Branch samples noise that is not dropout"),
}


def _branched(reads, config=None, **others):
    return Scenario({"max_steps": 3} | (config or {}), adapt=functools.partial(with_branch, reads), **EVEN | others)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{}, {"num_iterations": 2} | REENTRANT], ids=["plain", "scored without a gradient first"]
)
@pytest.mark.parametrize("reads", BRANCHES, ids=lambda reads: reads.__name__)
@pytest.mark.usefixtures("trusted")
def test_a_part_that_starts_at_zero_is_seen_for_what_it_will_do(train_both, reads, config):
    on, reason = BRANCHES[reads]
    patched, stock = train_both(NEW, _branched(reads, config))
    assert stock.update["model.layers.1.mlp.weight"].any()
    assert_parity(patched, stock, on=on)
    assert reason in patched.status.features["packing"].reason


@pytest.mark.parametrize("reads", [the_token_before, the_batchs_mean, a_gradient_that_is_centred])
@pytest.mark.usefixtures("trusted")
def test_and_in_half_precision_too(workers, reads):
    patched = workers(NEW, True)(training.train, _branched(reads, dtype="bfloat16"))
    assert active_features(patched) & FEATURES == BRANCHES[reads][0]


@pytest.mark.usefixtures("trusted")
def test_a_draw_that_decides_nothing_costs_no_feature(train_both):
    patched, stock = train_both(NEW, _branched(a_coin_that_never_falls, {"max_steps": 1}))
    assert active_features(patched) >= FEATURES
    assert "dropout" not in patched.status.features["sharing"].reason
    assert_same_update(dataclasses.replace(patched, random_state=stock.random_state), stock)


def train_with_a_lost_gradient(scenario):
    with lose_the_prompts_gradient(even_in_probes=True):
        return training.train(scenario)


@pytest.mark.parametrize("checkpoints", [{}, REENTRANT, NON_REENTRANT], ids=["plain", "reentrant", "non-reentrant"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_values_with_a_wrong_gradient_are_refused(workers, release, checkpoints, dtype):
    run = workers(release, True)(train_with_a_lost_gradient, Scenario(checkpoints, dtype=dtype))
    assert "sharing" not in active_features(run)
    assert "another gradient" in run.status.features["sharing"].reason + run.status.features["packing"].reason


def train_with_a_fault_in_the_recomputation(scenario):
    """Reentrant checkpoints run a layer without a graph first, so what it hands on by a side door has none."""
    from replacements._layouts import attention

    right, first_passes = attention._over_the_tree, set()

    def forgetful(mask, layer, query, key, value, options):
        if not torch.is_grad_enabled():
            first_passes.add((mask, layer))
        elif (mask, layer) in first_passes:
            key, value = key.detach(), value.detach()
        return right(mask, layer, query, key, value, options)

    with mock.patch.object(attention, "_over_the_tree", forgetful):
        return training.train(scenario)


@pytest.mark.parametrize(("checkpoints", "route"), [(REENTRANT, "distinct tokens"), (NON_REENTRANT, "prefix tree")])
def test_gradients_are_compared_under_the_users_own_checkpoints(workers, checkpoints, route):
    scenario = Scenario(checkpoints | {"num_iterations": 2}, lora={})
    patched = workers(NEW, True)(train_with_a_fault_in_the_recomputation, scenario)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert patched.status.features["sharing"].reason == f"route: {route}"


_SHARED_KEYS = {"vocab_size_per_layer_input": 131, "hidden_size_per_layer_input": 4, "head_dim": 8, "laurel_rank": 2}
_SHARED_KEYS |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize("checkpoints", [REENTRANT, NON_REENTRANT], ids=["reentrant", "non-reentrant"])
def test_layers_that_reuse_earlier_keys_get_stocks_gradient(train_both, checkpoints):
    lora = {"target_modules": ["q_proj", "k_proj", "v_proj"]}
    assert_parity(*train_both(NEW, Scenario(ONE_AT_A_TIME | checkpoints, "gemma3n_text", _SHARED_KEYS, lora, **EVEN)))


def sets_itself_up_when_it_first_trains(branch, states):
    if branch.training and not hasattr(branch, "is_ready"):
        branch.register_buffer("gain", torch.full((32,), 2.0, device=states.device))
        branch.is_ready = True
    return states * branch.gain if branch.training else states


@pytest.mark.usefixtures("trusted")
def test_a_probe_leaves_no_module_half_set_up(train_both):
    assert_parity(*train_both(NEW, _branched(sets_itself_up_when_it_first_trains)))


def train_with_another_default_dtype(scenario):
    scenario.customise = lambda trainer: torch.set_default_dtype(torch.float64)
    try:
        return training.train(scenario)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_default_dtype_is_nothing_to_the_probes(workers):
    assert active_features(workers(NEW, True)(train_with_another_default_dtype, Scenario())) >= FEATURES


def train_with_a_probe_out_of_memory(scenario, failing):
    from replacements._probes import harness

    forked, calls = harness.forked_random_streams, []

    def short_of_memory(device):
        calls.append(device)
        if len(calls) == failing:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)")
        return forked(device)

    with mock.patch.object(harness, "forked_random_streams", short_of_memory):
        run = training.train(scenario)
    assert len(calls) > failing
    return run


@pytest.mark.parametrize("failing", range(1, 6))
def test_running_out_of_memory_in_a_probe_is_neither_a_verdict_nor_the_end_of_the_run(workers, failing):
    scenario = Scenario({"max_steps": 3})
    patched = workers(NEW, True)(train_with_a_probe_out_of_memory, scenario, failing)
    assert active_features(patched) >= FEATURES | {"head"}
    assert_same_update(patched, workers(NEW, False)(training.train, scenario))


@pytest.mark.slow
@pytest.mark.usefixtures("trusted")
def test_the_probes_gradients_reach_no_parameter_and_no_hook(workers):
    assert workers(OLD, True)(traces_of_the_probes) == ([], [])


def traces_of_the_probes():
    import patcher
    from tests.support.batches import padded

    trainer, hooked = training.build_trainer(Scenario(REENTRANT, lora={})), []
    model = trainer.model.train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    trained = [each for each in model.parameters() if each.requires_grad]
    for parameter in trained:
        parameter.register_hook(hooked.append)
    with torch.autograd.set_detect_anomaly(True):
        trainer._get_per_token_logps_and_entropies(model, *padded())
    assert patcher.status().features["sharing"].active
    assert all(each.requires_grad for each in trained)
    return hooked, [each.grad for each in trained if each.grad is not None]
