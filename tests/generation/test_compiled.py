"""Compiled layers draw stock's tokens and make its update. Each kind of layer is compiled once."""

import contextlib
import dataclasses
import functools
import logging
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    COMPILED,
    GRAPHS,
    START,
    TOO_SHORT,
    TRACED,
    TURNS,
    assert_same_run,
    both,
    parts,
    reason,
    sampled,
    train_with,
    with_tools,
)
from tests.generation.test_same_samples import WINDOWED
from tests.generation.test_setups import with_pictures
from tests.support import training
from tests.support.stacks import NEW, OLD

ALWAYS = {"PATCHER_COMPILE": "1", "PATCHER_DISABLE": "fusion"}
_LONG = {"max_steps": 3, "max_completion_length": 50, "generation_kwargs": {"sequence_bias": [[[1], 3.5]]}}
_LORA = {"lora": {"target_modules": ["q_proj", "down_proj"]}}


@dataclasses.dataclass
class Seen:
    compilations: int = 0
    launches: int = 0
    cache_misses: int = 0
    lines: list = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def watching_the_compiler(*, afresh):
    """With `afresh`, as in a new process: only inductor's cache on the disk is left."""
    seen = Seen()
    if "patcher" not in sys.modules:
        yield seen
        return
    from torch._dynamo.utils import counters
    from torch._inductor import compile_fx

    from replacements._model.compiling import kind_of
    from replacements._model.inductor import Kernel

    def compiling(*args, **kwargs):
        seen.compilations += 1
        seen.lines.append("the pause")
        return compile_fx_inner(*args, **kwargs)

    def launching(kernel, inputs):
        seen.launches += 1
        return launch(kernel, inputs)

    if afresh:
        kind_of.cache_clear()
    compile_fx_inner, launch = compile_fx.compile_fx_inner, Kernel.__call__
    misses, handler = counters["inductor"]["fxgraph_cache_miss"], logging.Handler()
    handler.emit = lambda record: seen.lines.append(record.getMessage())
    with (
        mock.patch.object(compile_fx, "compile_fx_inner", compiling),
        mock.patch.object(Kernel, "__call__", launching),
        mock.patch.object(logging.getLogger("patcher"), "handlers", [handler]),
    ):
        yield seen
    seen.cache_misses = counters["inductor"]["fxgraph_cache_miss"] - misses


def train_compiled(scenario, *changes, afresh=False):
    with watching_the_compiler(afresh=afresh) as seen:
        return train_with(scenario, *changes), seen


def compared(workers, scenario, *changes, release=NEW, flags=ALWAYS, afresh=False):
    (patched, seen), (stock, _) = both(workers, release, train_compiled, scenario, *changes, flags=flags, afresh=afresh)
    assert_same_run(patched, stock)
    return patched, seen


def assert_all_compiled(run, seen):
    assert COMPILED in parts(run), reason(run)
    assert TRACED not in parts(run), reason(run)
    assert "for layer" not in reason(run)
    assert seen.launches > 10


@pytest.mark.parametrize(("release", "setup"), [(NEW, _LORA), (NEW, {}), (OLD, _LORA)], ids=str)
def test_one_compilation_serves_every_layer_batch_length_step_and_evaluation(workers, release, setup):
    config = _LONG | {"per_device_eval_batch_size": 4}
    run, seen = compared(workers, sampled(config, evaluate=True, **setup), release=release, afresh=True)
    assert_all_compiled(run, seen)
    assert seen.compilations == 1
    assert "dropping finished rows" in parts(run)
    assert max(len(row) for batch in run.samples for row in batch) > 40  # Longer than the first buffers.


def resumed_and_run_again(scenario):
    with tempfile.TemporaryDirectory() as folder:
        with watching_the_compiler(afresh=True) as in_one_process:
            training.train(scenario, folder)
            resumed = training.train(scenario, folder, f"{folder}/checkpoint-1")
        with watching_the_compiler(afresh=True) as in_another:
            training.train(dataclasses.replace(scenario, prompt_lengths=(20, 30), seed=1))
    return resumed, in_one_process, in_another


def test_a_resumed_run_compiles_nothing_and_a_second_run_finds_inductors_cache(workers):
    scenario = sampled({"save_strategy": "steps", "save_steps": 1}, **_LORA)
    resumed, in_one_process, in_another = workers(NEW, True)(resumed_and_run_again, scenario, flags=ALWAYS)
    assert_all_compiled(resumed, in_one_process)
    assert in_one_process.compilations == 1
    assert (in_another.compilations, in_another.cache_misses) == (1, 0)


def unlike_their_neighbours(trainer):
    """Only numbers differ, which are no tensors."""
    layers = trainer.model.get_base_model().model.layers
    layers[1].mlp.down_proj.scaling["default"] *= 3
    layers[2].self_attn.scaling *= 0.5


