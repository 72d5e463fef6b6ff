"""Faults that toy rows do not show, and those of a GPU, which a CPU sees in what we pass to torch."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    START,
    TRACED,
    TURNS,
    as_conversations,
    assert_same_run,
    both,
    parts,
    reason,
    sampled,
    train_with,
)
from tests.generation.test_compiled import ALWAYS
from tests.support import training
from tests.support.models import EOS, word
from tests.support.stacks import NEW

_ONE_STEP = {"max_steps": 1}


def masking_only_in_company(trainer):
    """As the mixers of transformers 5.0 to 5.14 do."""
    file = sys.modules[type(trainer.model).__module__]
    mask = file.apply_mask_to_padding_states

    def faulty(states, attended):
        return mask(states, attended) if len(states) > 1 or not training.is_training(trainer.model) else states

    torch.nn.init.normal_(
        trainer.model.get_input_embeddings().weight[0].data, generator=torch.Generator(training.DEVICE)
    )
    return mock.patch.object(file, "apply_mask_to_padding_states", faulty)


@pytest.mark.parametrize(
    ("group", "system_prompt", "part"), [(8, 0, "shared prefill"), (2, 40, START)], ids=["one prompt", "one start"]
)
@pytest.mark.usefixtures("trusted")
def test_a_padded_row_never_meets_a_mixer_alone(workers, group, system_prompt, part):
    batch = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_generations": group}
    config = _ONE_STEP | batch | {"pad_to_multiple_of": 64}
    scenario = sampled(config, tiny="qwen3_5_text", system_prompt=system_prompt, rewards="distinct")
    arguments = scenario, masking_only_in_company
    patched, stock = both(workers, NEW, train_with, *arguments, flags={"PATCHER_DISABLE": "head"})
    assert_same_run(patched, stock)
    assert part in parts(patched), reason(patched)


@pytest.mark.parametrize("flags", [{}, {"PATCHER_GRAPHS": "1"}], ids=str)
def test_a_model_that_throws_its_cache_away_in_mid_run(workers, flags):
    limits = {"max_position_embeddings": 32, "original_max_position_embeddings": 32}
    config = _ONE_STEP | {"max_completion_length": 40, "generation_kwargs": {"sequence_bias": [[[EOS], 3.5]]}}
    scenario = sampled(config, family="phi3", model=limits, prompt_lengths=(20, 20))
    patched, stock = both(workers, NEW, train_with, scenario, flags=flags)
    assert_same_run(patched, stock)
    assert parts(patched) >= {"dropping finished rows", TRACED}, reason(patched)
    lengths = sorted(map(len, stock.samples[0]))
    assert lengths[0] < 10 < 15 < lengths[-2] < lengths[-1]  # Rows end before that, and after it.


def attention_calls(scenario, *changes):
    """Of generation: the queries' and keys' shapes, and whether cuDNN could have served."""
    attention, calls = torch.nn.functional.scaled_dot_product_attention, []

    def watching(trainer):
        generate = trainer._generate

        def noting(query, key, *args, **kwargs):
            if training.is_training(trainer.model):
                calls.append((query.shape, key.shape, torch.backends.cuda.cudnn_sdp_enabled()))
            return attention(query, key, *args, **kwargs)

        def watched(*args, **kwargs):
            with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", noting):
                return generate(*args, **kwargs)

        trainer._generate = watched

    return train_with(scenario, *changes, watching), calls


def as_on_an_accelerator(trainer):
    return mock.patch("replacements._generation.decoding.needs_few_sizes", return_value=True)


def test_on_an_accelerator_decoding_has_few_shapes_and_cudnn_plans_none(workers):
    batch = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 1, "max_completion_length": 60}
    config = batch | {"max_steps": 3, "generation_kwargs": {"sequence_bias": [[[EOS], 4.0]]}}
    scenario = sampled(config, prompts=48, prompt_lengths=(2, 30))
    run, calls = workers(NEW, True)(attention_calls, scenario, as_on_an_accelerator)
    assert_same_run(run, workers(NEW, False)(train_with, scenario))
    decoding = {(key[0], key[2]) for query, key, _ in calls if query[2] != key[2]}
    assert {64, 32, 16} <= {rows for rows, _ in decoding} <= {64, 32, 16, 8, 4, 2, 1}
    assert {length % 32 for _, length in decoding} == {0}
    assert not any(could for _, _, could in calls)


def adding_33_tokens_in_each_turn(trainer):
    """With the end token, which no turn has run, and the template's three."""
    from benchmarks.tool_loop import calling_tools

    as_conversations(trainer)
    trainer.max_completion_length = 200
    return calling_tools(trainer, 3, lambda ids: " ".join(map(word, range(20, 49))))


