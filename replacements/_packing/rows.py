"""A padded batch as plain token sequences, on the host."""

from typing import NamedTuple

from torch import Tensor

from replacements._step_aside import StepAside

Tokens = tuple[int, ...]


class Row(NamedTuple):
    number: int
    """Its place in the padded batch."""
    prompt: Tokens
    completion: Tokens


def attended_tokens(ids: Tensor, mask: Tensor) -> list[Tokens]:
    ids, attended = ids.cpu(), mask.cpu() != 0
    return [tuple(row[keep].tolist()) for row, keep in zip(ids, attended, strict=True)]


def unpad(input_ids: Tensor, attention_mask: Tensor, completion_width: int) -> list[Row]:
    """Raises StepAside unless padding comes only before a prompt and after a completion."""
    ids, attended = input_ids.cpu(), attention_mask.cpu() != 0
    width = ids.size(1) - completion_width
    prompt, rest = attended[:, :width], attended[:, width - 1 :]
    if (prompt[:, :-1] & ~prompt[:, 1:]).any() or (~rest[:, :-1] & rest[:, 1:]).any():
        raise StepAside("the attention mask has padding inside a row")
    prompts = attended_tokens(ids[:, :width], prompt)
    completions = attended_tokens(ids[:, width:], attended[:, width:])
    return [Row(number, *parts) for number, parts in enumerate(zip(prompts, completions, strict=True))]


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens they start with in common."""
    if first == second:
        return len(first)
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
