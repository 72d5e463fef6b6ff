"""What cannot be exact is left alone, part by part, and the model is as it was afterwards."""

import contextlib
import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    EAGER,
    ENDS_EARLY,
    GRAPHS,
    START,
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
from tests.support import training
from tests.support.models import PAD, VOCABULARY, word
from tests.support.stacks import NEW
from tests.support.training import Scenario

_ONE_STEP = {"max_steps": 1}


def generating_with(**settings):
    return sampled(_ONE_STEP | {"generation_kwargs": ENDS_EARLY | settings})


def test_a_small_batch_gets_no_part_that_adds_operators(train_both):
    patched, stock = train_both(NEW, sampled(_ONE_STEP, calls_are_free=False, system_prompt=20))
    assert_same_run(patched, stock)
    assert parts(patched) == {"shared prefill", "the static cache"}
    assert "the batch is too small" in reason(patched)


def test_the_trainers_settings_count_and_not_those_that_came_with_the_model(train_both):
    scenario = dataclasses.replace(generating_with(num_beams=1, use_cache=True), customise=saved_with_beams)
    patched, stock = train_both(NEW, scenario)
    assert_same_run(patched, stock)
    assert parts(patched) == EAGER, reason(patched)


def saved_with_beams(trainer):
    trainer.model.generation_config.update(num_beams=3, use_cache=False)


def reason_for_a_compiled_forward():
    import patcher

    trainer = training.build_trainer(sampled())
    compiled = torch.compile(trainer.model.forward, backend="eager")
    trainer.model.forward = torch.autocast("cpu", enabled=False)(compiled)
    with torch._dynamo.config.patch(disable=True):
        trainer._generate(trainer.train_dataset["prompt"][:1] * 4)
    return patcher.status().features["generation"].reason


def test_a_compiled_forward_is_left_alone(workers):
    assert workers(NEW, True)(reason_for_a_compiled_forward) == "the model is compiled with torch.compile"


def wrap_generate(trainer):
    stock = trainer.model.generate
    trainer.model.generate = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))


def bind(trainer, **arguments):
    trainer.model.generate = functools.partial(trainer.model.generate, **arguments)


def bind_stop_strings(trainer, *, in_the_config):
    tokenizer = copy.deepcopy(trainer.processing_class)
    tokenizer.add_tokens("abcdef")  # transformers finds each token's text by decoding it after this word.
    stops = {"stop_strings": [word(each) for each in range(3, VOCABULARY, 4)]}
    trainer.generation_config.update(**stops if in_the_config else {})
    bind(trainer, tokenizer=tokenizer, **{} if in_the_config else stops)


@pytest.mark.parametrize(("in_the_config", "lora"), [(True, None), (False, None), (False, {})])
def test_stop_strings_with_a_tokenizer_that_is_bound_to_generate(train_both, in_the_config, lora):
    stopping = functools.partial(bind_stop_strings, in_the_config=in_the_config)
    patched, stock = train_both(NEW, Scenario(_ONE_STEP, source="model", lora=lora, customise=stopping))
    assert_same_run(patched, stock)
    assert parts(patched) == EAGER, reason(patched)
    assert any(row[-1] == PAD for row in stock.samples[0])


class Unchanged:
    def __call__(self, tokens, scores):
        return scores


def test_a_bound_logits_processor_counts_as_one_that_is_passed(train_both):
    binding = functools.partial(bind, logits_processor=[Unchanged()])
    patched, stock = train_both(NEW, sampled(_ONE_STEP, customise=binding))
    assert_same_run(patched, stock)
    assert (parts(patched), "given logits_processor" in reason(patched)) == (EAGER - {TRACED}, True)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (
            sampled(_ONE_STEP, customise=functools.partial(bind, logits_to_keep=2)),
            "the model's generate is bound to logits_to_keep",
        ),
        (sampled(_ONE_STEP, customise=functools.partial(bind, use_cache=False)), "use_cache is off"),
        (generating_with(num_beams=2), "generate uses beam sample"),
        (generating_with(cache_implementation="static"), "the cache is static"),
        (generating_with(use_cache=False), "use_cache is off"),
        (generating_with(guidance_scale=1.5), "guidance_scale calls the model a second time"),
        (sampled(_ONE_STEP, customise=wrap_generate), "the model's generate was replaced"),
        (Scenario(_ONE_STEP, source="vllm"), "vLLM generates"),
        (Scenario(_ONE_STEP, source="tools"), "rollout_func generates"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_ways_to_generate_are_left_alone(train_both, scenario, expected):
    patched, stock = train_both(NEW, scenario)
    assert_same_run(patched, stock)
    assert (parts(patched), reason(patched)) == (set(), expected)


def test_it_can_be_switched_off_and_needs_no_other_feature(train_both):
    without, stock = train_both(NEW, sampled(_ONE_STEP), PATCHER_DISABLE="generation")
    alone, _ = train_both(NEW, sampled(_ONE_STEP), PATCHER_DISABLE="head")
    for run in (without, alone):
        assert_same_run(run, stock)
    assert (parts(without), parts(alone)) == (set(), EAGER)


def hook_a_layer(trainer):
    """It steers the first row."""

    def steer(module, arguments, output):
        return output + (torch.arange(len(output), device=output.device) == 0)[:, None, None]

    trainer.model.model.layers[0].mlp.register_forward_hook(steer)


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        (sampled(_ONE_STEP, model={"attention_dropout": 0.3}), "draws random numbers"),
        (sampled(_ONE_STEP | {"neftune_noise_alpha": 5.0}), "draws random numbers"),
        (sampled(_ONE_STEP, customise=hook_a_layer), "has the hook steer"),
    ],
    ids=["in attention", "NEFTune", "a hook"],
)
def test_with_noise_or_hooks_every_module_gets_stocks_calls(train_both, scenario, cause):
    patched, stock = train_both(NEW, scenario, PATCHER_GRAPHS="1")
    assert patched.samples == stock.samples
    assert parts(patched) == set()
    assert cause in reason(patched)
    assert "pictures" not in reason(patched)


