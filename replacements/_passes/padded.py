"""Feeds the model a padded batch, as TRL does."""

import torch

from replacements._passes.batch import Batch
from replacements._passes.model_pass import Feed


def padded_feed(batch: Batch, numbers: list[int], *, keep_padding: bool) -> Feed:
    """Scores the attended completion tokens of these rows, and the padded ones too if they count.

    Unless it has to stay, padding moves to the right and is cut to the longest row. TRL passes no position ids,
    so padding on the left would shift a model with absolute positions.
    """
    rows = torch.tensor(numbers, device=batch.input_ids.device)
    input_ids, attention_mask = batch.input_ids[rows], batch.attention_mask[rows]
    width = input_ids.size(1)
    prompt_width = width - batch.completion_width
    attended = attention_mask != 0
    row, column = (attended[:, prompt_width:] | bool(batch.why_padding_counts)).nonzero(as_tuple=True)
    targets = input_ids[row, prompt_width + column]

    shift, length = torch.zeros_like(rows), width
    if not keep_padding:
        shift = (attended.cumsum(1) == 0).sum(1).clamp(max=prompt_width - 1)
        ends = (attended * torch.arange(1, width + 1, device=rows.device)).amax(1)
        length = max(int((ends - shift).max()), 1)
    order = (torch.arange(length, device=rows.device) + shift.unsqueeze(1)) % width
    inputs = {"input_ids": input_ids.gather(1, order), "attention_mask": attention_mask.gather(1, order)}
    inputs |= {name: types[rows].gather(1, order) for name, types in batch.extras.token_types.items()}
    inputs |= batch.extras.images_of(numbers)
    positions = prompt_width - 1 + column - shift[row] - length
    return Feed(inputs, row, positions, targets, rows[row] * batch.completion_width + column)
