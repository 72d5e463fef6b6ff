"""All that we remember about one trainer. It is kept on the trainer, and reaches no checkpoint."""

from dataclasses import dataclass, field

from torch import Tensor

from patcher import _flags
from patcher._announcements import Announcer
from replacements._generation.generate import Rollout
from replacements._layouts.towers import PictureMemory
from replacements._model.compiling import Compilation
from replacements._probes.inspector import Inspector
from replacements._scoring.fusion import Fusion
from replacements._step.chunk import RunningChunk
from replacements._step.history import History
from replacements._step.merging import Merger
from replacements._step.passes import Passes
from replacements._step.protocol import Inputs, Trainer
from replacements._step.step import Step
from replacements._trl.compile_policy import CompilePolicy
from replacements._trl.observed import Observed


@dataclass
class LossCall:
    """One call of TRL's `compute_loss`."""

    inputs: Inputs
    return_outputs: bool
    outputs: tuple[Tensor, Tensor] | None = None


@dataclass
class State:
    inspector: Inspector = field(default_factory=Inspector)
    history: History = field(default_factory=History)
    observed: Observed = field(default_factory=Observed)
    compile_policy: CompilePolicy = field(default_factory=CompilePolicy)
    fusion_policy: CompilePolicy = field(default_factory=lambda: CompilePolicy(Compilation("train")))
    fusion: Fusion = field(default_factory=Fusion)
    announcer: Announcer = field(default_factory=Announcer)
    step: Step | None = None
    """Set while `train` runs."""
    in_lockstep: bool = False
    """In a training step or an evaluation, all ranks make the same scoring calls."""
    owes_an_offer: bool = False
    """The running pass is one that all ranks make, and the others wait to hear whether its rows may move."""
    rollout: Rollout | None = None
    """Set while a batch is generated."""
    rewards: list[list[float]] | None = None
    """On the main process: those of the last generation batch, by group, for all ranks."""
    recorded_batches: int = 0
    has_recorded: bool = False
    """These two are for `PATCHER_RECORD`."""
    loss_call: LossCall | None = None
    generated_rows: list[int] | None = None
    rows_in_a_part: int | None = None
    """These two are for `PATCHER_GENERATION_STEPS`."""

    @property
    def compile_seconds(self) -> float:
        return self.compile_policy.compilation.seconds + self.fusion_policy.compilation.seconds

    @property
    def merger(self) -> Merger | None:
        return self.step.merger if self.step else None

    @property
    def passes(self) -> Passes | None:
        return self.merger.passes if self.merger else None

    @property
    def chunk(self) -> RunningChunk | None:
        return self.passes.chunk if self.passes else None

    @property
    def in_micro_step(self) -> bool:
        return self.history.savings.tally is not None

    @property
    def pictures(self) -> PictureMemory | None:
        """Not between optimizer steps, where weights move."""
        return self.step.pictures if self.step and self.in_micro_step else None


def state_of(trainer: Trainer) -> State:
    if "_patcher_state" not in vars(trainer):
        vars(trainer)["_patcher_state"] = State()
    state: State = vars(trainer)["_patcher_state"]
    return state


def speaks(trainer: Trainer) -> bool:
    is_silenced = trainer.args.log_level in ("warning", "error", "critical") or _flags.current().leave_trl_untouched
    return bool(trainer.accelerator.is_main_process) and not is_silenced
