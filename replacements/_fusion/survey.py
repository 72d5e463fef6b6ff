"""Finds a module's kind and its wiring, in one recorded call on made-up tokens."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from replacements._distributed.sharding import is_fsdp_unit
from replacements._fusion.program import Interface, Program
from replacements._fusion.wiring import Layout, OpaqueCall, Wiring, named_leaves
from replacements._model import checkpoints, tracing
from replacements._model.arguments import Path, leaves, settings_in
from replacements._model.compiling import Kind, kind_of
from replacements._model.dropout import Rates
from replacements._model.modules import Modules
from replacements._model.opaque import intercepted, opaque
from replacements._model.origin import HUB_KERNELS, package_of
from replacements._model.precision import autocast_on
from replacements._model.swap import swapped
from replacements._step_aside import StepAside, require

# Any other package's module or function brings kernels of its own, such as Liger's or a quantized layer's.
_PLAIN_PYTORCH = {"torch", "transformers", "peft", "trl", "replacements", HUB_KERNELS}
_CONSTANTS = (int, float, str, type(None), torch.dtype, nn.Module)


class Surveyed(NamedTuple):
    kind: Kind
    wiring: Wiring
    build: Callable[[], Program]
    """It holds the made-up call's tensors, and needs the module's weights gathered."""


class Unit:
    """A module that is compiled as one, but for the opaque calls in it."""

    def __init__(self, module: nn.Module, whole: set[nn.Module], noisy: set[nn.Module], rates: Rates) -> None:
        """The modules in `whole` are opaque. Raises StepAside if this one has to run as it is."""
        self.module, self._rates = module, rates
        self._traced, self._opaque = [module], list[nn.Module]()
        for parent in self._traced:  # It grows as it is read.
            for child in parent.children():
                (self._opaque if child in whole or stays_whole(child) else self._traced).append(child)
        self.classes = tuple(map(type, self._traced[1:] + self._opaque))
        require("forward" not in vars(module), "its forward was replaced")
        tracing.require_known_code(self._traced)
        require(not any(map(is_fsdp_unit, self._traced[1:])), "FSDP2 gathers its parts one by one")
        require(not any(map(checkpoints.is_wrapper, self._traced)), "FSDP2 checkpoints its parts one by one")
        require(
            all(type(it) is nn.Dropout for it in noisy.intersection(self._traced)), "it draws noise in its own code"
        )

    def survey(self, forward: Callable[..., Any], args: Any, kwargs: Any, tokens: int, *, trains: bool) -> Surveyed:
        """`tokens` is a size that the model does not have. Unless it `trains`, there will be no backward pass."""
        names = tuple(inspect.signature(type(self.module).forward).parameters)[1:]
        given, before = named_leaves(names, args, kwargs), self._state(args, kwargs)
        states = next(each for each in given.values() if isinstance(each, Tensor))
        require(states.shape[-2:-1] == (tokens,), "it is not given one row of tokens")
        recorder, recording = tracing.Recorder(states.device), _Recording()

        def make(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with recorder.paused():
                return recording.made(function, args, kwargs)

        def call(interceptor: Callable[..., Any]) -> tuple[Tensor, ...]:
            with self._being_traced(), intercepted(interceptor):
                return recording.outputs(lambda: forward(*args, **kwargs))

        with torch.enable_grad(), recorder:
            _, trace = recorder.record(functools.partial(call, make))
        if isinstance(trace, str):
            raise StepAside(trace)
        require(self._state(args, kwargs) == before, "it stores something beside its output")

        inputs = list(trace.inputs.values())
        places = {id(each): at for at, each in enumerate(inputs)}
        paths = {id(each): path for path, each in given.items()}
        arguments = {at: paths[key] for key, at in places.items() if key in paths}
        calls = [each.wired(places, paths) for each in recording.calls]
        varying = arguments.keys() | {at for each in calls for at in each.results}
        sources = self._weights()
        require(
            all(key in sources for key, at in places.items() if at not in varying), "it reads a tensor of another's"
        )
        weights = {at: sources[key] for key, at in places.items() if at not in varying}

        def layout(at: int, tensor: Tensor) -> Layout:
            free = [axis for axis, size in enumerate(tensor.shape) if at in varying and size % tokens == 0]
            require([tensor.size(axis) for axis in free] in ([], [tokens]), "a tensor has several entries for a token")
            require(at in varying or tensor.is_contiguous(), "a weight is not contiguous")
            is_rotary = arguments.get(at, ())[:1] == ("position_embeddings",)
            may_train = tensor.is_floating_point() and not is_rotary if at in varying else tensor.requires_grad
            return Layout(tuple(tensor.shape), tensor.dtype, tensor.device, trains and may_train, *free)

        layouts = [layout(*each) for each in enumerate(inputs)]
        counts = (*(len(each.computed) for each in calls), sum(recording.returns or [True]))
        varies, trained = [at in varying for at in range(len(inputs))], [each.trains for each in layouts]
        interface = Interface(inputs, varies, trained, counts)
        wiring = Wiring(
            names,
            layouts,
            weights,
            arguments,
            settings_in(given),
            autocast_on(states.device.type),
            calls,
            recording.returns,
        )
        build = functools.partial(Program, functools.partial(call, recording.replayed), interface, tokens)
        return Surveyed(kind_of((trace.signature, tokens, counts, *varies, *layouts)), wiring, build)

    def _weights(self) -> dict[int, Callable[[], Tensor]]:
        """By the `id` of each tensor that the traced modules hold."""

        def source(module: nn.Module, table: str | None, name: str) -> Callable[[], Tensor]:
            return lambda: dict.get(vars(module)[table] if table else vars(module), name)  # type: ignore[return-value]

        return self._rates.sources() | {
            id(value): source(module, table, name)
            for module in self._traced
            for table in (None, "_buffers", "_parameters")
            for name, value in (vars(module)[table] if table else vars(module)).items()
            if isinstance(value, Tensor)
        }

    def _state(self, args: Any, kwargs: Any) -> list[tuple[Path, int]]:
        """Only the module's Python would change it."""
        held = [
            args,
            kwargs,
            *({it: vars(each)[it] for it in vars(each) if "hooks" not in it} for each in self._traced),
        ]
        return [(path, id(value)) for path, value in leaves(held)]

    @contextmanager
    def _being_traced(self) -> Iterator[None]:
        modules = Modules(self.module)
        files = {sys.modules[type(each).__module__] for each in self._traced if package_of(type(each)) != "torch"}
        with ExitStack() as undo:
            undo.enter_context(tracing.traceable(modules))
            undo.enter_context(self._rates.as_inputs(modules))
            undo.enter_context(swapped("_call_impl", [(each, opaque(each._call_impl)) for each in self._opaque]))
            # ZeRO-3 may have put its own in place, which differs only in what it saves.
            undo.enter_context(swapped("linear", [(nn.functional, torch._C._nn.linear)]))
            for file in files:
                for name, value in list(vars(file).items()):
                    if inspect.isfunction(value) and package_of(value) == "liger_kernel":
                        undo.enter_context(swapped(name, [(file, opaque(value))]))
            yield


