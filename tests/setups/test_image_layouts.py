"""Which entries of a batch's images belong to which row."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from replacements._distributed.engine import PLAIN
from replacements._scoring.extras import read_extras
from replacements._step_aside import StepAside

_ONE_PROCESS = SimpleNamespace(engine=PLAIN)


def _marked(counts, *shape):
    """Each entry holds the number of its row, from 1."""
    owners = torch.arange(1, len(counts) + 1).repeat_interleave(torch.tensor(counts))
    return owners.view(-1, *[1] * len(shape)).expand(-1, *shape)


def _layouts(images):
    tiles, rows = [3 * count for count in images], [1] * len(images)
    by_tile = {"num_tiles": tiles, "pixel_values": _marked(tiles, 3, 2, 2)}
    return {
        "by image": {"pixel_values": _marked(images, 3, 2, 2)},
        "with sizes": {"pixel_values": _marked(images, 2, 3, 2, 2), "image_sizes": _marked(images, 2)},
        "with positions": {"pixel_values": _marked(images, 4, 6), "image_position_ids": _marked(images, 4, 2)},
        "by tile": by_tile,
        "with shapes": by_tile | {"spatial_shapes": _marked(tiles, 2), "pixel_attention_mask": _marked(tiles, 4)},
        "by row": {"pixel_values": _marked(rows, 3, 3, 2, 2), "pixel_attention_mask": _marked(rows, 3, 2, 2)},
    }


@given(images=st.lists(st.integers(0, 3), min_size=1, max_size=5).filter(any), data=st.data())
def test_every_layout_gives_rows_their_own_entries(images, data):
    numbers = sorted(data.draw(st.sets(st.sampled_from(range(len(images))), min_size=1)))
    for layout in _layouts(images).values():
        cut = read_extras(_ONE_PROCESS, torch.zeros(len(images), 4), layout | {"num_images": images}).images_of(numbers)
        tensors = {name: value for name, value in layout.items() if name != "num_tiles"}
        own = {
            name: each[torch.isin(each.flatten(1)[:, 0], torch.tensor(numbers) + 1)] for name, each in tensors.items()
        }
        torch.testing.assert_close(cut, own if len(own["pixel_values"]) else {})


@pytest.mark.parametrize(
    ("optional", "reason"),
    [
        ({"pixel_values": [torch.zeros(3, 2, 2)] * 2}, "not laid out in a way that we know"),
        ({"image_grid_thw": torch.ones(2, 3)}, "not laid out in a way that we know"),
        ({"pixel_values": torch.zeros(2, 3), "num_images": [2]}, "num_images does not have one entry for each row"),
        ({"pixel_values": torch.zeros(2, 3), "image_grid_thw": torch.ones(3, 3)}, "one entry for each image"),
        ({"pixel_values": torch.zeros(5, 3), "image_grid_thw": torch.ones(2, 3)}, "pixel_values has 5 entries"),
        ({"token_type_ids": torch.zeros(2, 3)}, "not shaped like its token ids"),
    ],
)
def test_an_unknown_layout_is_left_to_trl(optional, reason):
    with pytest.raises(StepAside, match=reason):
        read_extras(_ONE_PROCESS, torch.zeros(2, 4), optional)
