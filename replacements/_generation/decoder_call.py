"""One call of a model's text decoder, and how to take some of its rows or columns.

We step in at the decoder because pictures have become embeddings there, whatever layout the processor gave them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from replacements._model.content import Content, contents
from replacements._model.inspected import TOKEN_TYPES, Inspected
from replacements._model.modules import Modules, without_adapters
from replacements._scoring.inputs import is_misread
from replacements._step_aside import StepAside, require

MASK, POSITIONS, EMBEDDINGS = "attention_mask", "position_ids", "inputs_embeds"
_CACHES = ("cache", "past_key_values", "cache_params")
_BY_ROW_AND_COLUMN = ("input_ids", EMBEDDINGS, "per_layer_inputs", *TOKEN_TYPES)
_BY_COLUMN = "cache_position"
# Qwen3-VL adds features to the pictures' tokens in several layers. Each tensor has one entry for each such token.
_PICTURE_TOKENS, _PICTURE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
_KNOWN = {*_BY_ROW_AND_COLUMN, MASK, POSITIONS, _BY_COLUMN, _PICTURE_TOKENS, _PICTURE_FEATURES}


def decoder_of(inspected: Inspected) -> nn.Module:
    """The innermost model that embeds the tokens."""
    from transformers import PreTrainedModel

    def find() -> int:
        base: Any = without_adapters(inspected.model)
        models = inspected.modules.of_class(lambda kind: issubclass(kind, PreTrainedModel))
        inner = [each for each in models if each is not base and base.get_input_embeddings() in Modules(each).all]
        require(inner, "the model has no decoder inside it")
        return inspected.modules.all.index(inner[-1])

    decoder: nn.Module = inspected.modules.all[inspected.findings.once("decoder", find, on_this_rank=True)]
    return decoder


def tensors_in(value: object) -> list[Tensor]:
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, Tensor)]


class DecoderCall(NamedTuple):
    arguments: dict[str, Any]
    outer: dict[str, Any]
    """The arguments of the call of the whole model, which still has token ids and a mask of two dimensions."""

    @property
    def tokens(self) -> Tensor:
        tokens: Tensor = self.outer["input_ids"]
        return tokens

    @property
    def attended(self) -> Tensor | None:
        """Of the cached tokens too. None if no row is padded."""
        return self.outer.get(MASK)

    @property
    def cache(self) -> Any:
        return self.arguments.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        return next((name for name in _CACHES if self.arguments.get(name) is not None), _CACHES[0])

    def having(self, cache: Any) -> "DecoderCall":
        return self._replace(arguments=self.arguments | {self._cache_name: cache})

    def require_known(self) -> None:
        """Raises StepAside unless we can tell which part of each argument belongs to which row."""
        require(hasattr(self.cache, "reorder_cache"), "the model has no cache whose rows can be chosen")
        for name, value in self.arguments.items():
            if name not in _KNOWN and tensors_in(value):
                raise StepAside(f"the model passes {name} to its decoder")
        masks = _pytree.tree_leaves([self.arguments.get(MASK), self.attended])
        plain = all(isinstance(each, Tensor | None) for each in masks)
        require(plain and (self.attended is None or self.attended.ndim == 2), "the mask is not a tensor")

    def rows(self, index: Tensor) -> "DecoderCall":
        outer = {name: self.outer.get(name) for name in ("input_ids", MASK, *TOKEN_TYPES)}
        return DecoderCall(
            *({name: self._rows_of(name, it, index) for name, it in each.items()} for each in (self.arguments, outer))
        )

    def _rows_of(self, name: str, value: Any, index: Tensor) -> Any:
        if name == _PICTURE_FEATURES and value is not None:
            marked = self.arguments[_PICTURE_TOKENS]
            entries = (marked.flatten().cumsum(0) - 1).view_as(marked)[index][marked[index]]
            return [each[entries] for each in value]
        if isinstance(value, dict) and name == MASK:
            return {kind: self._rows_of(name, each, index) for kind, each in value.items()}
        if not isinstance(value, Tensor) or name not in _KNOWN or name == _BY_COLUMN:
            return value
        axis = -2 if name == POSITIONS else 0  # Positions may have several axes in front.
        return value.index_select(axis, index.to(value.device)) if value.size(axis) == len(self.tokens) else value

    def run_columns(self, forward: Callable[..., Any], start: int, stop: int) -> Any:
        """For a cache that holds the columns before. The output has at least the last column."""
        if is_misread(stop - start):
            forward(**self._columns(slice(start, stop - 2)).arguments)
            start = stop - 2  # One token alone would take a mixer's decode kernel.
        return forward(**self._columns(slice(start, stop)).arguments)

    def _columns(self, columns: slice) -> "DecoderCall":
        """No picture's token may be among them."""

        def cut(name: str, value: Any) -> Any:
            if value is None or name in (_PICTURE_TOKENS, _PICTURE_FEATURES):
                return None
            if name in (POSITIONS, _BY_COLUMN):
                return value[..., columns]
            return value[:, columns] if name in _BY_ROW_AND_COLUMN else value

        arguments = {name: cut(name, value) for name, value in self.arguments.items()}
        mask = None if self.attended is None else self.attended[:, : columns.stop]
        return self._replace(arguments=arguments | {MASK: mask})

    def columns_of_text(self) -> int:
        """How many of the last columns have no token that is marked as a picture's."""
        marks = [*(self.outer.get(name) for name in TOKEN_TYPES), self.arguments.get(_PICTURE_TOKENS)]
        marked = [int(column) for each in marks if each is not None for column in each.any(0).nonzero()[-1:]]
        return self.tokens.size(1) - 1 - max(marked, default=-1)

    def contents(self) -> list[Content]:
        """One for each row, and the same object for rows that are equal bit for bit."""
        count, positions = len(self.tokens), self.arguments.get(POSITIONS)
        tensors = [self.tokens, self.attended, *map(self.outer.get, TOKEN_TYPES)]
        tensors += [None if positions is None else positions.movedim(-2, 0)]
        tensors = [self.arguments.get(EMBEDDINGS), *tensors]  # The first gives the checksum.
        by_row = [each for each in tensors if each is not None and len(each) == count]
        features: Sequence[Tensor] = self.arguments.get(_PICTURE_FEATURES) or ()
        marked = self.arguments[_PICTURE_TOKENS].sum(1).tolist() if features else []
        return contents([*by_row, *features], [[1] * count] * len(by_row) + [marked] * len(features))

    def attended_tokens(self) -> list[list[int]]:
        """Of a prefill."""
        mask = torch.ones_like(self.tokens) if self.attended is None else self.attended
        tokens, attended = torch.stack([self.tokens, mask.to(self.tokens)]).cpu().numpy()
        return [row[own != 0].tolist() for row, own in zip(tokens, attended, strict=True)]
