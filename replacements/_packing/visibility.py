"""Which of a row's tokens see which, as the model itself says when it asks for an attention mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from replacements._step_aside import StepAside


class Visibility:
    def __init__(self, mask_function: Callable[..., Tensor], window: int | None) -> None:
        self.window = window
        self._mask_function = mask_function
        self._masks: dict[tuple[range, range, torch.dtype, torch.device], Tensor] = {}

    def additive_mask(self, queries: range, keys: range, like: Tensor) -> Tensor:
        """For positions within the row. Built once, for all layers."""
        entry = (queries, keys, like.dtype, like.device)
        if entry not in self._masks:
            query, key = (torch.arange(span.start, span.stop, device=like.device) for span in (queries, keys))
            first = query.new_zeros(1, 1)  # The batch and the head.
            visible = self._mask_function(first, first, query.unsqueeze(1), key.unsqueeze(0))
            hidden = like.new_full((1, 1, len(queries), len(keys)), torch.finfo(like.dtype).min)
            self._masks[entry] = hidden.masked_fill_(visible, 0)
        return self._masks[entry]


def from_mask_function(mask_function: Callable[..., Tensor], window: int | None) -> Visibility:
    from transformers.masking_utils import causal_mask_function

    if window is None and mask_function is not causal_mask_function:
        raise StepAside("the model's attention mask is neither causal nor a window")
    return Visibility(mask_function, window)


def from_mask_method(build_mask: Callable[..., object], states: Tensor, length: int) -> Visibility:
    """Before transformers 4.53 each model builds a dense mask itself. It is asked for the last of `length` rows."""
    attended = torch.ones(1, length, dtype=torch.long, device=states.device)
    mask = build_mask(attended, states[:1, :1], attended.new_tensor([length - 1]), None, False)
    if not isinstance(mask, Tensor) or mask.shape != (1, 1, 1, length):
        raise StepAside("the model builds its attention mask itself")
    seen = (mask.flatten() == 0).tolist()
    window = sum(seen)
    if window == 0 or not all(seen[-window:]):
        raise StepAside("the model's attention mask is neither causal nor a window")
    return sliding(window if window < length else None)


def sliding(window: int | None) -> Visibility:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (key > query - window)

    return Visibility(visible, window)
