"""The model's inputs beside tokens and mask: images and token types, and which part belongs to which row."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replacements._distributed.agreement import agreed, on_every_rank
from replacements._model.inspected import TOKEN_TYPES, Inspected
from replacements._probes.token_types import ignores_zeros
from replacements._step_aside import StepAside

IMAGE_TENSORS: tuple[str, ...] = ("pixel_values", "image_grid_thw", "image_sizes", "pixel_attention_mask")
IMAGE_TENSORS += ("spatial_shapes", "image_position_ids", "pixel_position_ids")
KNOWN = (*TOKEN_TYPES, *IMAGE_TENSORS, "num_images", "num_tiles")


class _Ragged(NamedTuple):
    values: Tensor
    counts: list[int]
    """How many entries of the first dimension each row has."""

    def of_rows(self, numbers: list[int]) -> Tensor:
        edges = [0, *accumulate(self.counts)]
        if numbers == list(range(numbers[0], numbers[-1] + 1)):
            return self.values[edges[numbers[0]] : edges[numbers[-1] + 1]]
        return torch.cat([self.values[edges[number] : edges[number + 1]] for number in numbers])


class Extras(NamedTuple):
    token_types: dict[str, Tensor]
    """Each is shaped like the token ids."""
    images: dict[str, _Ragged]
    blank: frozenset[int] = frozenset()
    """Beside rows with images, those whose pixels are only padding."""

    def pixels(self) -> list[int]:
        """The size of each row's images. Empty if the batch has none."""
        if not self.images:
            return []
        values, counts = self.images["pixel_values"]
        return [0 if row in self.blank else count * values[0].numel() for row, count in enumerate(counts)]

    def why_not_packed(self) -> str | None:
        if self.images:
            return "the batch has images"
        return f"the model reads the batch's {' and '.join(self.token_types)}" if self.token_types else None

    def images_of(self, numbers: list[int]) -> dict[str, Tensor]:
        """Nothing for rows without images: a vision tower cannot take an empty batch."""
        if self.blank.issuperset(numbers):
            return {}
        parts = {name: ragged.of_rows(numbers) for name, ragged in self.images.items()}
        return parts if parts and len(parts["pixel_values"]) else {}


NO_EXTRAS = Extras({}, {})


def read_extras(inspected: Inspected, input_ids: Tensor, optional: dict[str, Any]) -> Extras:
    """Raises StepAside for a layout that we do not know. `optional` holds the logprob method's other arguments."""
    found = token_types, images, _ = agreed(inspected.engine, lambda: _checked(input_ids, optional))
    only_text = not images and not any(types.any() for types in token_types.values())
    worth_a_probe = on_every_rank(inspected.engine, bool(token_types) and only_text)
    if worth_a_probe and ignores_zeros(inspected, tuple(token_types), input_ids.device):
        return NO_EXTRAS
    return found


def _checked(input_ids: Tensor, optional: dict[str, Any]) -> Extras:
    token_types = {name: optional[name] for name in TOKEN_TYPES if optional.get(name) is not None}
    for name, types in token_types.items():
        if not isinstance(types, Tensor) or types.shape != input_ids.shape:
            raise StepAside(f"the batch's {name} is not shaped like its token ids")
    images = images_by_row(optional, len(input_ids))
    if not _has_padded_rows(optional):
        return Extras(token_types, images)
    blank = frozenset((~optional["pixel_values"].flatten(1).any(1)).nonzero().flatten().tolist())
    return Extras(token_types, images, blank if len(blank) < len(input_ids) else frozenset())


def _has_padded_rows(given: dict[str, Any]) -> bool:
    """Idefics pads each row's images with zeros, to [rows, images, channels, height, width]."""
    others = (given.get(name) for name in ("image_sizes", "num_tiles", "image_grid_thw"))  # As LLaVA-NeXT has.
    return (
        given.get("pixel_values") is not None and given["pixel_values"].ndim == 5 and all(it is None for it in others)
    )


def images_by_row(optional: dict[str, Any], rows: int) -> dict[str, _Ragged]:
    given = {name: optional[name] for name in IMAGE_TENSORS if optional.get(name) is not None}
    if not given:
        return {}
    if "pixel_values" not in given or not all(isinstance(each, Tensor) and each.ndim for each in given.values()):
        raise StepAside("the batch's images are not laid out in a way that we know")
    one_each = [1] * rows
    images = _counts(optional, "num_images", rows) or one_each
    pixels = _pixel_counts(given, images, _counts(optional, "num_tiles", rows))
    counts = {"image_grid_thw": images, "image_sizes": images, "pixel_position_ids": one_each}
    counts["pixel_attention_mask"] = pixels if "spatial_shapes" in given else one_each
    result = {name: _Ragged(values, counts.get(name, pixels)) for name, values in given.items()}
    for name, ragged in result.items():
        if len(ragged.values) != sum(ragged.counts):
            raise StepAside(f"the batch's {name} has {len(ragged.values)} entries, which we cannot match to its rows")
    return result if sum(pixels) else {}


def take(batch: dict[str, Any], rows: slice | list[int]) -> dict[str, Any]:
    """These rows of every field, each with its own images."""

    def rows_of(values: Any) -> Any:
        if isinstance(values, list):
            return [values[row] for row in numbers]
        return values[rows] if isinstance(values, Tensor) and values.ndim else values

    count = len(batch["prompt_ids"])
    numbers = rows if isinstance(rows, list) else list(range(count))[rows]
    images = {name: ragged.of_rows(numbers) for name, ragged in images_by_row(batch, count).items()}
    return {name: values if name in IMAGE_TENSORS else rows_of(values) for name, values in batch.items()} | images


def _counts(optional: dict[str, Any], name: str, rows: int) -> list[int] | None:
    if optional.get(name) is None:
        return None
    if len(optional[name]) != rows:
        raise StepAside(f"the batch's {name} does not have one entry for each row")
    return [int(count) for count in optional[name]]


def _pixel_counts(given: dict[str, Tensor], images: list[int], tiles: list[int] | None) -> list[int]:
    """Processors stack pixels by patch, by tile, by image or by row."""
    pixels = given["pixel_values"]
    if "image_grid_thw" in given:
        if len(given["image_grid_thw"]) != sum(images):
            raise StepAside("the batch's image_grid_thw does not have one entry for each image")
        return [int(patches.sum()) for patches in given["image_grid_thw"].prod(-1).cpu().split(images)]
    if tiles is not None and "image_position_ids" not in given:
        return tiles
    return images if len(pixels) == sum(images) and not _has_padded_rows(given) else [1] * len(images)
