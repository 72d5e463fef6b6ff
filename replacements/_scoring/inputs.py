"""Builds the inputs of one model call: a packed row, or a padded batch."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from replacements._distributed.ulysses import Split
from replacements._layouts import fla, routes
from replacements._layouts.attention import KVCache, packed_attention
from replacements._layouts.prefix_tree import Indices, PrefixTree
from replacements._layouts.routes import Route
from replacements._layouts.rows import Rows
from replacements._model.patch import ModelPatch, cudnn_attention_off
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
    patch: ModelPatch = ModelPatch()
    split: Split | None = None
    """Set if this rank is to run only its slice."""
    paths: Mapping[int, Sequence[Indices]] = MappingProxyType({})
    """Where each row's tokens are among those that a module gets, by how many it gets. Only for a router's loss."""
    distinct: int | None = None
    """The tokens that position-wise modules get, if fewer than the model does."""


def stand_in(request: Request) -> ModelInputs:
    """Two tokens, of which nothing is scored."""
    tokens = request.batch.input_ids[:1, -2:]
    nothing = tokens.new_zeros(0)
    tensors = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return ModelInputs(tensors, nothing, nothing, nothing, nothing)


def packed(request: Request, call: Call, route: Route, cache: KVCache, *, share: bool) -> ModelInputs:
    inspected, device, width = request.inspected, request.batch.input_ids.device, request.batch.completion_width
    # A mixer that gets every copy of a shared token would give each a dropout of its own.
    share = share and (call.moves or not (route.mixers and inspected.has_dropout))
    tree = PrefixTree([row.tokens for row in call.rows] or [call.prefill], share=share, cached=call.cached)
    scored = [np.zeros((3, 0), np.int64)]
    for index, row in enumerate(call.rows):
        sources = tree.paths[index][row.prompt_length - 1 :][: len(row.targets)] - tree.cached - len(tree.tokens)
        scored.append(np.array([sources, row.targets, row.number * width + np.arange(len(sources))], np.int64))
    positions, targets, destinations = torch.as_tensor(np.concatenate(scored, 1), device=device)
    split = Split(request.group, len(tree.tokens)) if request.group else None
    if route.mixers:
        prompt_lengths = [row.prompt_length for row in call.rows] if call.moves else None
        patch = routes.on_tree(inspected, tree, routes.forwards_on_tree(inspected, route, tree, device, prompt_lengths))
        patch += fla.rows_in_few_sizes(inspected.modules, device, request.batch.batch_size)
    else:
        patch = packed_attention(inspected, tree, cache if call.prefill or call.cached else None, split)
    tensors, rows = routes.tree_inputs(inspected, tree, device), torch.zeros_like(positions)
    return ModelInputs(tensors, rows, positions, targets, destinations, patch, split, _paths(request, tree))


def on_distinct_tokens(request: Request, call: Call, route: Route, given: ModelInputs, *, share: bool) -> ModelInputs:
    """`given` is the call as a padded batch."""
    tree, ids = PrefixTree([row.tokens for row in call.rows], share=share), given.tensors["input_ids"]
    if len(tree.tokens) == ids.numel():
        return given
    rows = Rows(tree, ids.device, ids.size(1))
    forwards = routes.forwards_on_rows(request.inspected, route, rows, has_pictures="pixel_values" in given.tensors)
    patch = given.patch + ModelPatch(forwards=forwards)
    return given._replace(patch=patch, paths={**given.paths, **_paths(request, tree)}, distinct=len(tree.tokens))


def _paths(request: Request, tree: PrefixTree) -> dict[int, list[Indices]]:
    return {len(tree.tokens): [path for _, path in sorted(tree.paths.items())]} if request.with_router_loss else {}


def padded(request: Request, numbers: list[int], *, keep_padding: bool, may_avoid_cudnn: bool) -> ModelInputs:
    """Scores the attended completion tokens of these rows, and the padded ones too if they count.

    Unless it has to stay, padding moves to the right, and what is not scored is cut. TRL passes no position ids,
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
        length = width if request.why_padding_counts else _safe_width(request, max(int((ends - shift).max()), 1))
    order = (torch.arange(min(length, width), device=rows.device) + shift.unsqueeze(1)) % width
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    inputs |= {name: types[rows] for name, types in batch.extras.token_types.items()}
    inputs = {name: values.gather(1, order) for name, values in inputs.items()}
    if length > width:
        inputs = {name: nn.functional.pad(values, (0, length - width)) for name, values in inputs.items()}
    inputs |= (batch.extras._replace(blank=frozenset()) if keep_padding else batch.extras).images_of(numbers)
    positions = prompt_width - 1 + column - shift[row] - length
    # Shapes that stock TRL repeats are worth cuDNN's plans. Merging and skipping make ever new ones.
    repeats = len(numbers) == batch.batch_size and batch.width_multiple > 1
    patch = ModelPatch(settings=(cudnn_attention_off,) if may_avoid_cudnn and not repeats else ())
    if may_avoid_cudnn or not torch.is_grad_enabled():  # This setting, too, has to reach every recomputation.
        patch += fla.rows_in_few_sizes(request.inspected.modules, rows.device, batch.batch_size)
    given = ModelInputs(inputs, row, positions, targets, rows[row] * batch.completion_width + column, patch)
    if not request.with_router_loss:
        return given
    masks = inputs["attention_mask"].cpu().numpy()
    return given._replace(paths={masks.size: [at * length + np.flatnonzero(mask) for at, mask in enumerate(masks)]})


def _safe_width(request: Request, longest: int) -> int:
    batch = request.batch
    length = min(longest + -longest % batch.width_multiple, batch.input_ids.size(1))
    return length + (is_misread(length) and request.inspected.attention == "sdpa")


def is_misread(width: int) -> bool:
    """Before torch 2.14.1, the memory-efficient kernel misreads the mask of 32n + 1 tokens, given one key head."""
    return width > 1 and width % 32 == 1
