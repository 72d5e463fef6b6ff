"""Training with pictures, through real processors: stock's update, with each distinct picture encoded once."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.operators import Operators
from tests.setups.processors import FAMILIES, picture_trainer, tower_of
from tests.support import training
from tests.support.comparing import (
    active_features,
    assert_our_scorer_ran,
    assert_same_logs,
    assert_same_update,
    relative_error,
)
from tests.support.stacks import skip_before_torch_2_6
from tests.support.training import Scenario
from tests.support.worker import NEW

_EVERYTHING = {"head", "native", "packing", "sharing", "skipping", "batching", "merging"}
# The first two have one text and different pictures. Picture 2 is in two prompts.
_MIXED = [[1, 2], [3], [], [4, 2, 5]]
_ONE_EACH = [[1], [7], [13], [19]]  # Of one size.
# Stock TRL fails on a micro-batch without any picture.
_IN_EIGHTS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
_ALL_AT_ONCE = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}

pytestmark = pytest.mark.usefixtures("trusted")  # A tower's `forward` is replaced, to count its pixels.


def train_on_pictures(family, pictures, change=None, **settings):
    """The run, and the pixels that the tower's first layer got, with and without a gradient."""
    trainer, pixels = picture_trainer(family, pictures, temperature=0.8, **settings), Counter()
    layers = (
        each
        for each in tower_of(trainer.model).modules()
        if "Conv" in type(each).__name__ or "Linear" in type(each).__name__
    )
    first = next(layers)
    forward = first.forward

    def counted(values):  # A hook would keep the probes from using NaN.
        pixels[torch.is_grad_enabled()] += values.numel() * training.is_training(trainer.model)
        return forward(values)

    first.forward = counted
    with (
        mock.patch.object(training, "build_trainer", return_value=trainer),
        change(trainer) if change else contextlib.nullcontext(),
    ):
        return training.train(Scenario()), pixels


@pytest.fixture
def both(workers):
    def run(*args, flags=None, **settings):
        skip_before_torch_2_6("the masks of models with pictures")
        patched, stock = workers(NEW, True), workers(NEW, False)
        patched.start(train_on_pictures, *args, **settings, flags=flags)
        try:
            theirs = stock(train_on_pictures, *args, **settings)
        finally:
            ours = patched.finish()
        assert_our_scorer_ran(ours[0], theirs[0])
        assert_same_update(ours[0], theirs[0])
        assert_same_logs(ours[0], theirs[0])
        return ours[0], ours[1], theirs[1]

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_with_none_one_or_several_pictures_train_a_tower_as_stock_does(both, family):
    run, ours, theirs = both(family, _MIXED, tied=[1], gradient_checkpointing=True, **_ALL_AT_ONCE)
    assert active_features(run) == _EVERYTHING - ({"batching"} if family == "idefics3" else set())
    assert run.status.features["sharing"].reason == "route: distinct tokens"
    assert any(change.abs().max() > 1e-5 for name, change in run.update.items() if "vis" in name)
    assert run.logs[0]["patcher/tokens_saved"] > 0.4
    assert run.logs[0]["patcher/backward_passes_saved"] > 0
    assert 0 < ours.total() <= theirs.total() / 4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_frozen_tower_encodes_each_picture_once_a_step_and_has_no_backward_pass(both, family):
    # The old policy's pass and the update see the same pictures.
    settings = {"gradient_checkpointing": True, "steps_per_generation": 8, "max_steps": 1, **_ALL_AT_ONCE}
    _, ours, theirs = both(family, _ONE_EACH * 2, trains="text", **settings)
    assert theirs[True] > 0
    assert (ours[True], ours[False]) == (0, theirs[False] / 8)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_adapters_in_the_tower_are_off_for_the_reference_and_on_for_the_policy(both, family):
    _, ours, theirs = both(family, _MIXED, trains="lora", beta=0.1, num_iterations=2, **_IN_EIGHTS)
    assert 0 < ours.total() <= theirs.total() / 4


@pytest.mark.parametrize("tokens", ["1", "150"])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "llava"])
def test_pictures_follow_their_rows_into_other_micro_batches(both, family, tokens):
    settings = _IN_EIGHTS | {"gradient_accumulation_steps": 4, "tied": [2, 5], "max_steps": 1}
    pictures = [[1, 2], [3], [7] if family == "idefics3" else [], [4, 2, 5], *_ONE_EACH]
    run, ours, theirs = both(family, pictures, flags={"PATCHER_MAX_TOKENS": tokens}, **settings)
    assert run.logs[0]["patcher/model_calls"] > 1
    assert 0 < ours.total() <= theirs.total() / 2


@pytest.mark.parametrize("tied", [[0, 1, 3], [0, 1, 2, 3]], ids=["only text trains", "nothing trains"])
def test_a_tower_that_no_row_trains_gets_zeros_as_under_stock(both, tied):
    run, _, _ = both(
        "qwen2_5_vl", _MIXED, tied=tied, optim="adamw_torch", weight_decay=0.5, max_steps=1, **_ALL_AT_ONCE
    )
    assert run.logs[0]["patcher/backward_passes_saved"] >= 0.5
    tower = [gradient for name, gradient in run.gradients[0].items() if "visual" in name]
    assert tower
    assert not any(each.any() for each in tower)


