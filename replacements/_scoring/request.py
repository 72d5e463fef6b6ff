"""What the scorer is asked, and what it answers."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from replacements._layouts.towers import PictureMemory
from replacements._model.inspected import Inspected
from replacements._scoring.extras import NO_EXTRAS, Extras


class Batch(NamedTuple):
    """Rows as TRL pads them: prompts on the left, and completions on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    completion_width: int
    batch_size: int
    """The rows of one micro-batch, which is what TRL would put into one model call."""
    extras: Extras = NO_EXTRAS
    support: Tensor | None = None
    """For each completion position, the tokens that the sampler could have drawn there."""
    width_multiple: int = 1
    """TRL's `pad_to_multiple_of`, which keeps the shapes few."""


class Request(NamedTuple):
    inspected: Inspected
    batch: Batch
    pictures: PictureMemory
    temperature: float = 1.0
    entropy_will_train: bool = False
    with_router_loss: bool = False
    idle: list[bool] | str = "no loss is known"
    """The rows whose gradient will be exactly zero, or why that cannot be told."""
    on_idle_gradient: Callable[[int], None] | None = None
    """If set, `idle` is only a prediction. This is told the number of idle rows in a call that got a gradient."""
    needs_backward: bool = True
    why_padding_counts: str | None = None
    """If set, padded positions are scored too."""
    padding_pins_rows: bool = True
    """Where padding counts, every row also has to stay in its micro-batch, and to get a backward pass."""
    for_router: bool = False
    """Rows run whole, as a router's loss needs them, even in a pass without that loss."""
    ranks_entropies: bool = False
    """The loss compares entropies with each other, so equal ones must stay equal to the last bit."""
    group: dist.ProcessGroup | None = None
    """The ranks that share out each call's tokens. All of them make this very request."""


class Scored(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    router_losses: Tensor | None
    """One for each micro-batch."""
    work: Counter[str]
    """The `tokens` that ran, the model `calls`, and what each feature saved."""
