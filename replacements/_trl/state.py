"""All that we remember about one trainer. It is kept on the trainer, and reaches no checkpoint."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher._announcements import Announcer
from patcher._status import Run
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules
from replacements._packing.towers import PictureMemory
from replacements._scoring.budget import Ceiling
from replacements._scoring.request import Scored
from replacements._scoring.samples import Samples
from replacements._trl.compile_policy import CompilePolicy
from replacements._trl.observed import Observed
from replacements._trl.protocol import Inputs, Trainer

if TYPE_CHECKING:
    from replacements._trl.chunk import RunningChunk
    from replacements._trl.generation import Rollout
    from replacements._trl.loss_watch import LossWatch
    from replacements._trl.parameter_watch import ParameterWatch
    from replacements._trl.scores import LossCall


class MicroBatch(NamedTuple):
    inputs: Inputs
    attributes: dict[str, Any]
    """The trainer's, such as `_step`, as they were in its own micro-step."""


@dataclass
class Window:
    """The micro-steps of one optimizer step."""

    remaining: int = 0
    """Those that are left, the running one included."""
    may_wait: bool | None = None
    """Whether a micro-batch may wait for later ones. The first micro-step decides."""
    is_under_way: bool = False
    """A micro-step has run, and the optimizer has not stepped yet."""
    watch: "LossWatch | None" = None
    modules: Modules | None = None
    waiting: list[MicroBatch] = field(default_factory=list)
    first_step: int = 0
    """The trainer's `_step` before the first of them was prepared."""
    catch_up: Callable[[], Tensor] | None = None
    """Trains the waiting micro-batches, should their last micro-step never come. Gives their loss."""
    owed_loss: Tensor | None = None
    """That of micro-batches which were caught up on. The next micro-step hands it to the trainer."""
    pictures: PictureMemory = field(default_factory=PictureMemory)
    run: object = None
    """The trainer's `state`, which is a new one whenever its loop starts again."""


@dataclass
class State:
    number: int = field(default_factory=itertools.count().__next__)
    """A new trainer probes the model again, whatever was done to it in between."""
    window: Window | None = None
    """Set while `train` runs."""
    in_step: bool = False
    """In a training step or an evaluation, all ranks make the same scoring calls."""
    inspected: dict[nn.Module, Inspected] | None = None
    """Set while waiting micro-batches train, so that each model is inspected once for all of them."""
    last_inspected: dict[nn.Module, Inspected] = field(default_factory=dict)
    """The model in training, as the last call under the user's own loss found it."""
    pictures: PictureMemory | None = None
    """The window's, while one of its micro-steps runs."""
    rollout: "Rollout | None" = None
    """Set while a batch is generated."""
    samples: Samples | None = None
    """The scores that the last generation saw."""
    compile_policy: CompilePolicy = field(default_factory=CompilePolicy)
    chunk: "RunningChunk | None" = None
    loss_call: "LossCall | None" = None
    replayed: list[tuple[Any, ...]] | None = None
    """What the logprob method is to return, call by call, in place of running the model."""
    made_up: Callable[[torch.Size], Scored] | None = None
    """Gives scores of this shape in place of the model, while a loss is tried out."""
    checking: bool = False
    """TRL's own scoring is being compared with ours."""
    watch: "LossWatch | None" = None
    """Set while a loss that we do not know trains."""
    step_watch: "ParameterWatch | None" = None
    """Set while an untested TRL's own `training_step` runs."""
    observed: Observed = field(default_factory=Observed)
    tally: Counter[str] | None = None
    """The work since the last log. None outside a micro-step, where nothing is counted and `unlogged` keeps it."""
    unlogged: Counter[str] = field(default_factory=Counter)
    ceiling: Ceiling = field(default_factory=Ceiling)
    total: Counter[str] = field(default_factory=Counter)
    """The work of all training steps."""
    rows_before_the_step: int = 0
    run: Run = field(default_factory=Run)
    announcer: Announcer = field(default_factory=Announcer)
    generated_rows: list[int] | None = None
    rows_in_a_part: int | None = None
    """These two are for `PATCHER_GENERATION_STEPS`."""


def state_of(trainer: Trainer) -> State:
    if "_patcher_state" not in vars(trainer):
        vars(trainer)["_patcher_state"] = State()
    state: State = vars(trainer)["_patcher_state"]
    return state
