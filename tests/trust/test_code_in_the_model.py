"""The user's code in a model, or in place of one of TRL's helpers, gets the very calls that stock TRL makes."""

import collections
import copy
import functools
import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch

from tests.generation.sampling import assert_same_run, both, parts, sampled, train_with
from tests.matrix.cases import EVERYTHING
from tests.support.comparing import active_features, assert_same_logs, assert_same_update
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario, build_trainer
from tests.support.worker import TRUSTED

_seen = []


def note(states):
    _seen.append((tuple(states.shape), torch.is_grad_enabled()))
    return states


def noting(forward):
    @functools.wraps(forward)
    def noted(*args, **kwargs):
        output = forward(*args, **kwargs)
        note(output[0] if isinstance(output, tuple | dict) else output)
        return output

    return noted


class Noting(torch.nn.Module):
    def forward(self, states):
        return note(torch.nn.functional.silu(states))


def first_mlp(trainer):
    return trainer.model.model.layers[0].mlp


def a_hook(trainer):
    return first_mlp(trainer).register_forward_hook(lambda module, inputs, output: note(output))


def a_counter_of_tokens(trainer):
    return trainer.model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: note(inputs[0]))


def a_backward_hook(trainer):
    return first_mlp(trainer).register_full_backward_pre_hook(lambda module, gradients: (note(gradients[0]),))


def a_hook_on_all_modules(trainer):
    def on_mlps(module, inputs, output):
        return note(output) if module is first_mlp(trainer) else None

    return torch.nn.modules.module.register_module_forward_hook(on_mlps)


def a_forward(trainer):
    first_mlp(trainer).forward = noting(first_mlp(trainer).forward)


def a_forward_under_a_librarys_wrapper(trainer):
    first_mlp(trainer).forward = torch.enable_grad()(noting(first_mlp(trainer).forward))


def a_class_forward(trainer):
    kind = type(first_mlp(trainer))
    return mock.patch.object(kind, "forward", noting(kind.forward))


def a_module(trainer):
    first_mlp(trainer).act_fn = Noting()


def a_function_of_the_modeling_file(trainer):
    file = sys.modules[type(first_mlp(trainer)).__module__]
    return mock.patch.object(file, "rotate_half", noting(file.rotate_half))


def an_attention_function(trainer):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    return mock.patch.dict(functions._local_mapping, {"sdpa": noting(functions["sdpa"])})


def a_decorated_helper(trainer):
    file = sys.modules[type(first_mlp(trainer)).__module__]
    return mock.patch.object(file, "rotate_half", torch.enable_grad()(noting(file.rotate_half)))


def a_function_as_an_attribute(trainer):
    del first_mlp(trainer).act_fn
    first_mlp(trainer).act_fn = noting(torch.tanh)


def a_call_method(trainer):
    return mock.patch.object(type(first_mlp(trainer)), "__call__", noting(torch.nn.Module.__call__))


def a_mask_function(trainer):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as functions

    def mask(stock=functions["sdpa"], **options):
        note(torch.empty(options["batch_size"]))
        return stock(**options)

    return mock.patch.dict(functions._local_mapping, {"sdpa": mask})


def a_hook_in_a_new_table(trainer):
    first_mlp(trainer)._forward_hooks = collections.OrderedDict()
    a_hook(trainer)


NAMED = {
    a_decorated_helper: "the rotate_half of transformers.models.llama.modeling_llama was replaced",
    a_function_as_an_attribute: "the act_fn of the model's LlamaMLP was replaced",
    a_call_method: "the __call__ of the model's LlamaMLP was replaced",
    a_mask_function: "the attention sdpa was replaced",
    a_hook: "LlamaMLP has the hook <lambda>",
    a_counter_of_tokens: "Embedding has the hook <lambda>",
    a_backward_hook: "LlamaMLP has the hook <lambda>",
    a_hook_on_all_modules: "all modules have the hook on_mlps",
    a_forward: "the forward of the model's LlamaMLP was replaced",
    a_forward_under_a_librarys_wrapper: "the forward of the model's LlamaMLP was replaced",
    a_class_forward: "the forward of the model's LlamaMLP was replaced",
    a_module: "the model has a Noting from tests",
    a_function_of_the_modeling_file: "the rotate_half of transformers.models.llama.modeling_llama was replaced",
    an_attention_function: "the attention sdpa was replaced",
}


def train_and_list_calls(scenario, change):
    _seen.clear()
    return train_with(scenario, change), list(_seen)


@pytest.mark.parametrize("change", NAMED)
def test_it_sees_stocks_calls_and_no_probe_and_every_feature_names_it(workers, change):
    scenario = sampled({"max_steps": 1})
    (patched, calls), (stock, stock_calls) = both(workers, NEW, train_and_list_calls, scenario, change)
    assert calls == stock_calls != []
    assert_same_run(patched, stock)
    for feature in patched.status.features.values():
        assert not feature.active
        assert NAMED[change] in feature.reason
        assert "PATCHER_TRUST_HOOKS=1" in feature.reason


@pytest.mark.parametrize("change", [a_hook, a_forward, a_module])
def test_on_the_users_word_it_gets_what_the_probes_allow(workers, change):
    patched, stock = both(workers, NEW, train_with, sampled({"max_steps": 1}), change, flags=TRUSTED)
    assert_same_run(patched, stock)
    assert active_features(patched) == EVERYTHING | {"generation"}
    assert {"shared prefill", "traced layers"} <= parts(patched)
    assert "for layer 0, since it runs code from tests" in patched.status.features["generation"].reason


