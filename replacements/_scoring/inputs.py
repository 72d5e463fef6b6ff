"""Builds the inputs of one model call: a packed row, or a padded batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from replacements._distributed.ulysses import Split
from replacements._model import checkpoints
from replacements._model.inspected import Inspected
from replacements._model.scopes import call_scope
from replacements._packing.attention import KVCache, packed_attention
from replacements._packing.prefix_tree import PrefixTree
from replacements._scoring.request import Request
from replacements._scoring.schedule import Call


class ModelInputs(NamedTuple):
    """What the model is given, and where each scored token's state comes from and its score goes."""

    tensors: dict[str, Tensor]
    rows: Tensor
    positions: Tensor
    """Negative: counted from the end, since prompt tuning puts states in front."""
    targets: Tensor
    destinations: Tensor
    """Indices into the flattened [batch, completion] result."""
    scope: AbstractContextManager[None] = nullcontext()
    split: Split | None = None
    """Set if this rank is to run only its slice."""


def stand_in(request: Request) -> ModelInputs:
    """Two tokens, of which nothing is scored."""
    tokens = request.batch.input_ids[:1, -2:]
    nothing = tokens.new_zeros(0)
    tensors = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return ModelInputs(tensors, nothing, nothing, nothing, nothing)


def packed(request: Request, call: Call, cache: KVCache, *, share: bool) -> ModelInputs:
    device, width = request.batch.input_ids.device, request.batch.completion_width
    tree = PrefixTree([row.tokens for row in call.rows] or [call.prefill], share=share, cached=call.cached)
    scored = [np.zeros((3, 0), np.int64)]
    for index, row in enumerate(call.rows):
        sources = tree.paths[index][row.prompt_length - 1 :][: len(row.targets)] - tree.cached - len(tree.tokens)
        scored.append(np.array([sources, row.targets, row.number * width + np.arange(len(sources))], np.int64))
    positions, targets, destinations = torch.as_tensor(np.concatenate(scored, 1), device=device)
    split = Split(request.group, len(tree.tokens)) if request.group else None
    scope = packed_attention(request.inspected, tree, cache if call.prefill or call.cached else None, split)
    rows = torch.zeros_like(positions)
    return ModelInputs(tree.model_inputs(device), rows, positions, targets, destinations, scope, split)


def padded(request: Request, numbers: list[int], *, keep_padding: bool, may_avoid_cudnn: bool) -> ModelInputs:
    """Scores the attended completion tokens of these rows, and the padded ones too if they count.

    Unless it has to stay, padding moves to the right and is cut to the longest row. TRL passes no position ids,
    so padding on the left would shift a model with absolute positions.
    """
    batch = request.batch
    rows = torch.tensor(numbers, device=batch.input_ids.device)
    input_ids, attention_mask = batch.input_ids[rows], batch.attention_mask[rows]
    width = input_ids.size(1)
    prompt_width = width - batch.completion_width
    attended = attention_mask != 0
    row, column = (attended[:, prompt_width:] | bool(request.why_padding_counts)).nonzero(as_tuple=True)
    targets = input_ids[row, prompt_width + column]

    shift, length = torch.zeros_like(rows), width
    if not keep_padding:
        shift = (attended.cumsum(1) == 0).sum(1).clamp(max=prompt_width - 1)
        ends = (attended * torch.arange(1, width + 1, device=rows.device)).amax(1)
        length = _safe_width(request, max(int((ends - shift).max()), 1))
    order = (torch.arange(min(length, width), device=rows.device) + shift.unsqueeze(1)) % width
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    inputs |= {name: types[rows] for name, types in batch.extras.token_types.items()}
    inputs = {name: values.gather(1, order) for name, values in inputs.items()}
    if length > width:
        inputs = {name: pad(values, (0, length - width)) for name, values in inputs.items()}
    inputs |= batch.extras.images_of(numbers)
    positions = prompt_width - 1 + column - shift[row] - length
    # Shapes that stock TRL repeats are worth cuDNN's plans. Merging and skipping make ever new ones.
    repeats = len(numbers) == batch.batch_size and batch.width_multiple > 1
    scope = _without_plans(request.inspected) if may_avoid_cudnn and not repeats else nullcontext()
    return ModelInputs(inputs, row, positions, targets, rows[row] * batch.completion_width + column, scope)


def _safe_width(request: Request, longest: int) -> int:
    batch = request.batch
    length = min(longest + -longest % batch.width_multiple, batch.input_ids.size(1))
    # Before torch 2.14.1, the memory-efficient kernel misreads the mask at a length of 32n + 1, given one key head.
    return length + (length % 32 == 1 and length > 1 and request.inspected.attention == "sdpa")


@contextmanager
def _without_plans(inspected: Inspected) -> Iterator[None]:
    with call_scope(), checkpoints.recomputing_within(inspected.modules, call_scope):
        yield