def test_layers_that_differ_in_a_number_get_kernels_of_their_own(workers):
    scenario = sampled(model={"num_hidden_layers": 4}, **_LORA)
    run, seen = compared(workers, scenario, unlike_their_neighbours, afresh=True)
    assert_all_compiled(run, seen)
    assert seen.compilations == 3


def scaling_on_a_schedule(trainer):
    from transformers import TrainerCallback

    class Schedule(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            for layer in trainer.model.get_base_model().model.layers:
                layer.mlp.down_proj.scaling["default"] *= 3

    trainer.add_callback(Schedule())


def test_a_setting_that_keeps_changing_is_followed_and_stops_costing_compilations(workers):
    run, seen = compared(workers, sampled({"max_steps": 4}, **_LORA), scaling_on_a_schedule, afresh=True)
    assert seen.compilations == 3
    assert TRACED in parts(run)
    assert f"without {COMPILED}, since what it computes keeps changing" in reason(run)


@pytest.mark.parametrize(
    "model",
    [WINDOWED, {"tiny": "qwen3_5_text"}, {"family": "gpt_oss", "lora": {"target_modules": ["q_proj"]}}],
    ids=["a window that fills", "a hybrid", "experts, sinks and eager attention"],
)
def test_other_layers(workers, model):
    assert_all_compiled(*compared(workers, sampled(_LONG | {"max_steps": 2}, **model)))


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_the_other_parts_work_on_top_down_to_a_turn_of_one_row(workers, graphs):
    scenario = sampled({"max_steps": 1}, system_prompt=30, **WINDOWED)
    run, seen = compared(workers, *with_tools(scenario), flags=ALWAYS | {"PATCHER_GRAPHS": graphs})
    assert_all_compiled(run, seen)
    assert parts(run) >= {START, TURNS, "shared prefill", "dropping finished rows", *[GRAPHS] * int(graphs)}


def one_row_alone(trainer):
    trainer.samples.append(trainer._generate(trainer.train_dataset["prompt"][:1])[1])


def test_a_batch_of_one_row_needs_no_other_kernel(workers):
    _, seen = compared(workers, sampled({"max_steps": 1}), one_row_alone, afresh=True)
    assert seen.compilations == 1


@pytest.mark.usefixtures("trusted")
def test_a_picture_model(workers):
    run, _, _ = with_pictures(workers, "qwen2_5_vl", [[1], [7], [13], [19]], flags=ALWAYS, max_steps=1)
    assert parts(run) >= {COMPILED, "shared pictures"}, reason(run)


def counting_its_calls(trainer):
    """It acts from its eighth decode step on, so one look at it would not tell."""
    mlp, calls = trainer.model.model.layers[1].mlp, []
    forward = mlp.forward

    def steered(states):
        calls.extend([None] * (states.size(1) == 1 and trainer.state.max_steps > 0 and not in_a_probe()))
        return forward(states) * (2 if len(calls) > 7 and states.size(1) == 1 and not in_a_probe() else 1)

    def in_a_probe():
        return any(each.f_code.co_name == "verdicts" for each in _frames())

    mlp.forward = steered


def _frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


@pytest.mark.usefixtures("trusted")
def test_a_layer_with_a_users_code_runs_eagerly_beside_the_others(workers):
    run, seen = compared(workers, sampled(), counting_its_calls, flags=ALWAYS | {"PATCHER_DISABLE": "head"})
    assert COMPILED in parts(run)
    assert f"without {COMPILED} for layer 1, since it runs code from tests" in reason(run)
    assert seen.launches > 10


def test_layers_that_pass_their_keys_on_are_not_traced(workers):
    run, _ = compared(workers, sampled({"max_steps": 1}, tiny="gemma4_text"), flags={})
    assert TRACED in parts(run)
    assert f"without {TRACED} for layer 0, 1, since it passes something on through its arguments" in reason(run)


def adapting_the_experts(model):
    from tests.support.models import with_lora

    return with_lora(model, target_modules=[], target_parameters=["mlp.experts.down_proj"])


def test_no_layers_weights_are_baked_into_the_kernel_of_its_kind(workers):
    """peft sets a parametrization up in each call, past the tracer's stand-ins."""
    run, seen = compared(workers, sampled(family="mixtral", adapt=adapting_the_experts))
    assert TRACED in parts(run)
    assert f"without {COMPILED}, since it uses a weight in a way that cannot be traced" in reason(run)
    assert seen.launches == 0


def test_a_model_that_has_the_surveys_usual_sizes(workers):
    sizes = {"hidden_size": 176, "num_attention_heads": 14, "num_key_value_heads": 7, "head_dim": 8}
    run, _ = compared(workers, sampled({"max_steps": 1}, family="qwen3", model=sizes), flags={})
    assert TRACED in parts(run), reason(run)


def with_hub_kernels(trainer):
    """As `kernelize` leaves a module. These cannot be traced, as a Triton kernel cannot."""
    from types import MethodType

    def norm(module, states):
        return type(module).forward(module, states) if states.data_ptr() else None

    def rotary(module, *args, **kwargs):
        return type(module).forward(type(module)(), *args, **kwargs) if args[0].data_ptr() else None

    for layer in trainer.model.model.layers:
        (function,) = layer.self_attn._kernel_funcs.values()
        for module, forward in ((layer.input_layernorm, norm), (function, rotary)):
            vars(module).update(forward=MethodType(forward, module), _kernel_repo="a repository")


@pytest.mark.usefixtures("trusted")
def test_a_layer_with_kernels_from_the_hub_is_compiled_from_its_own_code(workers):
    assert_all_compiled(*compared(workers, sampled(), with_hub_kernels))


@contextlib.contextmanager
def without_a_compiler(trainer):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("/no/such/compiler",), "fx_graph_cache": False}):
        yield


