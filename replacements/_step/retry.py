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
from replacements._scoring.ladder import Limits
from replacements._scoring.schedule import Budget, Chunk
from replacements._step.protocol import Inputs, Trainer
from replacements._step.savings import train_metrics

_Result = TypeVar("_Result")


def can_redo(trainer: Trainer) -> bool:
    """Other ranks would be waiting in a collective call, and an engine keeps gradients where we cannot drop them."""
    return bool(trainer.accelerator.distributed_type.value == "NO")


class Ceiling:
    """Caps what one trainer spends on speed. Whenever memory runs out, it lowers what buys the least."""

    def __init__(self) -> None:
        self.tokens = math.inf
        self.limits = Limits()
        self._has_warned = False

    def applied(self, budget: Budget) -> Budget:
        return budget._replace(tokens=min(budget.tokens, self.tokens))

    def attempt(self, run: Callable[[], _Result], chunks: Sequence[Chunk], *, can_redo: bool) -> _Result | None:
        """What `run` returns, or None if it has to be planned and run again, under the lowered ceiling."""
        self.limits.largest = None
        try:
            return run()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or (lowered := self._lower(chunks)) is None:
                raise
            call, setting = lowered
            if not can_redo:
                advice = f"grpo-patcher had made {call}. Set {setting} or lower on every rank."
                raise torch.OutOfMemoryError(f"{error}\n{advice} PATCHER_MAX_MEMORY_MB=0 takes the least.") from error
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"grpo-patcher: {call} ran out of memory. Its work is redone with less, and nothing is lost. "
                f"{setting} would start with that.",
                stacklevel=2,
            )
        gc.collect()  # The traceback held the failed call's activations.
        return None

    def _lower(self, chunks: Sequence[Chunk]) -> tuple[str, str] | None:
        """The call that failed, in words, and a setting that would have spared it. None if nothing is left to lower."""
        if self.limits.spend_less():
            return (
                "a model call that kept its activations",
                f"PATCHER_MAX_MEMORY_MB={math.ceil(self.limits.spare / 2**20)}",
            )
        if merged := max((chunk.tokens for chunk in chunks if len(chunk.micro_batches) > 1), default=0):
            self.tokens = max(merged // 2, 1)
            return f"a merged model call of up to {merged} tokens", f"PATCHER_MAX_TOKENS={self.tokens}"
        return ("a model call as large as TRL's own", "PATCHER_MAX_MEMORY_MB=0") if self.limits.go_lower() else None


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
