"""Proves, on one real picture, that a model's vision tower encodes each picture of a batch on its own."""

import functools
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from replacements._layouts.tower_calls import TowerCall, patches_of
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules
from replacements._model.patch import Forward, around
from replacements._probes.harness import probing
from replacements._probes.tolerance import BIAS, GROSS, TOLERANCE, relative_errors
from replacements._step_aside import StepAside, require, step_aside_if

_SAME_SHAPES = BIAS * TOLERANCE[torch.float32].output  # Equal shapes round alike in any precision.
_MIXES = "the model's vision tower mixes the pictures of a call"


class _SeenEnough(Exception):
    """Ends the probe's call at the tower."""


def candidates(inspected: Inspected) -> list[int]:
    """The outermost models inside this one that do not embed its tokens, by their place in `Modules.all`."""
    from transformers import PreTrainedModel

    def find() -> list[int]:
        model: Any = inspected.model
        parts = inspected.modules.of_class(lambda kind: issubclass(kind, PreTrainedModel))
        others = [part for part in parts if model.get_input_embeddings() not in Modules(part).all]
        inner = {each for part in others for each in Modules(part).all[1:]}
        return [inspected.modules.all.index(part) for part in others if part not in inner]

    return inspected.findings.once("possible towers", find, on_this_rank=True)


def find_towers(inspected: Inspected, row: dict[str, Tensor]) -> tuple[int, ...]:
    """Those that need only the distinct pictures. Raises StepAside if a picture may depend on the others of its call.

    `row` is the model's input for one row with a picture.
    """
    require_no_batch_norm(inspected)
    modules, sharded = inspected.modules.all, inspected.findings.engine.joint_forward
    verdicts: dict[int, bool | str] = {}

    def examine(number: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        try:
            verdicts[number] = splits(TowerCall(forward, args, kwargs))
        except StepAside as reason:
            verdicts[number] = str(reason)
        if len(verdicts) == len(forwards) and not sharded:  # An engine has to see the call end.
            raise _SeenEnough
        return forward(*args, **kwargs)

    forwards = {modules[at]: functools.partial(examine, at) for at in candidates(inspected)}
    if forwards:
        with (
            probing(inspected.model, row["input_ids"].device, "a probe of its vision tower"),
            around(forwards).applied(),
            nullcontext() if isinstance(inspected.head, str) else inspected.states_given_to(lambda it: (it.clone(),)),
            suppress(_SeenEnough),
        ):
            inspected.model(**row, use_cache=False)
    step_aside_if(next((each for each in verdicts.values() if isinstance(each, str)), None))
    return tuple(number for number, is_split in verdicts.items() if is_split)


def require_no_batch_norm(inspected: Inspected) -> None:
    norms = inspected.modules.of_class(lambda kind: issubclass(kind, nn.modules.batchnorm._BatchNorm))
    require(not any(each.training for each in norms), "the model normalises over the pictures of each call")


def splits(call: TowerCall) -> bool:
    """Whether the output lists one picture after another, and a picture's size tells which part is its own."""
    picture = min(call.pictures, key=lambda each: each[0].numel())
    other = 0.3 - picture[0].flip(-1), *picture[1:]
    alone, twice, after_other = (call.whole([*before, picture]).tensors for before in ((), (picture,), (other,)))
    is_listed = True
    for own, both, mixed in zip(alone, twice, after_other, strict=True):
        if own.ndim and both.shape == mixed.shape == (2 * len(own), *own.shape[1:]):
            same_shapes = _gap(mixed[len(own) :], both[len(own) :]) <= _SAME_SHAPES
            require(same_shapes and _gap(both, torch.cat([own, own])) <= GROSS, _MIXES)
        else:  # Wherever the second picture's half is, it has not moved.
            unmoved = (mixed - both).abs() <= _SAME_SHAPES * both.abs().max()
            require(2 * unmoved.sum() >= unmoved.numel(), _MIXES)
            is_listed = False
    return is_listed and all(patches_of([picture])[0] % len(own) == 0 for own in alone)


def _gap(actual: Tensor, expected: Tensor) -> float:
    return float(relative_errors(actual.reshape(1, -1), expected.reshape(1, -1)))