def stays_whole(module: nn.Module) -> bool:
    """Which experts run depends on the data."""
    forward = vars(module).get("_old_forward", module.forward)  # accelerate's device hook keeps it there.
    has_device_hook = "_hf_hook" in vars(module)
    return "experts" in module._modules or has_device_hook or package_of(forward) not in _PLAIN_PYTORCH


class _RecordedCall(NamedTuple):
    function: Callable[..., Any]
    leaves: list[Any]
    structure: _pytree.TreeSpec
    result: Any

    def wired(self, places: dict[int, int], paths: dict[int, Path]) -> OpaqueCall:
        """`places` are those of the trace's inputs, and `paths` those of the module's arguments, each by its `id`."""
        computed = [at for at, each in enumerate(self.leaves) if isinstance(each, Tensor)]
        others = {at: id(each) for at, each in enumerate(self.leaves) if not isinstance(each, (Tensor, *_CONSTANTS))}
        require(paths.keys() >= set(others.values()), "it hands an object of its own to a kernel")
        constants = [each if isinstance(each, _CONSTANTS) else None for each in self.leaves]
        results = {places[id(each)]: path for path, each in leaves(self.result) if id(each) in places}
        handed_on = {at: paths[key] for at, key in others.items()}
        return OpaqueCall(self.function, constants, self.structure, computed, handed_on, results)


class _Recording:
    """Makes a module a pure function: what its opaque calls return are inputs, and what they are given are outputs."""

    def __init__(self) -> None:
        self.calls: list[_RecordedCall] = []
        self.returns: tuple[bool, ...] | None = None
        self._given: list[list[Tensor]] = []

    def outputs(self, forward: Callable[[], Any]) -> tuple[Tensor, ...]:
        self._given = []
        result = forward()
        members = result if type(result) is tuple else (result,)
        require(all(isinstance(each, Tensor | None) for each in members), "it returns more than tensors")
        self.returns = tuple(each is not None for each in members) if type(result) is tuple else None
        return *(each for given in self._given for each in given), *(each for each in members if each is not None)

    def made(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        flat, structure = self._note(args, kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        require(all(isinstance(it, Tensor | None) for _, it in leaves(result)), "a kernel returns more than tensors")
        fresh = _pytree.tree_map_only(Tensor, lambda it: it.clone(memory_format=torch.contiguous_format), result)
        # Our attention stays marked, so that a checkpoint can keep its output. The others were marked only for tracing.
        own = function.__wrapped__  # type: ignore[attr-defined]
        function = function if package_of(own) == "replacements" else own
        self.calls.append(_RecordedCall(function, flat, structure, fresh))
        return fresh

    def replayed(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        flat, _ = self._note(args, kwargs)
        require(not any(isinstance(each, torch.SymInt) for each in flat), "it hands the number of tokens to a kernel")
        return self.calls[len(self._given) - 1].result

    def _note(self, args: Any, kwargs: Any) -> tuple[list[Any], _pytree.TreeSpec]:
        flat, structure = _pytree.tree_flatten((args, kwargs))
        self._given.append([each for each in flat if isinstance(each, Tensor)])
        return flat, structure
