"""Compiled layers in whole training runs, against stock TRL. Each new kind of layer takes many seconds to compile."""

import contextlib
import dataclasses
import functools
from types import MethodType
from unittest import mock

import pytest
import torch

from tests.features.test_activations import Scenario, keep_products, stock_run  # noqa: F401
from tests.features.test_routes import on
from tests.features.test_training import FEATURES, assert_parity
from tests.generation.test_compiled import stopped_after, stopped_after_two_steps, with_hub_kernels
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.parity.test_half_precision import rounded_to
from tests.setups.test_training import train_on_four_bits
from tests.support import training
from tests.support.comparing import assert_same_update, relative_error
from tests.support.rungs import RUNGS, assert_on_rung, on_rung
from tests.support.stacks import NEW, OLD
from tests.support.training import is_training

# ruff: noqa: F811 (the fixture)
ALWAYS = {"PATCHER_COMPILE": "1"}
ALL = "2 layers and 2 MLPs compiled"
_ONE_STEP = {"max_steps": 1}


@dataclasses.dataclass
class Seen:
    compilations: int = 0
    passes: list = dataclasses.field(default_factory=list)
    """For each model call: whether it had a gradient, and how many compiled modules it ran."""


def train_watched(scenario, rung=None, afresh=False):
    from replacements._fusion.program import Program
    from replacements._model.compiling import kind_of
    from replacements._scoring import execute

    def building(*args, build=Program.__init__):
        seen.compilations += 1
        build(*args)

    def running(request, plan, *args, run=execute._run):
        before = plan.fused.calls if plan.fused else 0
        made = run(request, plan, *args)
        if is_training(request.inspected.model):
            seen.passes.append((plan.policy.gradient, plan.fused.calls - before if plan.fused else 0))
        return made

    seen = Seen()
    if afresh:
        kind_of.cache_clear()
    with (
        mock.patch.object(Program, "__init__", building),
        mock.patch.object(execute, "_run", running),
        on_rung(rung) if rung else contextlib.nullcontext(),
    ):
        return training.train(scenario), seen


def note(run):
    return run.status.features["fusion"].reason


def assert_fused(run, seen, words=ALL):
    assert run.status.features["fusion"].active, note(run)
    assert note(run) == words
    assert seen.passes
    assert all(count for _, count in seen.passes)


def test_one_compilation_serves_every_number_of_tokens_and_the_old_policy(workers):
    scenario = Scenario(NON_REENTRANT | {"max_steps": 4, "num_iterations": 2, "epsilon": 0.05}, lora={})
    patched, seen = workers(NEW, True)(train_watched, scenario, afresh=True, flags=ALWAYS)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert_fused(patched, seen)
    assert {gradient for gradient, _ in seen.passes} == {True, False}
    assert len(set(patched.calls)) > 2
    assert seen.compilations == 2  # The MLP, and the rest of a layer.


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("checkpoints", [NON_REENTRANT, REENTRANT], ids=["non-reentrant", "reentrant"])
def test_the_update_is_stocks_on_every_rung(workers, stock_run, checkpoints, rung):
    scenario = Scenario(checkpoints, lora={})
    patched, seen = workers(NEW, True)(train_watched, scenario, rung, flags=ALWAYS)
    assert_parity(patched, stock_run(NEW, scenario))
    assert_fused(patched, seen)
    assert_on_rung(patched, rung)


@pytest.mark.parametrize(("release", "rung"), [(OLD, "all kept"), ("0.17.0", "tiled")])
def test_older_releases_whose_checkpoints_are_around_the_layer(forks, release, rung):
    scenario = Scenario(REENTRANT | {"num_iterations": 2}, lora={})
    patched, seen = forks(release, True, train_watched, scenario, rung, flags=ALWAYS)
    assert_same_update(patched, forks(release, False, training.train, scenario))
    assert_fused(patched, seen)
    assert_on_rung(patched, rung)


@pytest.mark.parametrize("lora", [{}, None], ids=["adapters off", "a reference model"])
def test_the_reference_pass_is_compiled_too_and_evaluation_is_not(workers, lora):
    scenario = Scenario({"beta": 0.1}, lora=lora, evaluate=True)
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=ALWAYS)
    assert_parity(patched, workers(NEW, False)(training.train, scenario), on=FEATURES - {"skipping"})
    assert_fused(patched, seen)