def test_rows_whose_pixels_are_only_padding_can_be_skipped(both):
    run, _, _ = both("idefics3", _MIXED, tied=[2], **_IN_EIGHTS)
    assert run.logs[0]["patcher/backward_passes_saved"] == 0.25


@contextlib.contextmanager
def centring_pictures(trainer):
    tower = tower_of(trainer.model)
    with tower.post_layernorm.register_forward_hook(lambda _, __, states: states - states.mean(0)):
        yield


def test_a_tower_that_mixes_pictures_gets_them_all(both):
    run, ours, theirs = both("gemma3", _ONE_EACH, centring_pictures, tied=[1], **_ALL_AT_ONCE)
    assert run.status.features["packing"].reason == "the model's vision tower mixes the pictures of a call"
    assert ours == theirs


@contextlib.contextmanager
def normalising_batches(trainer):
    embeddings = tower_of(trainer.model).embeddings
    embeddings.norm = torch.nn.BatchNorm1d(16, affine=False)
    with embeddings.register_forward_hook(lambda module, _, states: module.norm(states)):
        yield


def test_batch_normalisation_keeps_trls_own_calls(both):
    run, ours, theirs = both("gemma3", _ONE_EACH, normalising_batches, tied=[1], **_ALL_AT_ONCE)
    assert active_features(run) == {"head", "native"}
    assert ours == theirs


def test_a_frozen_tower_with_dropout_draws_anew_in_each_pass(workers):
    settings = {"steps_per_generation": 8, "max_steps": 1, "tower": {"attention_dropout": 0.5}, **_ALL_AT_ONCE}
    noisy, quiet = (
        workers(NEW, True)(train_on_pictures, "gemma3", _ONE_EACH * 2, trains="text", **settings | change)[1]
        for change in ({}, {"tower": {}})
    )
    assert noisy[False] > quiet[False] > 0


def confusing_pictures(trainer):
    from replacements._model.content import Content

    return mock.patch.multiple(Content, __hash__=lambda self: 0, __eq__=lambda self, other: True)


def test_one_picture_served_for_another_would_show(workers):
    wrong, _ = workers(NEW, True)(train_on_pictures, "llava", _ONE_EACH, confusing_pictures, **_ALL_AT_ONCE)
    stock, _ = workers(NEW, False)(train_on_pictures, "llava", _ONE_EACH, **_ALL_AT_ONCE)
    assert relative_error(wrong.update, stock.update) > 0.1


def test_pictures_with_equal_checksums_differ():
    from replacements._model.content import contents

    pixels = torch.tensor([[1.0, 2.0, torch.nan], [2.0, 1.0, torch.nan], [1.0, 2.0, torch.nan]])
    first, moved, again = contents([pixels], [[1] * 3])
    assert hash(first) == hash(moved)
    assert first == again != moved


_ENTRY = st.lists(st.integers(0, 1), min_size=2, max_size=2)


@given(
    st.lists(st.tuples(st.lists(_ENTRY, max_size=2), st.booleans()), min_size=1, max_size=9), st.sampled_from([9, 999])
)
def test_contents_are_equal_where_all_their_entries_are(items, block):
    from replacements._model import content

    pixels = torch.tensor([entry for entries, _ in items for entry in entries], dtype=torch.float32).view(-1, 2)
    counts = [[len(entries) for entries, _ in items], [1] * len(items)]
    with mock.patch.object(content, "_BLOCK_BYTES", block):
        found = content.contents([pixels, torch.tensor([flag for _, flag in items])], counts)
    assert [found.index(each) for each in found] == [items.index(each) for each in items]


def count_operators(family, pictures):
    with Operators() as operators:
        train_on_pictures(family, pictures, max_steps=1, per_device_train_batch_size=16, gradient_accumulation_steps=1)
    return operators.count


@pytest.mark.parametrize("family", ["gemma4", "idefics3"])
def test_more_pictures_add_few_more_operators_than_under_stock(workers, family):
    def added(patched):
        few, many = ([[6 * (count * row + at) for at in range(count)] for row in range(4)] for count in (1, 3))
        return workers(NEW, patched)(count_operators, family, many) - workers(NEW, patched)(
            count_operators, family, few
        )

    assert added(True) < added(False) + 40 * 8


def test_experts_with_their_routers_loss(both):
    run, ours, theirs = both("qwen3_vl_moe", _ONE_EACH, router_aux_loss_coef=2.0, pad_to_multiple_of=16, **_ALL_AT_ONCE)
    assert run.logs[0]["aux_loss"] > 0
    assert 0 < ours.total() <= theirs.total() / 4


@contextlib.contextmanager
def noise_in_the_projector(trainer):
    """Fails unless a group's rows reach the first layer alike."""
    model, seen = trainer.model.model, []

    def check(module, args):
        if module.training and torch.is_grad_enabled() and len(args[0]) == 16:
            seen.append(len(args[0][:, 1].unique(dim=0)))

    with (
        model.multi_modal_projector.register_forward_hook(lambda _, __, out: torch.dropout(out, 0.5, train=True)),
        model.language_model.layers[0].input_layernorm.register_forward_pre_hook(check),
    ):
        yield
    assert seen == [4]


def test_a_shared_picture_has_one_draw_of_the_projectors_dropout(workers):
    workers(NEW, True)(train_on_pictures, "llava", _ONE_EACH, noise_in_the_projector, max_steps=1, **_ALL_AT_ONCE)
