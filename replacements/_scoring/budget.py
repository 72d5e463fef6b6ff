"""How many tokens a merged call may have: enough to hide the host's time, and well inside the device's memory."""

import gc
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from patcher import _flags
from replacements._model import costs
from replacements._model.inspected import Inspected
from replacements._model.memory import free_and_total
from replacements._model.own_head import OwnHead
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._scoring.own_chunks import chunk_bytes
from replacements._scoring.schedule import Budget, Chunk

_Result = TypeVar("_Result")

# The parameters times tokens that a device gets through while the host launches one layer's operators, in about 7 ms.
# They are estimates and not timings, so that two runs choose alike. For an H100 the figure is 3e11.
_CPU_WORK, _ACCELERATOR_WORK = 1.3e8, 1e11
_WORK_PER_MULTIPROCESSOR = {9: 2.3e9, 10: 2.3e9}
_WORK_PER_OTHER_MULTIPROCESSOR = 1e9
# A layer's elementwise operators cost a token about as much as this many parameters.
_ELEMENTWISE_WORK = 50_000
# A call is large enough at this many times its host's cost. On a CPU that cost adds to the arithmetic, and on an
# accelerator the two overlap.
_CPU_SATURATION, _ACCELERATOR_SATURATION = 16, 4
# A head that is not fused holds a chunk's logits, their gradient, and about as much in temporaries.
_COPIES_OF_OWN_LOGITS = 3
# A run that cannot redo a step stays further from the limit.
_MEMORY_SHARE, _MEMORY_SHARE_WITHOUT_REDO = 1 / 2, 1 / 4


class Reserve(NamedTuple):
    """Memory that is free now, and that the run will need."""

    size: float
    share_of_device: float
    processes: int
    can_redo: bool


def call_cost(inspected: Inspected, device: torch.device) -> float:
    """The host's time for one call, as the number of tokens whose arithmetic takes as long."""
    work = _CPU_WORK if device.type == "cpu" else _ACCELERATOR_WORK
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        work = gpu.multi_processor_count * _WORK_PER_MULTIPROCESSOR.get(gpu.major, _WORK_PER_OTHER_MULTIPROCESSOR)
    return work / (costs.size_of(inspected).parameters_per_layer + _ELEMENTWISE_WORK)


def choose(
    inspected: Inspected, device: torch.device, longest_row: int, reserve: Callable[[], Reserve], input_bytes: float = 0
) -> Budget:
    """Raises StepAside if the model's memory cannot be measured. `input_bytes` is what pictures add to a token."""
    if (tokens := _flags.current().max_tokens) is not None:
        return Budget(tokens)
    per_token = costs.bytes_per_token(inspected, device, longest_row) + input_bytes
    size, share_of_device, processes, can_redo = reserve()
    if isinstance(inspected.head, OwnHead):
        size += _COPIES_OF_OWN_LOGITS * chunk_bytes(device)
    free, total = free_and_total(device, processes)
    share = _MEMORY_SHARE if can_redo else _MEMORY_SHARE_WITHOUT_REDO
    fitting = share * (free - size - share_of_device * total) / per_token
    saturation = call_cost(inspected, device) * (_CPU_SATURATION if device.type == "cpu" else _ACCELERATOR_SATURATION)
    # Powers of two, so that a little more or less free memory changes nothing.
    memory = 2 ** math.floor(math.log2(max(fitting, 1)))
    return Budget(memory, memory, 2 ** round(math.log2(saturation)))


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