def test_the_first_ratio_of_two_passes_is_exactly_one_in_bfloat16(workers):
    config = NON_REENTRANT | _ONE_STEP | {"num_iterations": 2, "epsilon": 1e-9, "gradient_accumulation_steps": 1}
    scenario = Scenario(config | {"per_device_train_batch_size": 8}, dtype="bfloat16", rewards="distinct")
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=ALWAYS | {"PATCHER_DISABLE": "native"})
    assert_fused(patched, seen)
    assert patched.logs[0]["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize(("dtype", "autocast", "rung"), [("bfloat16", False, "tiled"), ("float32", True, "all kept")])
def test_in_bfloat16_the_update_is_no_further_from_float64_than_stocks(workers, dtype, autocast, rung):
    same_weights = functools.partial(rounded_to, getattr(torch, dtype))
    config = NON_REENTRANT | _ONE_STEP | {"max_completion_length": 60}
    exact = Scenario(config, dtype="float64", completion_lengths=(30, 60), customise=same_weights)
    half = dataclasses.replace(exact, config=config | {"bf16": autocast}, dtype=dtype)
    patched, seen = workers(NEW, True)(train_watched, half, rung, flags=ALWAYS)
    stock, truth = (workers(NEW, False)(training.train, each) for each in (half, exact))
    assert_fused(patched, seen)
    ours, theirs = (relative_error(each.gradients[0], truth.gradients[0]) for each in (patched, stock))
    assert 0 < ours <= theirs


def test_a_recomputation_has_its_forward_passs_dropout_at_its_rate(workers):
    def gradient(rate, rung, **flags):
        scenario = Scenario(NON_REENTRANT | _ONE_STEP, lora={"lora_dropout": rate}, rewards="distinct")
        run, seen = workers(NEW, True)(train_watched, scenario, rung, flags=flags)
        if flags:
            assert_fused(run, seen)
        return run.gradients[0]

    kept, recomputed = (gradient(0.3, each, **ALWAYS) for each in ("all kept", "recomputed"))
    assert relative_error(recomputed, kept) < 1e-5
    without, eager = gradient(0.0, None), gradient(0.3, None)
    assert relative_error(kept, without) == pytest.approx(relative_error(eager, without), rel=0.3)


OTHER_MODELS = {
    "a hybrid": (on("lfm2", NON_REENTRANT | _ONE_STEP), "4 layers and 4 MLPs compiled"),
    "experts and their router's loss": (
        Scenario(_ONE_STEP | {"router_aux_loss_coef": 1.0}, "mixtral"),
        "2 layers and 0 MLPs compiled",
    ),
    "writes in place": (on("deepseek_v3", _ONE_STEP | {"router_aux_loss_coef": 0.0}), "4 layers and 1 MLPs compiled"),
    "padded rows": (Scenario(REENTRANT | _ONE_STEP, "mpt", prompt_lengths=(20, 30)), "0 layers and 2 MLPs compiled"),
}


@pytest.mark.parametrize(("scenario", "words"), OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_other_routes(workers, scenario, words):
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=ALWAYS)
    assert_same_update(patched, workers(NEW, False)(training.train, scenario))
    assert_fused(patched, seen, words)


def on_four_bits(scenario):
    from tests.cli.support import with_bitsandbytes

    with_bitsandbytes()
    return train_on_four_bits("float32", scenario)


def test_four_bit_weights_keep_their_own_kernel(forks):
    scenario = Scenario(NON_REENTRANT | _ONE_STEP)
    patched, stock = (forks(NEW, each, on_four_bits, scenario, flags=ALWAYS) for each in (True, False))
    assert_same_update(patched, stock)
    assert note(patched) == ALL


_LIGER = """
import torch
calls = []

class Kernel(torch.autograd.Function):
    '''Its backward pass is its own, and a tracer cannot see into it.'''
    forward = staticmethod(lambda ctx, states: calls.append(states.data_ptr()) or states.clone())
    backward = staticmethod(lambda ctx, gradient: 1.5 * gradient)

def norm(module, states):
    return Kernel.apply(type(module).forward(module, states))

def rotary(query, key, cos, sin):
    return Kernel.apply(query * cos.unsqueeze(1)), key * cos.unsqueeze(1)
"""


def train_with_liger(scenario):
    """As Liger patches a model: some modules' `forward`, and a function in the model's file."""
    from transformers.models.llama import modeling_llama

    liger = {"__name__": "liger_kernel.stand_in"}
    exec(_LIGER, liger)

    def patch(trainer):
        for layer in trainer.model.model.layers:
            layer.input_layernorm.forward = MethodType(liger["norm"], layer.input_layernorm)

    scenario = dataclasses.replace(scenario, customise=patch)
    modeling_llama.apply_rotary_pos_emb = liger["rotary"]
    return training.train(scenario)


def test_ligers_kernels_run_between_the_compiled_parts(forks):
    scenario = Scenario(NON_REENTRANT | _ONE_STEP, prompt_lengths=(5, 5))
    patched, stock = (forks(NEW, each, train_with_liger, scenario, flags=ALWAYS) for each in (True, False))
    assert_same_update(patched, stock)
    assert note(patched) == ALL


def with_kernels_from_the_hub(trainer):
    with_hub_kernels(trainer)
    for module in trainer.model.modules():
        for kernel in filter(
            lambda it: "_kernel_repo" in vars(it), [module, *vars(module).get("_kernel_funcs", {}).values()]
        ):
            own = kernel.forward.__func__
            files = own.__globals__ | {"__name__": "a_kernel", "__file__": "/a_kernel/build/torch213-cpu/__init__.py"}
            kernel.forward = MethodType(type(own)(own.__code__, files), kernel)


def test_a_layer_with_kernels_from_the_hub_is_compiled_from_its_own_code(workers):
    scenario = Scenario(_ONE_STEP, customise=with_kernels_from_the_hub)
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=ALWAYS)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert_fused(patched, seen)


