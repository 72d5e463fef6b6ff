"""Each row keeps its own pixels and token types, on old releases too."""

import functools
from unittest import mock

import pytest
import torch

from tests.setups.vision import FAMILIES, as_tensors, encode, vision_trainer
from tests.support import training
from tests.support.batches import ROWS, errors_against, padded
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.stacks import skip_before_torch_2_6
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW, OLD

_NO_IMAGES = [[]] * len(ROWS)
# The three rows with one text have different images. In pairs, the second model call has none.
_MIXED = [[1, 2, 3], [4], [], [], [5, 6]], [[1], [], [2], [3, 4], []]


def errors_with_images(family, images, batch_size=None, stale_offsets=False):
    import patcher

    trainer = vision_trainer(family, temperature=0.8)
    encoded = encode(family, [prompt for prompt, _ in ROWS], images)
    rows = [(prompt, completion) for prompt, (_, completion) in zip(encoded["input_ids"], ROWS, strict=True)]
    extras = _model_extras(encoded, padded(rows)[2])
    if any(images):
        extras["num_images"] = [len(each) for each in images]
    offsets = torch.tensor([[-3], [4], [9]])
    if stale_offsets:
        trainer.model.model.rope_deltas = offsets

    def each_row_alone(model, rows, temperature):
        if stale_offsets:
            assert model.model.rope_deltas is offsets
            model.model.rope_deltas = None
        scores = []
        for (prompt, completion), seeds in zip(ROWS, images, strict=True):
            own = encode(family, [prompt], [seeds])
            own_extras = _model_extras(own, len(completion))
            scores.append(
                training.scored_alone(_given(model, own_extras), own["input_ids"][0], completion, temperature)
            )
        return [torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in zip(*scores, strict=True)]

    return errors_against(each_row_alone, trainer, rows, batch_size=batch_size, **extras), patcher.status()


def _given(model, extras):
    call = functools.partial(model, **extras)
    call.device = model.device
    return call


def _model_extras(encoded, completion_width):
    extras = {name: value for name, value in as_tensors(encoded).items() if name not in ("input_ids", "attention_mask")}
    types = [name for name in extras if "token_type" in name]
    return extras | {name: torch.nn.functional.pad(extras[name], (0, completion_width)) for name in types}


@pytest.mark.parametrize(("images", "batch_size"), [(_MIXED[0], 2), (_MIXED[1], None)], ids=["in pairs", "at once"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("trusted")
def test_rows_with_none_one_or_several_images_equal_each_row_alone(workers, release, family, images, batch_size):
    if family == "gemma3":
        skip_before_torch_2_6("Gemma 3's mask")
    errors, status = workers(release, True)(errors_with_images, family, images, batch_size)
    assert status.features["head"][:2] == (True, "")
    assert status.features["packing"][:2] == (True, "only for position-wise modules, since the batch has images")
    assert status.features["sharing"][:2] == (True, "route: distinct tokens")
    assert max(errors.values()) < 2e-5, errors


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("trusted")
def test_text_alone_is_packed_and_shared_in_spite_of_its_token_types(workers, release, family):
    if family == "gemma3":
        skip_before_torch_2_6("Gemma 3's mask")
    errors, status = workers(release, True)(errors_with_images, family, _NO_IMAGES)
    assert status.features["sharing"].active, status
    assert max(errors.values()) < 2e-5, errors


@pytest.mark.parametrize(("images", "off"), [(_MIXED[0], ""), (_NO_IMAGES, ""), (_NO_IMAGES, "packing")])
@pytest.mark.usefixtures("trusted")
def test_rotary_offsets_left_by_generation_are_neither_used_nor_changed(workers, release, images, off):
    run = workers(release, True)
    errors, status = run(errors_with_images, "qwen2_5_vl", images, 2, True, flags={"PATCHER_DISABLE": off})
    assert status.features["head"].active
    assert max(errors.values()) < 2e-5, errors


def errors_with_embedded_types(highest):
    import patcher

    ids = padded()[0]
    types = ids % (highest + 1)

    def each_row_alone(model, rows, temperature):
        own_types = [torch.tensor([[*prompt, *completion]]) % (highest + 1) for prompt, completion in rows]
        scores = [
            training.scored_alone(_given(model, {"token_type_ids": own}), *row, temperature)
            for row, own in zip(rows, own_types, strict=True)
        ]
        return [torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in zip(*scores, strict=True)]

    trainer = build_trainer(Scenario(family="gpt2"))
    return errors_against(each_row_alone, trainer, ROWS, token_type_ids=types), patcher.status()


@pytest.mark.parametrize("highest", [0, 1])
@pytest.mark.usefixtures("trusted")
def test_token_types_that_the_model_reads_follow_their_tokens(workers, release, highest):
    errors, status = workers(release, True)(errors_with_embedded_types, highest)
    assert status.features["head"].active
    assert status.features["packing"].reason.endswith("since the model reads the batch's token_type_ids")
    assert max(errors.values()) < 2e-5, errors


def train_with_images(family, images):
    # The old policy's pass takes the whole generation batch, and so has to cut it.
    trainer = vision_trainer(family, images, num_iterations=2, num_generations=2, temperature=0.8)
    with mock.patch.object(training, "build_trainer", return_value=trainer):
        return training.train(Scenario())


_ONE_EACH, _SEVERAL = [[1], [2], [3], [4]], [[1, 2], [3], [4, 5, 6], []]


@pytest.mark.parametrize(
    ("version", "family", "images"),
    [(NEW, family, _SEVERAL) for family in FAMILIES]
    # Without a grid, TRL 0.24 takes one image for each row.
    + [(OLD, "qwen2_5_vl", _SEVERAL), (OLD, "gemma3", _ONE_EACH), (OLD, "llava", _ONE_EACH)],
)
def test_training_with_images_is_stocks(workers, version, family, images):
    if family == "gemma3":
        skip_before_torch_2_6("Gemma 3's mask")
    patched, stock = (workers(version, each)(train_with_images, family, images) for each in (True, False))
    assert_our_scorer_ran(patched, stock)
    assert active_features(patched) >= {"head", "native", "packing", "sharing", "skipping", "merging"}
    assert any(change.abs().max() > 1e-5 for name, change in stock.update.items() if "vis" in name)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
