"""Regroups the rows of one optimizer step, so that those with one prompt run together.

TRL's buffer is left as it is. Rows move only among the micro-batches that the running window has yet to
serve from it, which is known, never predicted. No random number is drawn.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from patcher import _status
from replacements._packing.padding import why_padding_stays
from replacements._packing.rows import attended_tokens
from replacements._passes.extras import TOKEN_TYPES
from replacements._passes.sampling_masks import SAMPLING_MASK
from replacements._reporting import savings
from replacements._scoring.eligibility import inspect_for, require_enabled
from replacements._step_aside import StepAside
from replacements._trainer import loss_terms
from replacements._trainer.release import serves_every_micro_batch
from replacements._trainer.stock import STEP_METHODS, require_stock
from replacements._trainer.window import MicroBatch, running_window

_Inputs = dict[str, Any]


def micro_batch(trainer: Any, buffered: list[_Inputs], index: int) -> _Inputs:
    """Stands for `buffered[index]` in `_prepare_inputs`."""
    window = running_window(trainer)
    if window is None or window.remaining < 1:
        _status.report_off("the micro-batch was asked for outside a training step", "batching")
        return buffered[index]
    if not {"prompt_ids", "prompt_mask", "completion_ids"} <= buffered[index].keys():
        _status.report_off("the micro-batch is not laid out as TRL's are", "batching")
        return buffered[index]
    if not serves_every_micro_batch(trainer):
        _status.report_off("this release does not serve its micro-batches in order", "batching")
        return buffered[index]
    if window.planned_from is not buffered or index not in window.planned:
        batches = _arranged(trainer, buffered[index : index + window.remaining])
        window.planned, window.planned_from = dict(enumerate(batches, start=index)), buffered
    served = window.planned.pop(index).inputs
    savings.regrouped(buffered[index], served)
    return served


def _arranged(trainer: Any, buffered: list[_Inputs]) -> list[MicroBatch]:
    batches = [MicroBatch(inputs, attended_tokens(inputs["prompt_ids"], inputs["prompt_mask"])) for inputs in buffered]
    try:
        _check(trainer, buffered)
        batches = _regrouped(batches, _order(trainer, batches))
    except StepAside as reason:
        _status.report_off(str(reason), "batching")
    else:
        _status.report_on("batching")
    return batches


def _check(trainer: Any, buffered: list[_Inputs]) -> None:
    require_enabled("batching")
    prompt_ids = buffered[0]["prompt_ids"]
    try:
        optional = {SAMPLING_MASK: buffered[0].get(SAMPLING_MASK)}
        inspected = inspect_for(trainer, trainer.model, prompt_ids.device, optional)
    except StepAside:
        raise StepAside("needs the feature head") from None
    width = prompt_ids.size(1) + max(inputs["completion_ids"].size(1) for inputs in buffered)
    if reason := why_padding_stays(inspected, width, prompt_ids.device):
        raise StepAside(reason)
    # Every rank has to reach the probes above. From here on a rank may decide alone: it only reorders its own rows.
    require_stock(trainer, *STEP_METHODS)
    loss_terms.require_free_grouping(trainer, len(prompt_ids))
    loss_terms.require_plain_accumulation(trainer)
    if any(inputs.get("pixel_values") is not None for inputs in buffered):
        raise StepAside("the batch has images")


def _order(trainer: Any, batches: list[MicroBatch]) -> list[int]:
    """By prompt. Groups with nothing to train go last, and so fill micro-batches that need no backward pass."""
    prompts = [prompt for batch in batches for prompt in batch.prompts]
    try:
        idle = [flag for batch in batches for flag in loss_terms.rows_without_gradient(trainer, batch.inputs)]
    except StepAside:
        idle = [False] * len(prompts)
    trained = {prompt for prompt, flag in zip(prompts, idle, strict=True) if not flag}
    return sorted(range(len(prompts)), key=lambda row: (prompts[row] not in trained, prompts[row], idle[row]))


def _regrouped(batches: list[MicroBatch], order: list[int]) -> list[MicroBatch]:
    size = len(batches[0].prompts)
    if size == 1:
        return [batches[row] for row in order]
    if len(batches) == 1:
        return batches
    prompts = [prompt for batch in batches for prompt in batch.prompts]
    widths = [batch.inputs["completion_ids"].size(1) for batch in batches]
    fields = {
        name: _merged(name, [batch.inputs[name] for batch in batches], size, widths) for name in batches[0].inputs
    }
    groups = [order[start : start + size] for start in range(0, len(order), size)]
    return [
        MicroBatch({name: _take(values, rows) for name, values in fields.items()}, [prompts[row] for row in rows])
        for rows in groups
    ]


def _merged(name: str, parts: list[Any], size: int, widths: list[int]) -> Any:
    """One field of several micro-batches, as one of their rows."""
    if parts[0] is None or (isinstance(parts[0], Tensor) and parts[0].ndim == 0):
        return parts[0]
    if any(len(part) != size for part in parts):
        raise StepAside(f"the batch's {name} does not have one entry for each row")
    if not isinstance(parts[0], Tensor):
        return [value for part in parts for value in part]
    if [part.shape for part in parts] == [(size, width) for width in widths]:
        # TRL trims each micro-batch to its own longest completion.
        parts = [pad(part, (0, max(widths) - part.size(1))) for part in parts]
    elif name in TOKEN_TYPES:  # They span the prompt too.
        parts = [pad(part, (0, max(widths) - width)) for part, width in zip(parts, widths, strict=True)]
    elif name == SAMPLING_MASK:
        parts = [pad(part, (0, 0, 0, max(widths) - part.size(1)), value=-1) for part in parts]
    if len({part.shape for part in parts}) > 1:
        raise StepAside(f"the batch's {name} has another shape in each micro-batch")
    return torch.cat(parts)


def _take(values: Any, rows: list[int]) -> Any:
    if isinstance(values, list):
        return [values[row] for row in rows]
    return values if values is None or values.ndim == 0 else values[rows]
