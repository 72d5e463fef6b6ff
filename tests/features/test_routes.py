"""Hybrids, sparse attention and reused keys: stock's update on each route, and what keeps a model off a wrong one."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from benchmarks.operators import Operators
from tests.features.test_dropout import distance_in_standard_errors, draws
from tests.features.test_faults import with_fault
from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support import training
from tests.support.comparing import active_features, relative_error
from tests.support.models import with_lora
from tests.support.training import Scenario
from tests.support.worker import NEW, OLD
from tests.sweep.shrinking import shrunken_model

ROUTES = {
    "qwen3_5_text": "forked state",
    "lfm2": "forked state",
    "falcon_h1": "forked state",
    "nemotron_h": "forked state",
    "falcon_mamba": "unpacked mixers",
    "gemma3n_text": "prefix tree",
    "gemma4_text": "prefix tree",
    "qwen4_text": "distinct tokens",
    "deepseek_v32": "distinct tokens",
}
_SMALL_STEPS = {"learning_rate": 0.002}  # Recurrences magnify the first step's rounding in the second.
_PROJECTIONS = r".*\.(q|k|v|in|q_b)_proj(_qkv)?"


def _built(family, lora, change, settings, ignored):
    model = shrunken_model(family, **settings)
    if change:
        change(model)
    return model if lora is None else with_lora(model, **{"target_modules": _PROJECTIONS} | lora)


def on(family, config=None, *, lora=None, change=None, model=None, **others):
    """Prompts are long beside completions, so that forking pays."""
    adapt = functools.partial(_built, family, lora, change, model or {})
    lengths = {"prompt_lengths": (14, 30), "completion_lengths": (1, 8)}
    return Scenario(_SMALL_STEPS | (config or {}), adapt=adapt, **lengths | others)


def route(run):
    return run.status.features["sharing"].reason.removeprefix("route: ").partition(";")[0]


@pytest.mark.parametrize("family", ROUTES)
def test_a_family_shares_skips_and_merges_with_stocks_update(train_both, family):
    patched, stock = train_both(NEW, on(family, NON_REENTRANT | {"router_aux_loss_coef": 0.0}))
    assert_parity(patched, stock)
    assert route(patched) == ROUTES[family]
    assert patched.logs[0]["patcher/tokens_saved"] > 0.5
    assert any(log.get("patcher/backward_passes_saved") for log in patched.logs)


_SETUPS = {
    "reentrant checkpoints": ({"config": REENTRANT | ONE_AT_A_TIME, "lora": {}}, FEATURES),
    "a reference and an old policy": (
        {"config": {"beta": 0.1, "num_iterations": 2}, "lora": {}},
        FEATURES - {"skipping"},
    ),
    "padded to a multiple": ({"config": {"pad_to_multiple_of": 16}, "lora": {}}, FEATURES),
    "a common start": ({"system_prompt": 9, "prompt_lengths": (1, 9)}, FEATURES),
    "prompts of one token": ({"prompt_lengths": (1, 1), "evaluate": True}, FEATURES),
    "tools and masked rows": ({"config": {"mask_truncated_completions": True}, "source": "tools"}, FEATURES),
}


@pytest.mark.parametrize("setup", _SETUPS)
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_mamba", "deepseek_v32"])
def test_each_route_holds_in_other_set_ups(train_both, family, setup):
    settings, features = _SETUPS[setup]
    config = settings.get("config", {}) | {"router_aux_loss_coef": 0.0, "max_steps": 1}
    patched, stock = train_both(NEW, on(family, **settings | {"config": config}))
    assert_parity(patched, stock, on=features)
    assert route(patched) == ROUTES[family]


def test_a_hybrid_on_transformers_4_shares(train_both):
    layers = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
    # There, padding on the left leaks into the convolution under stock TRL.
    patched, stock = train_both(OLD, Scenario(NON_REENTRANT, family="lfm2", model=layers, prompt_lengths=(20, 20)))
    assert_parity(patched, stock)
    assert patched.logs[0]["patcher/tokens_saved"] > 0.5


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "deepseek_v32"])
def test_half_precision_takes_the_same_route_and_is_as_near_the_truth(train_both, workers, family):
    config = {"router_aux_loss_coef": 0.0, "max_steps": 1}
    patched, stock = train_both(NEW, on(family, config | {"bf16": True}))
    truth = workers(NEW, False)(training.train, on(family, config))
    assert route(patched) == ROUTES[family]
    assert relative_error(patched.update, truth.update) < 2 * relative_error(stock.update, truth.update)


def _share_of_flops(scenario):
    with Operators() as operators:
        training.train(scenario)
    return operators.flops


@pytest.mark.parametrize("family", ["lfm2", "falcon_mamba", "bloom"])
def test_the_saving_is_real(workers, family):
    scenario = on(family, {"num_generations": 8}, prompt_lengths=(120, 120), rewards="distinct")
    ours, theirs = (workers(NEW, patched)(_share_of_flops, scenario) for patched in (True, False))
    assert ours < {"lfm2": 0.4, "falcon_mamba": 0.7, "bloom": 0.7}[family] * theirs  # With the probes, at width 32.


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next", "granitemoehybrid", "qwen4_moe_text"])
@pytest.mark.parametrize("tokens", ["60", "4000"])
def test_a_routers_loss_counts_a_shared_prompt_for_each_row_of_each_micro_batch(train_both, family, tokens):
    patched, stock = train_both(NEW, _with_router_loss(family), PATCHER_MAX_TOKENS=tokens)
    assert_parity(patched, stock, on={"packing", "sharing", "merging"})
    assert stock.logs[0]["aux_loss"] > 0
    assert patched.logs[0]["patcher/tokens_saved"] > 0.2


def _with_router_loss(family):
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 1}
    return on(family, NON_REENTRANT | batches | {"router_aux_loss_coef": 2.0})


def _prompt_tuned(ignored):
    from peft import PromptTuningConfig, get_peft_model

    return get_peft_model(shrunken_model("qwen3_moe"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))


def test_a_routers_loss_over_a_learned_prompt_is_left_to_trl(train_both):
    patched, stock = train_both(NEW, Scenario({"router_aux_loss_coef": 2.0, "max_steps": 1}, adapt=_prompt_tuned))
    assert relative_error(patched.update, stock.update) < 1e-4
    assert patched.status.features["head"].reason == "the router's loss counts prompt learning's own tokens"


def count_a_prompt_once():
    import numpy as np

    from replacements._scoring import execute

    right = execute.router_losses
    return mock.patch.object(execute, "router_losses", lambda *given: right(*given[:2], list(map(np.unique, given[2]))))


def test_a_router_loss_that_counts_a_prompt_once_would_show(workers):
    scenario = _with_router_loss("qwen3_moe")
    faulty = workers(NEW, True)(with_fault, count_a_prompt_once, training.train, scenario)
    assert relative_error(faulty.update, workers(NEW, False)(training.train, scenario).update) > 1e-2


def give_every_row_the_first_prompts_state():
    from replacements._layouts.fork import _States

    copied = _States.copied
    return mock.patch.object(_States, "copied", lambda it, owners: copied(it, lambda s: owners(s[:1].expand_as(s))))


def lose_the_states_gradient():
    from replacements._layouts.fork import _States

    copied = _States.copied
    return mock.patch.object(_States, "copied", lambda it, owners: copied(it, lambda state: owners(state.detach())))


def let_state_run_on_into_the_next_row():
    from replacements._layouts.rows import Rows

    return mock.patch.object(Rows, "on_rows", lambda rows, forward: forward)


def serve_the_first_rows_tokens():
    from replacements._layouts.rows import Rows

    right = Rows.from_tree

    def wrong(rows, values):
        spread = right(rows, values)
        return spread if spread is values else spread[:1].expand_as(spread).contiguous()

    return mock.patch.object(Rows, "from_tree", wrong)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("plant", "left"),
    [
        (give_every_row_the_first_prompts_state, "unpacked mixers"),
        (lose_the_states_gradient, "unpacked mixers"),
        (let_state_run_on_into_the_next_row, "distinct tokens"),
        (serve_the_first_rows_tokens, "needs the feature packing"),
    ],
)
def test_the_probes_catch_state_that_leaks_between_rows_and_take_the_next_route(workers, family, plant, left):
    scenario = on(family, {"max_steps": 1})
    faulty = workers(NEW, True)(with_fault, plant, training.train, scenario)
    assert route(faulty) == left
    assert relative_error(faulty.update, workers(NEW, False)(training.train, scenario).update) < 1e-4


class _FusedKernel(torch.autograd.Function):
    """As a mixer package's, which transformers uses only without a cache."""

    @staticmethod
    def forward(ctx, states):
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _with_fused_kernel(model):
    def forward(own, *args, **kwargs):
        has_cache = any(hasattr(each, "update_conv_state") for each in kwargs.values())
        return own(*args, **kwargs) if has_cache else _FusedKernel.apply(own(*args, **kwargs))

    for layer in model.model.layers[::2]:
        layer.conv.forward = functools.partial(forward, layer.conv.forward)