def from_the_second_step(change, trainer):
    from transformers import TrainerCallback

    class Later(TrainerCallback):
        def on_step_end(self, args, state, control, **ignored):
            if state.global_step == 1:
                change(trainer)

    trainer.add_callback(Later())


@pytest.mark.parametrize("change", [a_hook, a_hook_in_a_new_table, a_forward, a_module, a_function_as_an_attribute])
def test_it_is_noticed_in_mid_run(workers, change):
    arguments = Scenario(), functools.partial(from_the_second_step, change)
    (patched, calls), (_, stock_calls) = both(workers, NEW, train_and_list_calls, *arguments)
    assert calls == stock_calls != []
    assert "on in 1 of 2 steps" in patched.status.features["packing"].reason


def a_new_parameter_with_a_hook(trainer):
    layer = first_mlp(trainer).up_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach())
    layer.weight.register_hook(note)


def test_so_is_a_hook_on_a_parameter_that_has_replaced_another(workers):
    arguments = Scenario(), functools.partial(from_the_second_step, a_new_parameter_with_a_hook)
    (_, calls), (_, stock_calls) = both(workers, NEW, train_and_list_calls, *arguments)
    assert calls == stock_calls != []


def replaced_layers_that_are_alive():
    old, alive = [], []

    def replace_a_layer(trainer):
        from transformers import TrainerCallback

        class Replace(TrainerCallback):
            def on_step_end(self, *args, **ignored):
                gc.collect()
                alive.append(sum(each() is not None for each in old))
                old.append(weakref.ref(trainer.ref_model.model.norm))
                trainer.ref_model.model.norm = copy.deepcopy(trainer.ref_model.model.norm)

        trainer.add_callback(Replace())

    train_with(Scenario({"beta": 0.1, "max_steps": 3}), replace_a_layer)
    return alive


def test_a_module_that_was_replaced_is_not_kept_alive(workers):
    assert workers(NEW, True)(replaced_layers_that_are_alive) == [0, 0, 0]


def score_in_a_data_parallel_wrapper():
    from replacements._probes.inspector import Inspector
    from replacements._step_aside import why_not

    model = build_trainer(Scenario()).model
    return why_not(lambda: Inspector().for_scoring(torch.nn.DataParallel(model), model.device))


def test_a_wrapper_without_a_config_is_looked_into_too(workers):
    assert "DataParallel wrapper" in workers(NEW, True)(score_in_a_data_parallel_wrapper)


def steering_from_position_32(trainer):
    def steer(module, inputs, states):
        return states + (torch.arange(states.size(1), device=states.device) >= 32)[:, None] * states.flip(2)

    first_mlp(trainer).register_forward_hook(steer)


def test_even_on_the_users_word_real_rows_show_what_toy_rows_miss(workers):
    scenario = Scenario(prompt_lengths=(28, 28), completion_lengths=(12, 12), customise=steering_from_position_32)
    patched, stock = both(workers, NEW, train_with, scenario, flags=TRUSTED)
    assert_same_update(patched, stock)
    assert "scores a real row of 40 tokens differently" in patched.status.features["packing"].reason


def a_kernel_from_the_hub(trainer):
    """As the `kernels` package loads one: under a name of its own, from a folder for this build of torch."""
    kernel = {"__name__": "activation_7f3a", "__file__": "/hub/snapshots/1/build/torch213-cxx11-cpu/layers.py"}
    exec("def forward(self, states):\n    return states * states.sigmoid()", kernel)
    for layer in trainer.model.model.layers:
        layer.mlp.act_fn.forward = types.MethodType(kernel["forward"], layer.mlp.act_fn)
        vars(layer.mlp.act_fn)["_kernel_repo"] = "kernels-community/activation"


def test_a_kernel_from_the_hub_is_known(workers):
    patched, stock = both(workers, NEW, train_with, sampled(), a_kernel_from_the_hub)
    assert_same_run(patched, stock)
    assert active_features(patched) == EVERYTHING | {"generation"}
    assert "for layer" not in patched.status.features["generation"].reason


def halving(module, name, trainer):
    owner = sys.modules[module]
    if name == "apply":
        owner, stock = owner._ChunkedLogProbFunction, owner._ChunkedLogProbFunction.apply
        return mock.patch.object(owner, name, lambda states, *others: stock(states / 2, *others))
    stock = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(stock)(lambda logits, *others: stock(logits / 2, *others)))


@pytest.mark.parametrize("flags", [{}, TRUSTED], ids=["by default", "on the user's word"])
@pytest.mark.parametrize(
    ("version", "module", "name"),
    [
        (OLD, "trl.trainer.grpo_trainer", "selective_log_softmax"),
        (OLD, "trl.trainer.grpo_trainer", "entropy_from_logits"),
        (NEW, "trl.trainer.utils", "apply"),
    ],
)
def test_a_replaced_helper_of_trls_scoring_runs(workers, version, module, name, flags):
    change = functools.partial(halving, module, name)
    patched, stock = both(workers, version, train_with, Scenario({"top_entropy_quantile": 0.5}), change, flags=flags)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert patched.status.features["head"].reason.startswith(f"TRL's {name} was replaced")


def replace_a_helper_before_the_trainer_loads():
    from trl.trainer import utils

    assert "trl.trainer.grpo_trainer" not in sys.modules
    stock = utils.selective_log_softmax
    utils.selective_log_softmax = functools.wraps(stock)(lambda logits, index: stock(logits / 2, index))
    return train_with(Scenario())


@pytest.mark.slow
def test_also_one_that_was_replaced_before_the_trainer_was_imported(forks):
    patched, stock = forks.both(OLD, replace_a_helper_before_the_trainer_loads)
    assert_same_update(patched, stock)
    assert "selective_log_softmax was replaced" in patched.status.features["head"].reason