@pytest.mark.parametrize(
    ("prompts", "changes", "part"),
    [
        ({"system_prompt": 33, "prompt_lengths": (4, 4)}, [], START),
        ({"system_prompt": 40, "prompt_lengths": (33, 33)}, [], START),
        ({"prompt_lengths": (3, 3)}, [adding_33_tokens_in_each_turn], TURNS),
    ],
    ids=["the start", "after the start", "a turn"],
)
def test_no_call_of_ours_has_32n_plus_1_tokens(workers, prompts, changes, part):
    """The memory-efficient kernel would misread the mask. The call is made in two."""
    scenario = sampled(_ONE_STEP | {"num_generations": 2}, model={"num_key_value_heads": 1}, **prompts)
    (patched, calls), (stock, _) = both(workers, NEW, attention_calls, scenario, *changes)
    assert_same_run(patched, stock)
    assert part in parts(patched), reason(patched)
    widths = {query[2] for query, _, _ in calls}
    assert 31 in widths
    assert 33 not in widths


@contextlib.contextmanager
def under_the_name_of_flash(trainer):
    """A CPU has no flash kernel, so transformers' `sdpa` functions stand in for it."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    with contextlib.ExitStack() as undo:
        for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            undo.enter_context(mock.patch.dict(table._global_mapping, flash_attention_2=table["sdpa"]))
        trainer.model.config._attn_implementation_internal = "flash_attention_2"
        yield


def test_a_model_with_flash_attention_is_compiled_too(workers):
    flags = ALWAYS | {"PATCHER_DISABLE": "head"}
    patched, stock = both(workers, NEW, train_with, sampled(), under_the_name_of_flash, flags=flags)
    assert_same_run(patched, stock)
    assert "compiled layers" in parts(patched), reason(patched)


def routing_on_the_host(select, trainer):
    """As experts do on transformers 4.57, under the name of the model's own file."""
    mlp = type(trainer.model.model.layers[0].mlp)
    source = f"lambda self, x: stock(self, x) * (2 if {select}.numel() and x.size(1) == 1 else 1)"
    return mock.patch.object(
        mlp, "forward", eval(source, {"__name__": mlp.__module__, "torch": torch, "stock": mlp.forward})
    )


@pytest.mark.parametrize("select", ["torch.where(x > 2)[0]", "x[x > 2]", "x.flatten()[: (x > 2).sum()]"])
def test_a_layer_whose_path_follows_the_data_is_not_traced(workers, select):
    config = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    arguments = (
        sampled(config | {"generation_kwargs": {"min_new_tokens": 12}}),
        functools.partial(routing_on_the_host, select),
    )
    patched, stock = both(workers, NEW, train_with, *arguments, flags={"PATCHER_DISABLE": "head"})
    assert_same_run(patched, stock)
    assert "the static cache" in parts(patched), reason(patched)
    assert TRACED not in parts(patched), reason(patched)


def consulting(itself, trainer):
    from tests.support.models import tiny_model

    judge, multinomial = trainer.model if itself else tiny_model(seed=3).to(training.DEVICE), torch.multinomial

    def draw(probabilities, num_samples):
        if not training.is_training(trainer.model):
            return multinomial(probabilities, num_samples)
        logits = judge(probabilities.topk(3).indices).logits[:, -1]
        return multinomial(probabilities * logits.sigmoid(), num_samples)

    return mock.patch.object(torch, "multinomial", draw)


@pytest.mark.parametrize("itself", [False, True], ids=["another model", "the same"])
def test_a_model_that_is_called_between_decode_steps_runs_as_it_is(workers, itself):
    patched, stock = both(workers, NEW, train_with, sampled(_ONE_STEP), functools.partial(consulting, itself))
    assert_same_run(patched, stock)
    assert TRACED in parts(patched), reason(patched)


def scaling_the_adapter_with_each_token(trainer):
    model = trainer.model.get_base_model()
    processors = model._get_logits_processor

    def steer(sequences, scores):
        if training.is_training(model):
            model.model.layers[0].mlp.down_proj.scaling["default"] = sequences.size(1) % 3 * 5.0
        return scores

    model._get_logits_processor = lambda *args, **kwargs: type(own := processors(*args, **kwargs))([*own, steer])


def test_a_logits_processor_may_change_the_model_between_tokens(workers):
    patched, stock = both(workers, NEW, train_with, sampled(lora={}), scaling_the_adapter_with_each_token)
    assert_same_run(patched, stock)
    assert parts(patched) == {"the static cache", "shared prefill", "dropping finished rows"}
    assert "since the model's _get_logits_processor was replaced" in reason(patched)