@pytest.mark.usefixtures("trusted")
def test_a_mixer_keeps_a_kernel_that_forking_would_cost_it(train_both):
    patched, stock = train_both(NEW, on("lfm2", change=_with_fused_kernel))
    assert_parity(patched, stock)
    assert route(patched) == "unpacked mixers"


@pytest.mark.parametrize(("family", "expected"), [("lfm2", "unpacked mixers"), ("bloom", "distinct tokens")])
def test_under_an_adapters_dropout_the_mean_gradient_is_stocks(train_both, family, expected):
    config = {"per_device_train_batch_size": 2, "max_steps": 40, "learning_rate": 0.0, "logging_strategy": "no"}
    lora = {"lora_dropout": 0.3, "lora_alpha": 8, "target_modules": "all-linear"}
    depth = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]} if family == "lfm2" else {"n_layer": 2}
    scenario = on(family, config | REENTRANT, lora=lora, model=depth, prompts=1, rewards="distinct")
    patched, stock = train_both(NEW, dataclasses.replace(scenario, prompt_lengths=(8, 8), completion_lengths=(2, 3)))
    assert active_features(patched) >= FEATURES
    assert route(patched) == expected
    assert distance_in_standard_errors(draws(patched), draws(stock)) < 2


def test_only_a_model_with_the_released_structure_reuses_keys(workers):
    assert workers(NEW, False)(_layers_without_keys, "gemma4_text") == 2


def _layers_without_keys(family):
    return sum(layer.self_attn.is_kv_shared_layer for layer in shrunken_model(family).model.layers)


def test_a_table_of_positions_is_not_taken_for_a_tree_of_the_same_length():
    from replacements._layouts.prefix_tree import PrefixTree
    from replacements._layouts.rows import Rows

    rows = Rows(PrefixTree([(1, 2, 3), (1, 2, 4)], share=True), torch.device("cpu"), width=4)
    noisy, rotary = torch.arange(8.0).view(2, 4, 1), torch.arange(4.0).view(1, 4, 1)
    states, table = rows.with_equal_copies(lambda *given: given)(noisy, rotary)
    assert states[:, :3].flatten().tolist() == [0, 1, 2, 0, 1, 6]
    assert torch.equal(table, rotary)


def test_a_tokens_cost_leaves_out_idle_experts_and_embeddings():
    from replacements._model.costs import _active_parameters

    model = shrunken_model("qwen3_moe")  # In each of 4 layers, 2 of 4 experts are idle.
    unused = model.get_input_embeddings().weight.numel() + 4 * 2 * (3 * 32 * 48)
    assert _active_parameters(model, model.config) == model.num_parameters() - unused
