"""With sharded weights every model call is a collective one, so all ranks make the same calls, whatever their rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from replacements._engines.agreement import largest
from replacements._passes.batch import Batch
from replacements._passes.model_pass import PassResult
from replacements._reporting import savings

# A token with a gradient costs about three without one.
_TRAINING_COST = 3
# A second call gathers the weights once more, which a smaller saving would not pay for.
_SMALLEST_SAVING = 0.1


class Lockstep(NamedTuple):
    batch: Batch
    idle: list[bool]
    score: Callable[[list[int]], list[PassResult]]
    """Runs these rows in one model call, or in none if they have nothing to score."""
    stand_in: Callable[[], PassResult]
    """A model call that scores nothing."""

    def run(self, chunk: list[int]) -> list[PassResult]:
        if not torch.is_grad_enabled():
            return self._without_gradient(chunk)
        idle = [number for number in chunk if self.idle[number]]
        skipped = []
        if self._skipping_pays(chunk, idle):
            # First, since ZeRO-3 frees a module's weights after its backward pass only if no call came between.
            skipped = self._without_gradient(idle)
            savings.skipped(len(idle))
            torch.clear_autocast_cache()  # See `with_gradient`.
            chunk = [number for number in chunk if not self.idle[number]]
        return (self.score(chunk) or [self.stand_in()]) + skipped

    @torch.no_grad()
    def _without_gradient(self, numbers: list[int]) -> list[PassResult]:
        results = self.score(numbers)
        if not results:
            self.stand_in()  # The other ranks need this one's shards.
        return results

    def _skipping_pays(self, chunk: list[int], idle: list[int]) -> bool:
        """Each call takes as long as its slowest rank, so two short calls can be slower than one."""
        lengths = self.batch.attention_mask.count_nonzero(1).tolist()
        every, skippable = (sum(lengths[number] for number in numbers) for numbers in (chunk, idle))
        every, skippable, trained = largest([every, skippable, every - skippable])
        return _TRAINING_COST * trained + skippable < (1 - _SMALLEST_SAVING) * _TRAINING_COST * every
