"""`PATCHER_COMPILE`: forecasts what compiling would save a run, in decode steps, and has all ranks begin together."""

import math
from dataclasses import dataclass, field

from patcher import _flags, _status
from replacements._distributed.agreement import all_reduce_max
from replacements._model.compiling import Compilation, calls_to_repay, repays
from replacements._step.protocol import Trainer

_SURVEY_STEPS = 4  # What finding each layer's kind costs a `generate`, in the savings of decode steps.
# What a compiled layer saves a training pass, in the same unit: on launching, and on as long a time of arithmetic.
_SAVING_OF_A_CALL, _SAVING_OF_ARITHMETIC = 3, 1


@dataclass
class CompilePolicy:
    compilation: Compilation = field(default_factory=Compilation)
    usual_steps: float = math.inf
    """The decode steps of a `generate`, with more weight on the later ones."""
    _run: object = None
    """The trainer's `state`, which is a new one whenever its loop starts again."""
    _first_step: int = 0
    _decode_steps: int = 0
    _layers: int = 0

    def count(self, trainer: Trainer, decode_steps: int, layers: int) -> None:
        """One `generate`, of which `layers` could have run compiled."""
        self.usual_steps = decode_steps if math.isinf(self.usual_steps) else (self.usual_steps + decode_steps) / 2
        if layers and trainer.model.training:
            self._decode_steps += decode_steps - _SURVEY_STEPS
            self._layers = layers

    def count_scoring(self, arithmetic: float, layers: int, has_gradient: bool) -> None:
        """One pass that could have run compiled. `arithmetic` is its tokens' time, in the host's times for a call."""
        saving = _SAVING_OF_A_CALL + _SAVING_OF_ARITHMETIC * arithmetic
        self._decode_steps += round(saving if has_gradient else saving / 3)
        self._layers = layers

    def decide(self, trainer: Trainer) -> bool:
        """Every rank calls this before a generation batch. True if compiling begins with it."""
        flag, state, was_on = _flags.current().compile, trainer.state, bool(self.compilation.expected_steps)
        if state is not self._run:
            self._run, self._first_step, self._decode_steps = state, state.global_step, 0
            self.usual_steps = math.inf
        if flag != "auto":
            self.compilation.expected_steps = math.inf if flag == "1" else 0
        elif not was_on:
            steps_done, steps_left = max(state.global_step - self._first_step, 1), state.max_steps - state.global_step
            expected, layers = all_reduce_max([self._decode_steps * steps_left // steps_done, self._layers])
            self.compilation.expected_steps = expected if repays(layers, expected, trainer.accelerator.device) else 0
        return bool(self.compilation.expected_steps) and not was_on

    def steps_to_repay(self, trainer: Trainer, steps_done: int) -> float:
        """The optimizer steps of the shortest run like this one that `auto` would compile."""
        calls = self._layers * self._decode_steps / steps_done
        return 1 + calls_to_repay(trainer.accelerator.device) / calls if calls > 0 else math.inf

    def why_not(self) -> str | None:
        if self.compilation.expected_steps:
            return None
        return "PATCHER_COMPILE=0 is set" if _flags.current().compile == "0" else _status.TOO_SHORT
