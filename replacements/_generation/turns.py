"""Keeps each finished row's cache, so that the next turn of a tool loop prefills only what was added to it."""

import bisect
import functools
import heapq
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from replacements._generation.cache import KEYS, has_keys, require_known_layers, window_of
from replacements._generation.decoder_call import EMBEDDINGS, DecoderCall
from replacements._layouts.prefix_tree import Indices
from replacements._scoring.inputs import is_misread
from replacements._step_aside import StepAside, require

_STATES = ("conv_states", "recurrent_states")
_LENGTHS = ("cumulative_length", "cumulative_length_linear")


class Kept(NamedTuple):
    """One row of an earlier turn."""

    tokens: Indices
    """Those that its layers have seen."""
    prompt: Tensor | None
    """The prompt's embeddings, where pictures may be among them."""
    layers: list[Any]

    def can_rewind_to(self, length: int) -> bool:
        """A recurrent state cannot forget tokens, and a sliding layer has dropped the keys that it would need."""
        dropped = len(self.tokens) - length

        def can(layer: Any) -> bool:
            recurrent = any(hasattr(layer, name) for name in _STATES)
            return not recurrent and len(self.tokens) < (window_of(layer) or np.inf)

        return dropped == 0 or all(map(can, self.layers))


class _Group(NamedTuple):
    """Rows that share a call, which runs their last `columns`."""

    rows: list[int]
    columns: int


class Plan(NamedTuple):
    earlier: list[Kept]
    """What each row goes on from."""
    lengths: list[int]
    groups: list[_Group]
    cost: float
    """In tokens. Calls beyond the first count too."""


class Continued(NamedTuple):
    output: Any
    rows: list[int]
    """The order that the output and the cache have them in."""
    tokens: int


def row_of(cache: Any, row: int, *, as_views: bool) -> list[Any]:
    """Views of keys would keep a buffer alive that decoding may replace. A step overwrites states in place."""

    def copied(tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][row : row + 1].clone()

    keys = (lambda tensors: tensors[0][row : row + 1]) if as_views else copied
    return [_combined([layer], keys, copied) for layer in cache.layers]


def planned(call: DecoderCall, rows: list[list[int]], kept: list[Kept], call_cost: float, *, one_call: bool) -> Plan:
    """`rows` are the call's tokens without padding. The kept layers need not be filled yet."""
    require_known_layers(call.cache)
    left_padded = call.attended is None or bool((call.attended[:, 1:] >= call.attended[:, :-1]).all())
    require(left_padded, "the prompts are not padded on the left")
    kept = sorted(kept, key=lambda each: _sort_key(each.tokens))
    earlier, reusable = zip(*(_best(kept, call, number, row) for number, row in enumerate(rows)), strict=True)
    lengths = [len(row) for row in rows]
    groups = _groups(earlier, reusable, lengths, np.inf if one_call else call_cost)
    is_one_call = len(groups) == 1 and not is_misread(groups[0].columns)
    require(is_one_call or not one_call, "the turn needs several calls, and ranks have to make the same")
    require(groups[0].columns <= call.columns_of_text(), "the turn brings a new picture")
    cost = _tokens(groups) + (len(groups) - 1) * call_cost
    return Plan(list(earlier), lengths, groups, cost if groups[0].columns < call.tokens.size(1) else np.inf)


def _tokens(groups: list[_Group]) -> int:
    return sum(len(group.rows) * group.columns for group in groups)


def continued(forward: Callable[..., Any], call: DecoderCall, plan: Plan) -> Continued:
    """Fills the call's empty cache. The plan lets go of each kept layer as soon as that has been copied."""
    groups, width = plan.groups, call.tokens.size(1)
    own = [(list(each.layers), len(each.tokens)) for each in plan.earlier]
    plan.earlier.clear()
    outputs, filled = [], []
    for members, columns in groups:
        dropped = [own[row][1] - plan.lengths[row] + columns for row in members]
        cache = copy(call.cache)
        cache.layers = _stacked([own[row][0] for row in members], dropped, width - columns)
        part = call.rows(call.tokens.new_tensor(members)).having(cache)
        outputs.append(part.run_columns(forward, width - columns, width))
        filled.append(cache.layers)
    call.cache.layers = _stacked(filled, [0] * len(filled), width) if filled[1:] else filled[0]
    output = outputs[-1]
    output["last_hidden_state"] = torch.cat([each.last_hidden_state[:, -1:] for each in outputs])
    for name in [name for name, value in output.items() if value is cache]:
        output[name] = call.cache
    return Continued(output, [row for group in groups for row in group.rows], _tokens(groups))


