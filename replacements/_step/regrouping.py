"""Moves rows between the micro-batches of one optimizer step, without moving any logged metric."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._model.swap import swapped
from replacements._scoring.extras import IMAGE_TENSORS, take
from replacements._scoring.sampling_masks import padding_of
from replacements._step.chunk import Returned
from replacements._step.protocol import Inputs, Trainer
from replacements._step_aside import StepAside

_FIELDS = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask"}


class MicroBatch(NamedTuple):
    inputs: Inputs
    attributes: dict[str, Any]
    """The trainer's, such as `_step`, as they were in its own micro-step."""


def is_plain_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not value.requires_grad


def in_micro_batches(rows: Inputs, like: list[MicroBatch]) -> list[MicroBatch]:
    size = len(rows["prompt_ids"]) // len(like)
    return [each._replace(inputs=take(rows, slice(at * size, (at + 1) * size))) for at, each in enumerate(like)]


def stacked(batches: list[Inputs]) -> Inputs:
    """The micro-batches of one generation batch, as one batch. Raises StepAside for a field that has no rows."""
    if any(inputs.keys() != batches[0].keys() or not inputs.keys() >= _FIELDS for inputs in batches):
        raise StepAside("the micro-batches are not laid out as TRL's are")
    size = len(batches[0]["prompt_ids"])
    return {name: _joined(name, [inputs[name] for inputs in batches], size) for name in batches[0]}


def _joined(name: str, parts: list[Any], size: int) -> Any:
    if len(parts) == 1 or parts[0] is None or (isinstance(parts[0], Tensor) and parts[0].ndim == 0):
        return parts[0]
    if name in IMAGE_TENSORS:
        if not all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            raise StepAside(f"the batch's {name} has another shape in each micro-batch")
        return torch.cat(parts)
    if any(not isinstance(part, Tensor | list) or len(part) != size for part in parts):
        raise StepAside(f"the batch's {name} does not have one entry for each row")
    if isinstance(parts[0], list):
        return [value for part in parts for value in part]
    if len({part.shape[2:] for part in parts}) > 1:
        raise StepAside(f"the batch's {name} has another shape in each micro-batch")
    if len({part.shape for part in parts}) > 1:  # TRL trims each micro-batch to its own longest completion.
        width, filler = max(part.size(1) for part in parts), padding_of(name)
        parts = [
            nn.functional.pad(part, (0, 0) * (part.ndim - 2) + (0, width - part.size(1)), value=filler)
            for part in parts
        ]
    return torch.cat(parts)


def with_what_has_changed(trainer: Trainer, waiting: list[MicroBatch]) -> list[MicroBatch]:
    """Of the attributes that they noted, only those that their micro-steps did not all see as they are now."""
    now = vars(trainer)
    changed = {name for each in waiting for name, value in each.attributes.items() if now.get(name) is not value}
    return [
        each._replace(attributes={name: each.attributes[name] for name in changed & each.attributes.keys()})
        for each in waiting
    ]


@contextmanager
def as_in_micro_step(trainer: Trainer, attributes: dict[str, Any], ends_step: bool) -> Iterator[None]:
    accelerator = trainer.accelerator
    before, accelerator.sync_gradients = accelerator.sync_gradients, ends_step
    try:
        with ExitStack() as swaps:
            for name, value in attributes.items():
                swaps.enter_context(swapped(name, [(trainer, value)]))
            yield
    finally:
        accelerator.sync_gradients = before


def rearranged(returned: list[Returned], rearrange: Callable[[tuple[Any, ...]], list[Any]]) -> list[Returned]:
    """`rearrange` gets one result of one call, for all the micro-batches, and gives it for the new ones."""
    calls = [zip(*map(rearrange, zip(*call, strict=True)), strict=True) for call in zip(*returned, strict=True)]
    return [list(each) for each in zip(*calls, strict=True)]


def in_trls_order(returned: list[Returned], order: list[int] | None, originals: list[MicroBatch]) -> list[Returned]:
    """`returned` is what the logprob method gave each regrouped micro-batch, and `order` their rows' numbers."""
    if order is not None:
        back, size = torch.tensor(order).argsort(), len(order) // len(originals)

        def sorted_back(parts: tuple[Any, ...]) -> list[Any]:
            if parts[0] is None:
                return list(parts)
            if parts[0].ndim == 0:  # A router's loss, which allows regrouping only at a batch of 1.
                return list(torch.stack(parts)[back])
            return list(torch.cat(parts)[back].split(size))

        returned = rearranged(returned, sorted_back)
    widths = (each.inputs["completion_ids"].size(1) for each in originals)
    return [
        [tuple(it if it is None or it.ndim == 0 else it[:, :width] for it in call) for call in scores]
        for scores, width in zip(returned, widths, strict=True)
    ]
