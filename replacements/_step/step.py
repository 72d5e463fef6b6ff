"""One optimizer step. Its micro-batches wait until the last micro-step that their generation batch serves.

The weights do not move in between, nothing is generated, and nobody looks at the gradients. So it makes no difference
when a micro-batch trains, and the scheduler gets to see them all at once.
"""

from contextlib import ExitStack

from torch import Tensor

from replacements._layouts.towers import PictureMemory
from replacements._step.history import History
from replacements._step.merging import Merger
from replacements._step.parameter_watch import ParameterWatch
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import MicroBatch
from replacements._step.rules import Rules


class Step:
    def __init__(self, trainer: Trainer, history: History, micro_steps: int, owed_loss: Tensor | None = None) -> None:
        self._trainer, self._history, self._loop = trainer, history, trainer.state
        self.remaining = micro_steps
        """The micro-steps that are left, the running one included."""
        self.may_wait: bool | None = None
        """Whether a micro-batch may wait for later ones. The first micro-step decides."""
        self.may_balance = False
        """Alike on all ranks. The first micro-step decides."""
        self.is_under_way = False
        """A micro-step has run, and the optimizer has not stepped yet."""
        self.owed_loss = owed_loss
        """That of micro-batches which had to train early or late. The next micro-step hands it to the trainer."""
        self.rows_before = history.savings.total["rows"]
        self.pictures = PictureMemory()
        self.inputs: Inputs | None = None
        """The micro-batch of a micro-step that does not wait."""
        self.merger: Merger | None = None
        """Set while the waiting micro-batches train. It holds their plan."""
        self.watch: ParameterWatch | None = None
        """Set while an untested TRL's own `training_step` runs."""
        self._waiting: list[MicroBatch] = []
        self._rules: Rules | None = None
        self._first_step = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def is_abandoned(self) -> bool:
        """The trainer's loop has started again, which drops all gradients."""
        return self._loop is not self._trainer.state

    def add(self, inputs: Inputs, rules: Rules, step_before: int) -> None:
        """`step_before` is the trainer's `_step` before it prepared these inputs."""
        self._first_step = self._first_step if self._waiting else step_before
        self._waiting.append(MicroBatch(inputs, dict(vars(self._trainer))))
        self._rules = rules

    def train(self) -> Tensor:
        """Trains the waiting micro-batches, and gives the sum of their losses."""
        assert self._rules is not None
        trainer, waiting, rules, self._waiting, self._rules = self._trainer, self._waiting, self._rules, [], None
        self.merger = Merger(trainer, self._history, rules, waiting, self.pictures)
        try:
            with ExitStack() as on_failure:
                if len(waiting) > 1:  # Another call of `train` carries on from `_step`, and must not pass over any.
                    on_failure.callback(setattr, trainer, "_step", self._first_step)
                loss = self.merger.train(may_rearrange=bool(self.may_wait))
                on_failure.pop_all()
        finally:
            self.merger = None
        return loss

    def catch_up(self) -> None:
        """Trains what waits for a micro-step that will not come, or not in time."""
        if self._waiting:
            self.owed_loss = self.train() + (0 if self.owed_loss is None else self.owed_loss)