def prompt_embeddings(call: DecoderCall, number: int, length: int) -> Tensor | None:
    embeddings = call.arguments.get(EMBEDDINGS)
    return None if embeddings is None else embeddings[number, -length:]


def _sort_key(tokens: Indices) -> bytes:
    return tokens.astype(np.int64).tobytes()


def _best(kept: list[Kept], call: DecoderCall, number: int, row: list[int]) -> tuple[Kept, int]:
    """The earlier row that shares the longest prefix with this one, and that length. `kept` is sorted."""
    tokens, embeddings = np.array(row[:-1]), prompt_embeddings(call, number, len(row))  # One token has to run.

    def common(other: Kept) -> int:
        length = min(len(tokens), len(other.tokens))
        differs = tokens[:length] != other.tokens[:length]
        return int(differs.argmax()) if differs.any() else length

    # From the row's own place in the order, the shared prefix only shrinks, in either direction.
    place = bisect.bisect(kept, _sort_key(tokens), key=lambda each: _sort_key(each.tokens))
    sides = (((common(kept[at]), at) for at in side) for side in (range(place - 1, -1, -1), range(place, len(kept))))
    for length, at in heapq.merge(*sides, key=lambda pair: -pair[0]):
        prompt = kept[at].prompt
        same_pictures = prompt is None or embeddings is None or torch.equal(prompt, embeddings[: len(prompt)])
        if length and same_pictures and kept[at].can_rewind_to(length):
            return kept[at], length
    raise StepAside("a prompt does not go on from the turn before")


def _groups(earlier: Sequence[Kept], reusable: Sequence[int], lengths: list[int], call_cost: float) -> list[_Group]:
    """A row joins those with more new tokens, and runs some of its own again, while that costs less than a call."""
    groups: list[_Group] = []
    waste = 0
    for new, row in sorted(((lengths[row] - old, row) for row, old in enumerate(reusable)), reverse=True):
        columns = groups[-1].columns if groups else 0
        waste += columns - new
        if groups and (columns == new or (waste <= call_cost and earlier[row].can_rewind_to(lengths[row] - columns))):
            groups[-1].rows.append(row)
        else:
            groups.append(_Group([row], new))
            waste = 0
    return groups


def _stacked(caches: list[list[Any]], dropped: list[int], width: int) -> list[Any]:
    """The layers of all their rows, each less its last `dropped` tokens, padded on the left to `width`."""

    def aligned(held: int, tensors: Sequence[Tensor]) -> Tensor:
        ends = [max(each.size(2) - count, 0) for each, count in zip(tensors, dropped, strict=True)]
        parts = (each[:, :, max(end - held, 0) : end] for each, end in zip(tensors, ends, strict=True))
        return torch.cat(
            [
                each if each.size(2) == held else nn.functional.pad(each, (0, 0, held - each.size(2), 0))
                for each in parts
            ]
        )

    result = []
    while caches[0]:
        layers = [each.pop(0) for each in caches]
        held = min(width, (window_of(layers[0]) or width + 1) - 1)
        result.append(_combined(layers, functools.partial(aligned, held), torch.cat))
        for name in vars(result[-1]).keys() & _LENGTHS:
            setattr(result[-1], name, getattr(result[-1], name) * 0 + width)  # An int, or a tensor.
    return result


def _combined(
    layers: list[Any], keys: Callable[[list[Tensor]], Tensor], states: Callable[[list[Tensor]], Tensor]
) -> Any:
    """A new layer like the first, whose tensors are made from those of all."""

    def of_states(parts: list[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {name: of_states([each[name] for each in parts]) for name in parts[0]}
        return None if parts[0] is None else states(parts)

    layer = copy(layers[0])
    for name, value in vars(layer).items():
        parts = [getattr(each, name) for each in layers]
        if name in _STATES:
            vars(layer)[name] = of_states(parts)
        elif name in KEYS and has_keys(layers[0]):
            vars(layer)[name] = keys(parts)
        elif isinstance(value, dict):
            vars(layer)[name] = dict(value)
    return layer
