"""Real sampling with pictures, in half precision, on four bits and on the oldest release."""

import os
from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    COMPILED,
    EAGER,
    ENDS_EARLY,
    GRAPHS,
    TRACED,
    TURNS,
    assert_same_run,
    both,
    in_a_tool_loop,
    parts,
    reason,
    sampled,
    train_with,
)
from tests.setups import processors, vision
from tests.setups.test_pictures import train_on_pictures
from tests.setups.test_training import train_on_four_bits
from tests.support import training
from tests.support.stacks import NEW, OLD, OLDEST, ROOT, skip_before_torch_2_6
from tests.support.worker import Worker

_SAMPLING = {"generation_kwargs": ENDS_EARLY, "learning_rate": 0.002, "gradient_accumulation_steps": 4}


def really_sampling(trainer):
    del trainer.model.generate
    trainer.samples, score = [], trainer.reward_funcs[0]

    def reward(completion_ids, **others):
        trainer.samples.append(completion_ids)
        return score(completion_ids=completion_ids, **others)

    trainer.reward_funcs[0] = reward
    return mock.patch.dict({})


def with_pictures(workers, family, pictures, change=really_sampling, flags=None, **settings):
    skip_before_torch_2_6("the masks of models with pictures")
    ours, stocks = both(workers, NEW, train_on_pictures, family, pictures, change, flags=flags, **_SAMPLING | settings)
    assert_same_run(ours[0], stocks[0])
    return ours[0], ours[1].total(), stocks[1].total()


@pytest.mark.parametrize("family", processors.FAMILIES)
@pytest.mark.usefixtures("trusted")
def test_rows_with_none_one_or_several_pictures(workers, family):
    """The first two prompts have one text."""
    run, ours, stocks = with_pictures(
        workers,
        family,
        [[1, 2], [3], [], [4, 2, 5]],
        tied=[1],
        per_device_train_batch_size=16,
        gradient_accumulation_steps=1,
    )
    untraced = {TRACED} if family == "gemma4" else set()  # Both its layers pass their keys on.
    assert parts(run) >= EAGER - untraced | {"shared pictures"}, reason(run)
    assert 0 < ours <= stocks / 4


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.usefixtures("trusted")
def test_a_frozen_towers_encoding_serves_the_update_too(workers, family):
    settings = {"trains": "text", "max_steps": 1, "generation_kwargs": {}}
    run, ours, stocks = with_pictures(
        workers, family, [[1], [7], [13], [19]], flags={"PATCHER_GRAPHS": "1"}, **settings
    )
    assert ours == stocks / 8  # Four rows, in generation and in the update.
    assert GRAPHS in parts(run), reason(run)


def train_on_old_pictures(family):
    trainer = vision.vision_trainer(family, ((1,), (2,), (3,), (4,)), **_SAMPLING)
    with really_sampling(trainer), mock.patch.object(training, "build_trainer", return_value=trainer):
        return training.train(training.Scenario())


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_pictures_on_transformers_4(workers, family):
    skip_before_torch_2_6("the masks of models with pictures")
    patched, stock = both(workers, OLD, train_on_old_pictures, family)
    assert_same_run(patched, stock)
    assert parts(patched) >= {"shared prefill", "shared pictures", "dropping finished rows"}, reason(patched)


def sampling_with_tools(trainer):
    really_sampling(trainer)
    trainer.processing_class.chat_template = (
        "{% for message in messages %}<2> {% for part in message['content'] %}"
        "{{ '<start><image><end>' if part['type'] == 'image' else part['text'] }} {% endfor %}<1> {% endfor %}"
        "{{ '<3>' if add_generation_prompt }}"
    )
    images = trainer.processing_class.image_processor
    preprocess = images.preprocess  # TRL's loop needs tensors, which only the torchvision processors give unasked.
    images.preprocess = lambda *args, **kwargs: preprocess(*args, **kwargs | {"return_tensors": "pt"})
    return in_a_tool_loop(trainer, turns=3)


@pytest.mark.usefixtures("trusted")
def test_a_tool_loop_keeps_the_cache_of_each_rows_own_picture(workers):
    run, _, _ = with_pictures(workers, "qwen2_5_vl", [[1], [7], [13], [19]], sampling_with_tools, max_steps=1)
    assert TURNS in parts(run), reason(run)