def with_a_scale_for_each_step(trainer):
    from transformers import TrainerCallback

    class Anneal(TrainerCallback):
        def on_step_end(self, args, state, control, **ignored):
            trainer.model.base_model.model.model.layers[1].mlp.up_proj.scaling["default"] *= 0.5

    trainer.add_callback(Anneal())


def test_a_setting_that_changes_is_never_stale_and_is_not_compiled_for_ever(workers):
    scenario = Scenario({"max_steps": 5}, lora={}, customise=with_a_scale_for_each_step)
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=ALWAYS)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert seen.compilations <= 4
    assert "1 as they are, since what it computes keeps changing" in note(patched)


def train_with_a_wrong_kernel(scenario, fault):
    from replacements._model import inductor
    from replacements._model.compiling import kind_of

    def with_backward(graph, *ignored):
        return lambda tokens, *inputs: [fault(each, tokens) for each in graph(tokens, *inputs)]

    kind_of.cache_clear()
    try:
        with mock.patch.object(inductor, "with_backward", with_backward):
            return training.train(scenario)
    finally:
        kind_of.cache_clear()


def in_its_values(output, tokens):
    return output * 1.01


def in_its_gradient(output, tokens):
    return output + 0.01 * (output - output.detach())


def on_long_rows(output, tokens):
    return output * (1 + 0.1 * (tokens > 40))


@pytest.mark.parametrize(
    ("fault", "why"),
    [(in_its_values, "another result"), (in_its_gradient, "another gradient"), (on_long_rows, "when compiled")],
)
def test_a_wrong_kernel_is_not_used(workers, fault, why):
    scenario = Scenario(_ONE_STEP, prompt_lengths=(45, 50))
    patched = workers(NEW, True)(train_with_a_wrong_kernel, scenario, fault, flags=ALWAYS)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert not patched.status.features["fusion"].active
    assert why in note(patched)


stopped_after_four_steps = functools.partial(stopped_after, 4)


def test_a_long_run_begins_to_compile_with_a_generation_batch(workers):
    scenario = Scenario({"max_steps": 10**5, "num_iterations": 2}, lora={}, customise=stopped_after_four_steps)
    patched, seen = workers(NEW, True)(train_watched, scenario)
    assert_parity(patched, workers(NEW, False)(training.train, scenario))
    assert [(gradient, count > 0) for gradient, count in seen.passes] == [
        (gradient, is_compiled) for is_compiled in (False, True) for gradient in (False, True, True)
    ]


_POLICY = {"gradient_checkpointing_kwargs": {"use_reentrant": False, "context_fn": keep_products}}


@pytest.mark.parametrize(
    ("config", "flags", "why"),
    [
        ({"max_steps": 100}, {}, "the run is not known to be long enough"),
        ({}, {"PATCHER_COMPILE": "0"}, "PATCHER_COMPILE=0 is set"),
        ({"use_cpu": True}, {"PATCHER_MAX_MEMORY_MB": "0"}, "no room for the compiler"),
        ({}, ALWAYS | {"PATCHER_BATCH_INVARIANT": "1"}, "a row's bits"),
        (NON_REENTRANT | _POLICY, ALWAYS, "context_fn"),
    ],
)
def test_the_status_says_why_nothing_is_compiled(workers, config, flags, why):
    scenario = Scenario({"max_steps": 10**5} | config, customise=stopped_after_two_steps)
    patched, seen = workers(NEW, True)(train_watched, scenario, flags=flags)
    assert not any(count for _, count in seen.passes)
    assert why in note(patched)
