"""The order in which TRL 0.16 trains when it generates several micro-batches at once.

Each step says where it stands in its generation batch. So nothing is counted, and a resumed run finds its place.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, Sampler

from replacements._step.protocol import Trainer


class Place(NamedTuple):
    generation: tuple[int, int]
    """The epoch, and the generation batch's first micro-batch in it."""
    indices: list[int]
    """This rank's rows of that generation batch."""
    micro_batches: int
    served: int
    """How many micro-steps the generation batch has served before this one."""
    spans_an_update: bool


class Step(list[Any]):
    """The examples of a whole generation batch, as later releases hand them to each micro-step."""

    place: Place


class _Schedule(Sampler[list[Place]]):
    def __init__(self, trainer: Trainer, sampler: Iterable[int], steps: int) -> None:
        self._sampler, self._steps = sampler, steps
        self._rank: int = trainer.accelerator.process_index
        self._ranks: int = trainer.accelerator.num_processes
        self._size: int = trainer._train_batch_size
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._iterations: int = trainer.num_iterations
        self._epoch, self._rows = 0, self._draw()

    def set_epoch(self, epoch: int) -> None:
        """TRL's sampler moves on with each pass over it. A resumed run makes the passes that it missed."""
        while self._epoch < epoch:
            self._epoch, self._rows = self._epoch + 1, self._draw()

    def _draw(self) -> list[int]:
        """An epoch's rows, in TRL's order, without the repeats that it makes for `num_iterations`."""
        rows, step = list(self._sampler), self._size * self._ranks * self._accumulation
        once = [rows[start : start + step] for start in range(0, len(rows), step * self._iterations)]
        if not rows or len(rows) % step or rows != [row for part in once for row in part * self._iterations]:
            raise ValueError(
                f"PATCHER_GENERATION_STEPS needs a sampler that gives whole optimizer steps of {step} rows, each "
                f"`num_iterations` times. This one gives {len(rows)} rows. Are there enough prompts for one step?"
            )
        return [row for part in once for row in part]

    def __len__(self) -> int:
        return len(self._rows) // (self._size * self._ranks) * self._iterations

    def __iter__(self) -> Iterator[list[Place]]:
        total = len(self) // self._iterations
        for first in range(0, total, self._steps):
            count = min(self._steps, total - first)
            # TRL gathers rewards rank by rank, and expects a group's rows side by side.
            start = (first * self._ranks + count * self._rank) * self._size
            indices = self._rows[start : start + count * self._size]
            spans_an_update = first * self._iterations % self._accumulation + count > self._accumulation
            for served in range(count * self._iterations):
                yield [Place((self._epoch, first), indices, count, served, spans_an_update)]


class _Steps(Dataset[Step]):
    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, place: Place) -> Step:
        step = Step(self._collate([self._dataset[index] for index in place.indices]))
        step.place = place
        return step


class StepLoader(DataLoader[Step]):
    """Stands for TRL's data loader. It gives this rank's share, so accelerate must not divide it again."""

    def __init__(self, trainer: Trainer, stock: Any, steps: int) -> None:
        self._schedule = _Schedule(trainer, trainer._get_train_sampler(), steps)
        super().__init__(_Steps(stock.dataset, stock.collate_fn), batch_sampler=self._schedule, collate_fn=_only)

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)


def _only(steps: list[Step]) -> Step:
    return steps[0]