def logits_and_casts(scenario):
    """The logits of the first generation's prefill and first decode steps, and how many weights were cast in each."""
    from torch.utils._python_dispatch import TorchDispatchMode

    trainer, logits, casts = training.build_trainer(scenario), [], []
    weights = {each.data_ptr() for each in trainer.model.parameters() if each.ndim == 2}

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            casts.append(function is torch.ops.aten._to_copy.default and args[0].data_ptr() in weights)
            return function(*args, **kwargs or {})

    def draw(probabilities, num_samples):
        if training.is_training(trainer.model):
            logits.append((probabilities.log(), sum(casts)))
        casts.clear()
        return multinomial(probabilities, num_samples)

    def watching(*args, **kwargs):
        with Casts(), mock.patch.object(torch, "multinomial", draw):
            return generate(*args, **kwargs)

    multinomial, generate, trainer._generate = torch.multinomial, trainer._generate, watching
    with mock.patch.object(training, "build_trainer", return_value=trainer):
        return training.train(scenario), logits


def test_with_the_least_memory_no_weights_are_cast_and_no_graph_is_kept(workers):
    flags = {"PATCHER_MAX_MEMORY_MB": "0", "PATCHER_GRAPHS": "1"}
    (patched, _), _ = both(workers, NEW, logits_and_casts, sampled({"bf16": True, "max_steps": 1}), flags=flags)
    assert TRACED in parts(patched)
    assert not parts(patched) & {GRAPHS, "casting once"}


@pytest.mark.parametrize(("compiles", "graphs"), [("0", "0"), ("0", "1"), ("1", "0")])
def test_under_autocast_weights_are_cast_once(workers, compiles, graphs):
    """The feed-forward weights are large enough for a CPU to pack them, and the others are not."""
    config = {"bf16": True, "max_steps": 2, "generation_kwargs": {"min_new_tokens": 12}, "learning_rate": 0}
    scenario = sampled(config, model={"intermediate_size": 2048, "mlp_bias": True})
    flags = {"PATCHER_DISABLE": "fusion", "PATCHER_COMPILE": compiles, "PATCHER_GRAPHS": graphs}
    (patched, ours), (_, stocks) = both(workers, NEW, logits_and_casts, scenario, flags=flags)
    assert (COMPILED if compiles == "1" else TRACED) in parts(patched), reason(patched)
    assert (GRAPHS in parts(patched)) == (graphs == "1"), reason(patched)
    assert "casting once" in parts(patched), reason(patched)
    assert [casts for _, casts in ours[:4]][2:] == [0, 0]
    assert min(casts for _, casts in stocks) > 10
    for (actual, _), (expected, _) in zip(ours[:2], stocks, strict=False):
        assert (actual - expected).nan_to_num().abs().max() < 0.1


@pytest.mark.parametrize("graphs", ["0", "1"])
@pytest.mark.parametrize("setup", [{"dtype": "bfloat16"}, {"config": {"bf16": True}}], ids=["weights", "autocast"])
def test_rounding_in_half_precision_costs_no_part(workers, release, setup, graphs):
    run = workers(release, True)(training.train, sampled(**setup), flags={"PATCHER_GRAPHS": graphs})
    assert parts(run) >= EAGER | ({GRAPHS} if graphs == "1" else set()), reason(run)


def test_a_model_in_float64(train_both):
    patched, stock = train_both(NEW, sampled({"max_steps": 1}, dtype="float64"))
    assert_same_run(patched, stock)
    assert parts(patched) >= EAGER, reason(patched)


def test_lora_on_a_base_of_four_bits():
    path = f"{ROOT}{os.pathsep}{ROOT / '.stacks' / 'bitsandbytes'}"
    pair = {patched: Worker(NEW, patched, PYTHONPATH=path) for patched in (True, False)}
    try:
        patched, stock = both(
            lambda _, which: pair[which],
            NEW,
            train_on_four_bits,
            "float32",
            sampled(),
            flags={"PATCHER_COMPILE": "1", "PATCHER_DISABLE": "fusion"},
        )
    finally:
        for worker in pair.values():
            worker.close()
    assert_same_run(patched, stock)
    assert parts(patched) >= EAGER - {TRACED} | {COMPILED}, reason(patched)


def test_the_oldest_release_has_a_cache_without_layers(forks):
    scenario = sampled({"beta": 0.0, "max_completion_length": 40})
    del scenario.config["generation_kwargs"]
    patched, stock = (forks(OLDEST, each, train_with, scenario) for each in (True, False))
    assert_same_run(patched, stock)
    assert "shared prefill" in parts(patched), reason(patched)
    assert "without the static cache" in reason(patched)
