"""What a step has to know of its trainer, and only the trainer's release and class can tell."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from replacements._model.modules import Modules
from replacements._scoring import features
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._step.protocol import Inputs
from replacements._step_aside import step_aside_if


class Portability(NamedTuple):
    """What it takes for the loss of some rows to be the same on another rank."""

    rows: int
    """So many have to stay together."""
    settings: dict[str, str]


class Rules(NamedTuple):
    model: nn.Module
    training_step: Callable[[], Tensor]
    """transformers' own."""
    num_items_in_batch: Any
    plan: Callable[[Inputs, int], tuple[Request, Plan]]
    """For the scoring call that the loss would make on these rows, in micro-batches of that size."""
    require_free_grouping: Callable[[int], None]
    require_unobserved_gradients: Callable[[Modules], None]
    portability: Callable[[int], Portability] | None
    """For micro-batches of that size. None if the ranks have agreed not to balance this step."""
    unknown_loss: str | None
    group: dist.ProcessGroup | None
    """Under sequence parallelism, the ranks that share out each row."""


def report_not_rearranged(reason: str) -> None:
    for feature in ("batching", "merging"):
        features.decide(feature, lambda: step_aside_if(reason))
