"""Moves the rows of a batch between ranks, whose batches are padded to other widths."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed.exchange import Exchange
from replacements._model.inspected import TOKEN_TYPES
from replacements._scoring.extras import IMAGE_TENSORS, images_by_row, take
from replacements._scoring.sampling_masks import padding_of
from replacements._step_aside import require

Fields = dict[str, Any]
"""By the names of TRL's micro-batches."""
Shapes = dict[str, tuple[int, ...]]
"""Of one row, for each field that is padded."""


class Layout(NamedTuple):
    kinds: dict[str, str]
    """For each field, what has to be equal on all ranks."""
    shapes: Shapes
    element_bytes: dict[str, int]
    picture_bytes: list[int]
    """Of each row."""

    def row_bytes(self, shapes: Shapes) -> int:
        """Without its pictures."""
        return sum(math.prod(shapes[name]) * size for name, size in self.element_bytes.items())


def layout_of(batch: Fields) -> Layout:
    """Raises StepAside for a field that cannot move."""
    count = len(batch["prompt_ids"])
    layout, images = Layout({}, {}, {}, [0] * count), images_by_row(batch, count)
    for name, value in batch.items():
        if name in images:
            layout.kinds[name], entry = f"{value.dtype} {value.shape[1:]}", value[0].nbytes
            for row, entries in enumerate(images[name].counts):
                layout.picture_bytes[row] += entries * entry
        elif _is_for_all_rows(value):
            layout.kinds[name] = repr(value.item() if isinstance(value, Tensor) else value)
        elif isinstance(value, list):
            require([type(each) for each in value] == [int] * count, f"the batch's {name} cannot go to another rank")
            layout.kinds[name] = "counts"
        else:
            has_rows = isinstance(value, Tensor) and len(value) == count and name not in IMAGE_TENSORS
            require(has_rows and not value.requires_grad, f"the batch's {name} cannot go to another rank")
            layout.kinds[name] = f"{value.dtype} {value.ndim}"
            layout.shapes[name], layout.element_bytes[name] = tuple(value.shape[1:]), value.element_size()
    return layout


def widest(layouts: list[Layout]) -> Shapes:
    shapes = {name: tuple(map(max, *(each.shapes[name] for each in layouts))) for name in layouts[0].shapes}
    return shapes | {name: (width_of(shapes),) for name in TOKEN_TYPES if name in shapes}


def width_of(shapes: Shapes) -> int:
    return shapes["prompt_ids"][0] + shapes["completion_ids"][0]


def hosted(batch: Fields, shapes: Shapes, exchange: Exchange) -> Fields:
    """The rows that this rank is to run, and one filler: a row of its own, with nothing to score or to train."""
    left = shapes["prompt_ids"][0] - batch["prompt_ids"].size(1)
    batch = batch | {name: _padded(name, batch[name], shape, left) for name, shape in shapes.items()}
    images, result = images_by_row(batch, len(batch["prompt_ids"])), dict(batch)
    filler = take(batch, [int(batch["prompt_mask"].sum(1).argmin())])  # On some routes its prompt runs.
    for name, value in sorted(batch.items()):
        if name in images:
            result[name] = torch.cat([exchange.send_ragged(*images[name]), filler[name]])
        elif isinstance(value, list):
            result[name] = exchange.send(torch.tensor(value)).tolist() + filler[name]
        elif name in shapes:
            result[name] = torch.cat([exchange.send(value), filler[name]])
    return blanked(result, len(result["prompt_ids"]) - 1)


def blanked(batch: Fields, start: int) -> Fields:
    """Makes fillers of the rows from `start` on, in place. A loss gives them exactly zero, as it does a masked row."""
    for name, value in batch.items():
        has_rows = isinstance(value, Tensor) and value.ndim > 0 and name not in IMAGE_TENSORS
        if has_rows and (name == "completion_mask" or value.is_floating_point()) and not name.startswith("prompt_"):
            value[start:] = 0
    return batch


def _is_for_all_rows(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str) or (isinstance(value, Tensor) and value.ndim == 0)


def _padded(name: str, values: Tensor, shape: tuple[int, ...], left: int) -> Tensor:
    """Prompts end in one column. Token types cover the prompt and the completion."""
    missing = [wanted - size for wanted, size in zip(shape, values.shape[1:], strict=True)]
    if not any(missing):
        return values
    before = left if name in ("prompt_ids", "prompt_mask", *TOKEN_TYPES) else 0
    sides = [side for each in reversed(missing[1:]) for side in (0, each)] + [before, missing[0] - before]
    return nn.functional.pad(values, sides, value=padding_of(name))