def with_a_wrong_kernel(trainer):
    """It writes the right keys, and its output is off by a thousandth."""
    if "patcher" not in sys.modules:
        return None
    from replacements._model.inductor import Kernel

    launch = Kernel.__call__
    return mock.patch.object(Kernel, "__call__", lambda kernel, inputs: launch(kernel, inputs) * 1.001)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(without_a_compiler, "the compiler fails ("), (with_a_wrong_kernel, "compiled, it gives another result")],
    ids=["no compiler", "a wrong kernel"],
)
def test_the_run_goes_on_eagerly_and_says_why(workers, fault, cause):
    if fault is without_a_compiler and training.DEVICE != "cpu":
        pytest.skip("Triton has a compiler of its own")
    run, seen = compared(workers, sampled(), fault, afresh=True)
    assert COMPILED not in parts(run)
    assert TRACED in parts(run)
    assert f"without {COMPILED}, since {cause}" in reason(run)
    assert sum("compiling one decoder layer" in each for each in seen.lines) == 1  # It is not tried again.


def stopped_after(steps, trainer):
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == steps

    trainer.add_callback(Stop())


stopped_after_two_steps = functools.partial(stopped_after, 2)


def test_by_default_a_long_run_compiles_in_its_second_step_and_says_so_first(workers):
    run, seen = compared(workers, sampled({"max_steps": 10**5}), stopped_after_two_steps, flags={}, afresh=True)
    assert_all_compiled(run, seen)
    first_step, announcement, pause, *_ = seen.lines
    assert first_step.startswith("grpo-patcher: TRL")  # It is said when the first step ends.
    assert "compiling one decoder layer for the 2 of its kind" in announcement
    assert pause == "the pause"


@pytest.mark.parametrize(
    ("steps", "flags", "cause"),
    [(500, {}, TOO_SHORT), (10**5, {"PATCHER_COMPILE": "0"}, "since PATCHER_COMPILE=0 is set")],
    ids=["a short run", "switched off"],
)
def test_nothing_is_compiled(workers, steps, flags, cause):
    run, seen = compared(workers, sampled({"max_steps": steps}), stopped_after_two_steps, flags=flags)
    assert (seen.compilations, seen.launches) == (0, 0)
    assert cause in reason(run)


def settings_that_generation_changes(scenario):
    from torch._dynamo import config as dynamo
    from torch._dynamo.utils import counters
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def now():
        settings = {(it.__name__, name): repr(value) for it in configs for name, value in it.get_config_copy().items()}
        for name, module in trainer.model.named_modules():
            settings |= {(name, key): id(value) for key, value in vars(module).items() if callable(value)}
            settings[name, "training"] = module.training
        return settings | {
            "compiling": torch.compiler.is_compiling(),
            "cuDNN": torch.backends.cuda.cudnn_sdp_enabled(),
            "attention": ALL_ATTENTION_FUNCTIONS["sdpa"],
            "dynamo's frames": counters["frames"]["total"],
            "threads": torch.get_num_threads(),
        }

    configs, trainer = (dynamo, functorch, inductor), training.build_trainer(scenario)
    generate = functools.partial(trainer._generate, trainer.train_dataset["prompt"][:2] * 4)
    with mock.patch.dict(os.environ, PATCHER_DISABLE="generation"):
        generate()
    with watching_the_compiler(afresh=True) as seen:
        before = now()
        generate()
        after = now()
    return {name for name in before | after if before.get(name) != after.get(name)}, seen


def test_afterwards_the_model_and_torchs_settings_are_as_they_were(workers):
    changed, seen = workers(NEW, True)(settings_that_generation_changes, sampled(**_LORA), flags=ALWAYS)
    assert changed == set()
    assert seen.compilations == 1
