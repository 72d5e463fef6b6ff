"""Training in half precision, which is what reaches flash attention. On a CPU a stand-in plays that kernel.

Two roundings of one update differ, so both are held against stock TRL's update in float32.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch

from tests.features.test_training import FEATURES, ONE_AT_A_TIME
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, relative_error
from tests.support.flash import flash_on_a_cpu
from tests.support.models import DEVICE
from tests.support.training import Scenario
from tests.support.worker import NEW

# Rows that cross the kernel's blocks of 128, padded as TRL pads them on this device.
_CONFIG = {"max_steps": 1, "max_completion_length": 150, "pad_to_multiple_of": "auto"}
_ROWS = {"prompt_lengths": (20, 140), "completion_lengths": (1, 150), "system_prompt": 7}
_ONE_KEY_HEAD = {"num_key_value_heads": 1, "sliding_window": 33, "head_dim": 64}
SETUPS = {
    "plain": Scenario(_CONFIG, **_ROWS),
    "lora, one row at a time": Scenario(
        _CONFIG | ONE_AT_A_TIME | NON_REENTRANT, "qwen3", {"head_dim": 128}, {}, **_ROWS
    ),
    "one key head and a window": Scenario(_CONFIG | REENTRANT, "mistral", _ONE_KEY_HEAD, **_ROWS),
    "the old policy and a reference": Scenario(
        _CONFIG | {"beta": 0.1, "num_iterations": 2}, "mistral", _ONE_KEY_HEAD, {}, **_ROWS
    ),
}
PRECISIONS = {"bfloat16": ("bfloat16", False), "autocast": ("float32", True), "float16": ("float16", False)}


def rounded_to(dtype, trainer):
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            parameter.copy_(parameter.to(dtype))


def train_and_count_flash(scenario):
    """The tokens of each launch. The self-check's and the probes' are few."""
    from replacements._layouts.flash import FlashAttention

    with (
        flash_on_a_cpu() if DEVICE == "cpu" else contextlib.nullcontext(),
        mock.patch.object(FlashAttention, "__call__", autospec=True, side_effect=FlashAttention.__call__) as launches,
    ):
        run = training.train(scenario)
    return run, {len(call.args[1]) for call in launches.call_args_list}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("setup", SETUPS)
def test_the_update_is_as_near_the_true_one_as_stocks(workers, setup, precision):
    (dtype, autocast), scenario = PRECISIONS[precision], SETUPS[setup]
    same_weights = functools.partial(rounded_to, getattr(torch, dtype))
    half = dataclasses.replace(
        scenario, config=scenario.config | {"bf16": autocast}, dtype=dtype, customise=same_weights
    )
    patched, flash_tokens = workers(NEW, True)(train_and_count_flash, half)
    stock = workers(NEW, False)(training.train, half)
    truth = workers(NEW, False)(training.train, dataclasses.replace(scenario, customise=same_weights))

    assert_our_scorer_ran(patched, stock)
    assert active_features(patched) >= FEATURES - ({"skipping"} if "beta" in scenario.config else set()), patched.status
    assert flash_tokens >= set(patched.calls)
    ours, theirs = (relative_error(run.gradients[0], truth.gradients[0]) for run in (patched, stock))
    print(f"\n| {setup} | {precision} | patched {ours:.1e} | stock {theirs:.1e} |")
    assert 0 < ours < 1.5 * theirs < 0.5
