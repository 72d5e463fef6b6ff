"""The one way in which work is redone: put all back, plan smaller calls, and start again."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from replacements._model.random_streams import RandomStreams
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._scoring.extras import IMAGE_TENSORS
from replacements._scoring.schedule import Budget, Chunk
from replacements._step.protocol import Inputs, Trainer
from replacements._step.savings import train_metrics

_Result = TypeVar("_Result")


def can_redo(trainer: Trainer) -> bool:
    """Other ranks would be waiting in a collective call, and an engine keeps gradients where we cannot drop them."""
    return bool(trainer.accelerator.distributed_type.value == "NO")


class Ceiling:
    """Caps one trainer's budget, and halves the cap whenever a merged call runs out of memory."""

    def __init__(self) -> None:
        self.tokens = math.inf

    def applied(self, budget: Budget) -> Budget:
        return budget._replace(tokens=min(budget.tokens, self.tokens))

    def attempt(self, run: Callable[[], _Result], chunks: list[Chunk], *, can_redo: bool) -> _Result | None:
        """What `run` returns, or None if it has to be planned and run again, under the lowered ceiling."""
        merged = max((chunk.tokens for chunk in chunks if len(chunk.micro_batches) > 1), default=None)
        try:
            return run()
        except (MemoryError, RuntimeError) as error:
            if merged is None or not is_out_of_memory(error):
                raise
            lower = max(merged // 2, 1)
            if not can_redo:
                raise torch.OutOfMemoryError(
                    f"{error}\ngrpo-patcher had merged micro-batches into model calls of up to {merged} tokens. Set "
                    f"PATCHER_MAX_TOKENS={lower} or lower on every rank. At 1, nothing is merged."
                ) from error
        if self.tokens == math.inf:
            warnings.warn(
                f"grpo-patcher: a merged model call of up to {merged} tokens ran out of memory. Its work is redone in "
                f"smaller calls, and nothing is lost. PATCHER_MAX_TOKENS={lower} would start with those.",
                stacklevel=2,
            )
        self.tokens = lower
        gc.collect()  # The traceback held the failed call's activations.
        return None


class Snapshot:
    """What losses may change: the trainer's attributes and metrics, the random streams, and `editable` batches."""

    def __init__(self, trainer: Trainer, editable: Sequence[Inputs] = ()) -> None:
        self._trainer = trainer
        self._attributes = dict(vars(trainer))  # Such as the adaptive entropy coefficient, and the sums behind it.
        self._lengths = {name: len(values) for name, values in train_metrics(trainer).items()}
        self._streams = RandomStreams(trainer.accelerator.device)
        self._batches = [(inputs, dict(inputs)) for inputs in editable]
        small = (it for inputs in editable for name, it in inputs.items() if name not in IMAGE_TENSORS)
        self._tensors = [(each, each.clone()) for each in small if isinstance(each, Tensor)]

    def restore(self) -> None:
        for table, content in [(vars(self._trainer), self._attributes), *self._batches]:
            table.clear()
            table.update(content)
        for tensor, values in self._tensors:
            tensor.data.copy_(values)
        metrics = train_metrics(self._trainer)
        for name in list(metrics):
            del metrics[name][self._lengths.get(name, 0) :]
            if name not in self._lengths:
                del metrics[name]
        self._streams.restore()


@contextmanager
def own_gradients(parameters: list[nn.Parameter]) -> Iterator[Callable[[], None]]:
    """Sets aside the gradients of earlier generation batches. Gives a function that drops the new ones."""
    earlier = {each: each.grad for each in parameters if each.grad is not None}

    def drop() -> None:
        for parameter in parameters:
            parameter.grad = None

    for parameter in earlier:
        parameter.grad = None
    try:
        yield drop
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
