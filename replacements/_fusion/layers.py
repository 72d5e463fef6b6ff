"""Stands in for a model's layers and their MLPs with their kinds' compiled programs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from replacements._distributed.zero import gathered_together
from replacements._fusion import trial
from replacements._fusion.program import Program
from replacements._fusion.survey import Unit, stays_whole
from replacements._fusion.wiring import Wiring
from replacements._model import checkpoints
from replacements._model.compiling import Compilation
from replacements._model.dropout import Rates
from replacements._model.inspected import Inspected
from replacements._model.patch import Forward, ModelPatch
from replacements._probes.harness import failing_on
from replacements._step_aside import StepAside, require

CallModel = Callable[[ModelPatch], object]
"""Runs the model on one made-up row, in the layout of the real calls."""


class _Compiled(NamedTuple):
    wiring: Wiring
    program: Program


class FusedLayers:
    """For one state of one model."""

    def __init__(self) -> None:
        self._compiled: dict[nn.Module, _Compiled] = {}
        self.layers: list[nn.Module] = []
        self.reasons: dict[nn.Module, str] = {}
        """Why each of some modules runs as it is."""
        self._last_miss = ""
        self.calls = 0
        """Of a compiled module, recomputations included."""

    @property
    def programs(self) -> frozenset[Program]:
        return frozenset(each.program for each in self._compiled.values())

    def in_words(self) -> str:
        layers, mlps = len(self.layers), len(self._compiled) - len(self.layers)
        reason = next(iter(self.reasons.values()), None)
        others = f"{len(self.reasons)} as they are, since {reason}" if reason else ""
        missed = self._last_miss and f"not in every call, since {self._last_miss}"
        return "; ".join(filter(None, (f"{layers} layers and {mlps} MLPs compiled", others, missed)))

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._compiled

    def forward(self, module: nn.Module) -> Forward:
        """Without a checkpoint."""
        (wiring, program), eager = self._compiled[module], checkpoints.forward_without(module)

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                result = wiring.run(program, args, kwargs)
            except StepAside as reason:
                self._last_miss = str(reason)
            else:
                self.calls += 1
                return result
            return eager(*args, **kwargs)

        return run


class Fuser:
    """Surveys some of a model's modules, compiles the kinds that are new, and tries each module once."""

    def __init__(self, inspected: Inspected, compilation: Compilation, device: torch.device, tokens: int) -> None:
        self._inspected, self._compilation, self._device, self._tokens = inspected, compilation, device, tokens
        modules = inspected.modules
        self._noisy = {modules.all[at] for at in inspected.noise.sources}
        self._rates = Rates([each for each in self._noisy if type(each) is nn.Dropout], device)
        self._trains = bool(modules.trained_parameters)
        self._fused = FusedLayers()

    def fuse(
        self, call: CallModel, layers: Sequence[nn.Module], mlps: Sequence[nn.Module], mixers: Sequence[nn.Module]
    ) -> FusedLayers:
        """An MLP is compiled apart from its layer, so that it can run in tiles. Raises StepAside if nothing is."""
        fused = self._fused
        self._fuse(call, [each for each in mlps if not stays_whole(each)], set(), "MLP")
        self._fuse(call, layers, {*mlps, *mixers}, "decoder layer")
        fused.layers = [each for each in layers if each in fused]
        require(
            fused.programs, next(iter(fused.reasons.values()), "the model has no layer or MLP that can be compiled")
        )
        return fused

    def _fuse(self, call: CallModel, modules: Sequence[nn.Module], whole: set[nn.Module], part: str) -> None:
        def stand_in(unit: Unit) -> Forward:
            eager = gathered_together(unit.module, checkpoints.forward_without(unit.module))

            def run(*args: Any, **kwargs: Any) -> Any:
                try:
                    with failing_on("a made-up row"):
                        self._compile(unit, eager, args, kwargs, part, alike[unit.classes])
                except StepAside as reason:
                    self._fused.reasons[unit.module] = str(reason)
                return eager(*args, **kwargs)

            return run

        units = []
        for module in modules:
            try:
                units.append(Unit(module, whole, self._noisy, self._rates))
            except StepAside as reason:
                self._fused.reasons[module] = str(reason)
        alike = Counter(unit.classes for unit in units)
        if units:
            call(ModelPatch(forwards={unit.module: stand_in(unit) for unit in units}))

    def _compile(self, unit: Unit, eager: Forward, args: Any, kwargs: Any, part: str, alike: int) -> None:
        module, compilation = unit.module, self._compilation
        kind, wiring, build = unit.survey(eager, args, kwargs, self._tokens, trains=self._trains)
        program = compilation.kernel_for(kind, [id(module)], build, self._device, part=part, alike=alike)
        if compilation.verified.get(id(module)) is not program:
            compiled = gathered_together(module, lambda *args, **kwargs: wiring.run(program, args, kwargs))
            with self._rates.switched_off():
                trial.require_same(module, compiled, eager, args, kwargs, trains=self._trains)
            compilation.verified[id(module)] = program
        self._fused._compiled[module] = _Compiled(wiring, program)
