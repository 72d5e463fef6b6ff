"""Runs a trial's steps, and times those of a run that has settled."""

import contextlib
from typing import Any, NamedTuple

from patcher._cli.verifying.job import Job
from patcher._replay import meter
from patcher._stack import with_stack_room


class Times(NamedTuple):
    step: float
    """The mean, after the first batch."""
    compiling: float
    warm_up: float
    """What else the first batch took beyond a settled one."""
    megabytes: float
    """The peak of all the steps."""


class _Measured(Exception):
    """Ends training with the gradient still in place."""


def timed_training(trainer: Any, job: Job) -> Times:
    from transformers import TrainerCallback

    device, starts = trainer.accelerator.device, list[float]()

    def compiling() -> float:
        state = vars(trainer).get("_patcher_state")
        return state.compile_seconds if state else 0

    def now() -> float:
        """The clock stands still while a layer compiles, in whichever step."""
        return meter.now(device) - compiling()

    class Timer(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            starts.append(now())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if len(starts) == job.steps_per_batch and (state := vars(trainer).get("_patcher_state")):
                state.history.savings.total.clear()  # So that the first batch counts once.

        def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            if len(starts) == job.steps:
                raise _Measured

    trainer.add_callback(Timer())
    # Weights that are mapped from a file count as memory only once they have been read.
    for parameter in trainer.model.parameters():
        parameter.detach().sum()
    peak = meter.PeakMemory(device)
    with contextlib.suppress(_Measured):
        with_stack_room(trainer.train)  # Stock too: its stack is not as deep here as in the user's program.
    settled = starts[job.steps_per_batch]
    step = (now() - settled) / (job.batches * job.steps_per_batch)
    return Times(step, compiling(), max(settled - starts[0] - step * job.steps_per_batch, 0), peak.megabytes())
