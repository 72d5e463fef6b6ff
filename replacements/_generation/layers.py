"""Stands in for each decoder layer during one `generate`: with its kind's compiled kernel, or else with its trace."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._generation.cache import StaticCache
from replacements._generation.decoder_call import decoder_of
from replacements._generation.parts import Part
from replacements._generation.survey import Sizes, Surveyed, Wiring, survey
from replacements._generation.trial import Trial
from replacements._model import tracing
from replacements._model.arguments import Path
from replacements._model.compiling import Compilation, Kind
from replacements._model.dropout import Rates, in_adapters
from replacements._model.inductor import Kernel
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules, layers_of
from replacements._model.patch import ModelPatch
from replacements._model.precision import precision_of
from replacements._step_aside import StepAside, require, step_aside_if, why_not

_Function = Callable[[list[Any]], Any]


class Layers:
    def __init__(self, inspected: Inspected, compilation: Compilation, device: torch.device, *, compiles: bool) -> None:
        self._compiles = compiles
        self._modules, self.compilation, self._device = inspected.modules, compilation, device
        # Uncompiled, torch's own dropout launches fewer kernels.
        self.rates = Rates(in_adapters(inspected.modules) if compiles else [], device)
        self.ran: set[Part] = set()
        self.reasons: dict[int, str] = {}
        """Why each of some layers, by its number, has not run in the fastest way that was asked for."""
        self.functions: dict[tuple[Kind, tuple[int, ...]], _Function] = {}
        """The traces at the present cache's sizes."""
        self._decoder = decoder_of(inspected)
        self._all = dict(enumerate(layers_of(self._decoder)))
        self._traced: list[_Layer] = []
        self._precision: torch.dtype | None = None

    def find(self, step: Callable[[], object], cache: StaticCache, given: list[Tensor], sizes: Sizes) -> None:
        """Surveys the layers, and compiles the kinds that are new. Raises StepAside if all must run as they are."""
        around = Modules(self._decoder, inside_layers=False).all
        if reason := why_not(lambda: tracing.require_known_code(around)):
            raise StepAside(reason.replace("it", "the decoder", 1))
        checks = {at: functools.partial(tracing.require_known_code, Modules(it).all) for at, it in self._all.items()}
        unknown = {number: reason for number, check in checks.items() if (reason := why_not(check))}
        self.reasons |= self.compilation.untraceable | unknown
        kinds: dict[Kind, dict[int, Surveyed]] = {}
        # A user's code does not see the made-up step.
        with (
            self.being_traced(self._modules),
            ModelPatch(forwards={self._all[at]: _passed_by for at in unknown}).applied(),
        ):
            candidates = {number: each for number, each in self._all.items() if number not in self.reasons}
            for number, found in survey(candidates, step, cache, given, sizes).items() if candidates else ():
                if isinstance(found, str):
                    self.reasons[number] = self.compilation.untraceable[number] = found
                else:
                    kinds.setdefault(found.kind, {})[number] = found
            for kind, members in kinds.items():
                kernel = self._kernel_for(kind, members) if self._compiles else None
                for number, found in members.items():
                    layer = self._all[number]
                    self._traced.append(_Layer(number, layer, layer.forward, kind, found.wiring, kernel))
        require(kinds, next(iter(self.reasons.values()), "the decoder calls no list of layers"))

    def _kernel_for(self, kind: Kind, members: dict[int, Surveyed]) -> Kernel | None:
        try:
            return self.compilation.kernel_for(kind, list(members), next(iter(members.values())).build, self._device)
        except StepAside as reason:
            self.reasons |= dict.fromkeys(members, str(reason))
            return None

    def precision(self, states: Tensor) -> torch.dtype:
        self._precision = self._precision or precision_of(self._modules, states)
        return self._precision

    @contextmanager
    def being_traced(self, modules: Modules) -> Iterator[None]:
        with tracing.traceable(modules), self.rates.as_inputs(modules):
            yield

    @contextmanager
    def over(self, cache: StaticCache) -> Iterator[None]:
        calls = {each.module: _Call(self, each, cache).__call__ for each in self._traced}
        try:
            with ModelPatch(forwards=calls).applied():
                yield
        finally:
            self.functions.clear()


