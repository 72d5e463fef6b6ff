"""The padded batch that TRL asks scores for."""

from typing import NamedTuple

from torch import Tensor

from replacements._packing.rows import Row, unpad
from replacements._passes.extras import NO_EXTRAS, Extras


class Batch(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    completion_width: int
    extras: Extras = NO_EXTRAS
    why_padding_counts: str | None = None
    """If set, padded positions are scored too."""

    def unpadded(self) -> list[Row]:
        return unpad(self.input_ids, self.attention_mask, self.completion_width)
