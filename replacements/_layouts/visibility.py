"""Which earlier tokens a token attends to, read from the attention mask that the model asks for."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from replacements._layouts.prefix_tree import Segment
from replacements._step_aside import StepAside

_UNKNOWN_MASK = "the model's attention mask is neither causal nor a window"


class Visibility(NamedTuple):
    """Causal attention, unless one of the two is set."""

    window: int | None = None
    """A token sees this many: itself and those just before it."""
    chunk: int | None = None
    """A sequence is cut into chunks of this length, which do not see each other."""

    def first_key(self, position: int) -> int:
        if self.chunk:
            return position - position % self.chunk
        return max(0, position - self.window + 1) if self.window else 0

    def trimmed(self, segments: Sequence[Segment], block: int) -> Iterator[Segment]:
        """The segments without the keys that none of their tokens sees. Under a window they are cut into blocks."""
        step = self.chunk or block
        for segment in segments:
            start, stop = segment.prefix_length, len(segment.keys)
            cuts = range(start - start % step + step, stop, step) if self.first_key(stop - 1) else ()
            for first, last in pairwise([start, *cuts, stop]):
                yield Segment(segment.keys[self.first_key(first) : last], last - first)


def from_mask_function(mask_function: Callable[..., Tensor], size: int | None, device: torch.device) -> Visibility:
    """transformers calls a window's and a chunk's length by one name, so the function is tried at their edges."""
    from transformers.masking_utils import causal_mask_function

    if mask_function is causal_mask_function:
        return Visibility()
    if size:
        edges = [edge * size + offset for edge in range(3) for offset in (0, 1, size - 1)]
        positions = torch.tensor(edges, device=device)
        first = positions.new_zeros(1, 1)  # The batch and the head.
        seen = mask_function(first, first, positions.unsqueeze(1), positions.unsqueeze(0)).tolist()
        for candidate in (Visibility(window=size), Visibility(chunk=size)):
            if seen == [[candidate.first_key(query) <= key <= query for key in edges] for query in edges]:
                return candidate
    raise StepAside(_UNKNOWN_MASK)


def from_mask_method(build_mask: Callable[..., object], states: Tensor, length: int) -> Visibility:
    """Before transformers 4.53 each model builds a dense mask itself. It is asked for the last of `length` rows."""
    attended = torch.ones(1, length, dtype=torch.long, device=states.device)
    mask = build_mask(attended, states[:1, :1], attended.new_tensor([length - 1]), None, False)
    if not isinstance(mask, Tensor) or mask.shape != (1, 1, 1, length):
        raise StepAside("the model builds its attention mask itself")
    seen = (mask.flatten() == 0).tolist()
    window = sum(seen)
    if window == 0 or not all(seen[-window:]):
        raise StepAside(_UNKNOWN_MASK)
    return Visibility(window if window < length else None)