def _passed_by(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _on_any_data(function: _Function, inputs: list[Any]) -> Any:
    """One step cannot vouch for code that may branch on the data. A compiler's tracer refuses that by itself."""
    dependence = tracing.DataDependence()
    with dependence:
        result = function(inputs)
    if dependence.found:
        raise StepAside(f"it follows a tensor's values, in {dependence.found[0]}")
    return result


class _Layer(NamedTuple):
    number: int
    module: nn.Module
    forward: Callable[..., Any]
    kind: Kind
    wiring: Wiring
    kernel: Kernel | None


class _Call:
    """One layer's `forward` over one static cache. Its first call checks the arguments, and chooses how it runs."""

    def __init__(self, layers: Layers, layer: _Layer, cache: StaticCache) -> None:
        self._layers, self._layer, self._cache = layers, layer, cache
        self._is_prepared = False
        self._function: _Function | None = None
        self._inputs: list[Any] = []
        self._arguments: list[tuple[int, Path, torch.Size]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_prepared:
            self._prepare(args, kwargs)
        if self._function is None:
            return self._layer.forward(*args, **kwargs)
        inputs, given = self._inputs.copy(), (args, kwargs)
        for at, path, shape in self._arguments:
            tensor: Any = functools.reduce(operator.getitem, path, given)  # type: ignore[arg-type]
            if tensor.shape != shape:
                self._is_prepared = False
                return self(*args, **kwargs)
            inputs[at] = tensor.contiguous()
        return self._function(inputs)

    def _prepare(self, args: Any, kwargs: Any) -> None:
        layers, layer = self._layers, self._layer
        self._is_prepared, self._function = True, None
        try:
            step_aside_if(layers.compilation.untraceable.get(layer.number))
            inputs, sizes = layer.wiring.inputs(args, kwargs, self._cache)
            cached = [inputs[at] for at in layer.wiring.cached]
            trial = Trial(layer.module, functools.partial(layer.forward, *args, **kwargs), inputs, cached)
            if reason := layer.kernel and why_not(lambda: self._use_kernel(trial, sizes)):
                layers.reasons[layer.number] = reason
            if self._function is None:
                self._use_trace(trial, sizes)
        except StepAside as reason:
            layers.reasons[layer.number] = str(reason)
            return
        first = len(self._inputs) - len(inputs)
        self._arguments = [(first + at, path, inputs[at].shape) for at, path in layer.wiring.arguments.items()]

    def _use_kernel(self, trial: Trial, sizes: list[int]) -> None:
        kind, kernel, failures = self._layer.kind, self._layer.kernel, self._layers.compilation.failures
        assert kernel is not None
        step_aside_if(failures.get(kind))
        first = kernel.size_arguments(sizes)
        if reason := self._why_not(trial, kernel, lambda inputs: kernel([*first, *inputs])):
            failures[kind] = f"compiled, {reason}"
            raise StepAside(failures[kind])
        self._function = kernel.__call__
        self._inputs = [*first, *trial.inputs]
        self._layers.ran.add(Part.COMPILE)

    def _use_trace(self, trial: Trial, sizes: list[int]) -> None:
        """A trace has its sizes baked in, so one layer of each kind is traced again for each new cache."""
        layers, layer = self._layers, self._layer
        key = layer.kind, tuple(sizes)
        if key not in layers.functions:
            with layers.being_traced(Modules(layer.module)):
                layers.functions[key] = trial.trace().as_function()
        if reason := self._why_not(trial, layer.kind, functools.partial(_on_any_data, layers.functions[key])):
            layers.compilation.untraceable[layer.number] = f"traced, {reason}"
            raise StepAside(f"traced, {reason}")
        self._function, self._inputs = layers.functions[key], trial.inputs
        layers.ran.add(Part.TRACES)

    def _why_not(self, trial: Trial, way: Kind | Kernel, function: _Function) -> str | None:
        """A layer's first step in a new way is compared with the eager one: without dropout, or with the same draws."""
        layers, number = self._layers, self._layer.number
        if layers.compilation.verified.get(number) is way:
            return None
        with layers.rates.switched_off():
            expected = trial.eagerly(self._cache.cache)
        if expected is None:
            layers.compilation.untraceable[number] = "it stores something beside its output and the cache"
            raise StepAside(layers.compilation.untraceable[number])
        quiet = layers.rates.zeroed_in(trial.inputs)
        if reason := trial.difference(lambda: function(quiet), expected, layers.precision(expected[0])):
            return reason
        layers.compilation.verified[number] = way
        return None