def test_rotary_frequencies_that_follow_the_longest_row_keep_every_row_running(train_both):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12}
    patched, stock = train_both(NEW, sampled(model=rope, system_prompt=4))
    assert_same_run(patched, stock)
    assert parts(patched) == {"shared prefill", "the static cache"}
    assert "rotary frequencies" in reason(patched)


@pytest.mark.usefixtures("trusted")
def test_a_model_that_reads_values_on_the_host_gets_no_graphs(train_both):
    patched, stock = train_both(NEW, sampled(_ONE_STEP, customise=branch_on_a_value), PATCHER_GRAPHS="1")
    assert_same_run(patched, stock)
    assert parts(patched) == EAGER - {TRACED}
    assert "without graphs, since a decode step passes values between host and device" in reason(patched)


def branch_on_a_value(trainer):
    norm = trainer.model.model.norm
    stock = norm.forward
    norm.forward = lambda states: stock(states) if states.isfinite().all() else states


def planted(target, name, fault, trainer):
    """`fault` is given the right function, and then its arguments."""
    import pkgutil

    owner = pkgutil.resolve_name(f"replacements._generation.{target}")
    right = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: fault(right, *args, **kwargs))


def losing_a_key(right, cache, key, *others, **options):
    return right(cache, key * 0, *others, **options)


def all_prompts_alike(right, call):
    return right(call)[:1] * len(call.tokens)


def start_cut_short(right, call, forward, start, stop):
    return right(call, forward, start, stop - (start == 0))


def rows_mixed_up(right, cache, row, **options):
    return right(cache, 0, **options)


def replaying_nothing(right, graph, *arguments):
    return graph._output if graph.is_captured else right(graph, *arguments)


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("the static cache", ("cache:StaticCache", "_update", losing_a_key)),
        ("shared prefill", ("decoder_call:DecoderCall", "contents", all_prompts_alike)),
        (START, ("decoder_call:DecoderCall", "run_columns", start_cut_short)),
        (TURNS, ("turns", "row_of", rows_mixed_up)),
        (GRAPHS, ("replay:Graph", "__call__", replaying_nothing)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_probe_finds_a_planted_fault_and_only_what_needs_that_part_steps_aside(workers, part, fault):
    arguments = with_tools(sampled(_ONE_STEP, system_prompt=20))
    flags = {"PATCHER_GRAPHS": "1"}
    patched = workers(NEW, True)(train_with, *arguments, functools.partial(planted, *fault), flags=flags)
    assert_same_run(patched, workers(NEW, False)(train_with, *arguments))
    lost = [part, TRACED, "compiled layers", GRAPHS] if part == "the static cache" else [part]
    assert f"without {', '.join(lost)}, since it changes the model's logits" in reason(patched)
    assert parts(patched) == (EAGER | {START, TURNS, GRAPHS}).difference(lost)


def changes_left_by_an_interrupt(scenario, at_draw):
    trainer, draws, multinomial = training.build_trainer(scenario), [], torch.multinomial

    def draw(*args, **kwargs):
        draws.extend([None] * training.is_training(trainer.model))
        if len(draws) == at_draw:
            raise KeyboardInterrupt
        return multinomial(*args, **kwargs)

    def state():
        modules = trainer.model.named_modules()
        return {(name, key) for name, each in modules for key, it in vars(each).items() if callable(it)}

    before = state()
    with (
        mock.patch.object(torch, "multinomial", draw),
        training.free_calls(scenario),
        contextlib.suppress(KeyboardInterrupt),
    ):
        trainer.train()
    return len(draws), state() - before, {each.dtype for each in trainer.model.parameters()}


@pytest.mark.parametrize("at_draw", [1, 5])
def test_after_an_interrupt_the_model_is_as_stock_leaves_it(workers, at_draw):
    scenario = generating_with(min_new_tokens=8)
    scenario.config["bf16"] = True
    ours, stocks = both(workers, NEW, changes_left_by_an_interrupt, scenario, at_draw, flags={"PATCHER_GRAPHS": "1"})
    assert ours == stocks
    assert ours[0] == at_draw


def test_a_tiny_batch_of_a_few_tokens_is_left_alone(train_both):
    patched, stock = train_both(NEW, sampled(_ONE_STEP | {"max_completion_length": 6}, calls_are_free=False))
    assert_same_run(patched, stock)
    assert "the batch is too small, and the completions too short" in reason(patched)
    assert patched.logs[0]["patcher/tokens_saved"] > 0  # By the update.
