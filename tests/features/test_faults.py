"""Faults planted in our code must fail the comparisons, and a fault in a step must leave nothing behind."""

import traceback
from unittest import mock

import pytest
import torch

from tests.features.test_models import LONG_ROWS, PACKED
from tests.features.test_training import ONE_AT_A_TIME
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.scoring.test_models import errors_and_status
from tests.support import training
from tests.support.comparing import assert_same_update
from tests.support.training import Scenario, build_trainer, is_training
from tests.support.worker import NEW


def lose_the_prompts_gradient(even_in_probes=False):
    """Only a token's first copy sends its gradient back."""
    from replacements._layouts.gather import Gather

    right = Gather.__call__

    def gather(self, states):
        copies = right(self, states)
        in_a_probe = any(frame.name == "run_trial" for frame in traceback.extract_stack())
        if self._indices is None or (in_a_probe and not even_in_probes):
            return copies
        is_first = (self._indices[:, None] == self._indices).tril(-1).any(1).logical_not()
        return torch.where(is_first.view(-1, *[1] * (copies.ndim - 1)), copies, copies.detach())

    return mock.patch.object(Gather, "__call__", gather)


def serve_the_first_micro_batchs_scores():
    from replacements._step import chunk

    split = chunk._split
    return mock.patch.object(chunk, "_split", lambda *args: [(parts := split(*args))[0]] * len(parts))


def skip_negative_advantages():
    def wrong(trainer, inputs):
        return (inputs["advantages"] <= 0).tolist()

    return mock.patch("replacements._trl.loss_terms.idle_rows", wrong)


def leave_no_zero_gradient():
    from replacements._step.chunk import RunningChunk

    return mock.patch(
        "replacements._step.passes.RunningChunk", lambda merged, _, *others: RunningChunk(merged, False, *others)
    )


def regroup_whatever_the_loss():
    return mock.patch("replacements._trl.loss_terms.require_free_grouping")


def ignore_the_window():
    from replacements._layouts.visibility import Visibility

    return mock.patch("replacements._layouts.visibility.from_mask_function", return_value=Visibility())


def with_fault(plant, function, *args):
    with plant():
        return function(*args)


@pytest.mark.parametrize(
    ("plant", "scenario"),
    [
        (lose_the_prompts_gradient, Scenario(ONE_AT_A_TIME)),
        (serve_the_first_micro_batchs_scores, Scenario(ONE_AT_A_TIME)),
        (skip_negative_advantages, Scenario()),
        (leave_no_zero_gradient, Scenario(rewards="equal")),
        (regroup_whatever_the_loss, Scenario({"loss_type": "bnpo"})),
    ],
)
def test_a_planted_fault_fails_the_parity_check(workers, plant, scenario):
    faulty = workers(NEW, True)(with_fault, plant, training.train, scenario, flags={"PATCHER_MAX_TOKENS": "40"})
    stock = workers(NEW, False)(training.train, scenario)
    with pytest.raises(AssertionError):
        assert_same_update(faulty, stock)


def test_a_window_that_toy_rows_are_too_short_for_is_found_on_real_rows(workers):
    errors, status = workers(NEW, True)(with_fault, ignore_the_window, errors_and_status, PACKED["a window"], LONG_ROWS)
    assert "scores a real row" in status.features["packing"].reason
    assert max(errors.values()) < 2e-5


def check_an_interrupted_step(scenario, where):
    trainer = build_trainer(scenario)
    model = trainer.model
    layer, calls = model.model.layers[1].mlp, []

    def interrupt(place):
        calls.append(place)
        if place == where and calls.count(place) == 2:
            raise KeyboardInterrupt

    def inside(module, arguments):
        if is_training(model):
            interrupt("forward" if torch._C._current_graph_task_id() < 0 else "recomputation")

    layer.register_forward_pre_hook(inside)
    trainer.floating_point_ops = lambda inputs: interrupt("between") or 0  # The loop calls it after a micro-step.
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    state = trainer._patcher_state
    assert (state.step, state.loss_call) == (None, None)
    assert not {"compute_loss", "_prepare_inputs"} & vars(trainer).keys()
    assert "train" not in vars(model)
    assert model.config._attn_implementation == "sdpa"
    assert not model._forward_hooks
    assert not model.lm_head._forward_hooks
    assert "forward" not in vars(model.lm_head)
    assert all(each._gradient_checkpointing_func.func for each in model.model.layers)  # transformers' own partial


@pytest.mark.parametrize("checkpoints", [REENTRANT, NON_REENTRANT], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("where", ["forward", "recomputation", "between"])
@pytest.mark.usefixtures("trusted")
def test_an_exception_leaves_no_state_hook_or_swapped_attention(workers, release, checkpoints, where):
    scenario = Scenario(ONE_AT_A_TIME | checkpoints, prompt_lengths=(5, 9), rewards="distinct")
    workers(release, True)(check_an_interrupted_step, scenario, where)


def check_overlapping_swaps():
    from replacements._layouts.attention import packed_attention
    from replacements._layouts.prefix_tree import PrefixTree
    from replacements._model.patch import ModelPatch
    from replacements._probes.inspector import Inspector

    model = build_trainer(Scenario()).model
    patch = packed_attention(Inspector().for_scoring(model, model.device), PrefixTree([(5, 6)], share=False))
    first, second = (ModelPatch(patch.settings).applied() for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert model.config._attn_implementation != "sdpa"
    second.__exit__(None, None, None)
    assert model.config._attn_implementation == "sdpa"
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_recomputations_may_overlap_as_they_do_on_several_gpus(workers):
    workers(NEW, True)(check_overlapping_swaps)
