"""Finds which modules pass information between tokens, from one backward pass.

At each module's output the gradient is replaced by one for a few chosen tokens. If any other token then has a gradient
at the module's input, it mixes tokens. That is a test for exact zeros, and so holds in any precision.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed.sharding import whole_shape
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules, layers_of
from replacements._model.patch import Scope
from replacements._probes.trial import run_trial


class Mixing(NamedTuple):
    """The outermost modules of each kind inside the model's layers, by their place in `Modules.all`."""

    mixers: tuple[int, ...]
    position_wise: tuple[int, ...]
    """Those that take and give nothing but one entry for each token, and have a matrix or draw noise."""
    first_layer: tuple[int, ...]


class _Signal(NamedTuple):
    tokens: int
    chosen: slice


@dataclass(eq=False)
class _Call:
    module: nn.Module
    may_be_flat: bool
    """Whether a flat list of tokens is known to be the batch's. An expert's is a selection, in its own order."""
    calls: list["_Call"] = field(default_factory=list)
    is_regular: bool = True
    at_input: list[Tensor] = field(default_factory=list)
    at_output: list[Tensor] = field(default_factory=list)
    """For each gradient that passed, whether a token other than the chosen ones had any."""

    def strays(self) -> Iterator[Tensor]:
        """What its own code is to blame for. A call that cannot be watched at both ends counts as its caller's."""
        yield from self.at_input
        for call in self.calls:
            yield from call.at_output
            yield from () if call.is_watched else call.strays()

    @property
    def is_watched(self) -> bool:
        return bool(self.at_input and self.at_output)

    def walk(self) -> Iterator["_Call"]:
        yield self
        for call in self.calls:
            yield from call.walk()


def find_mixing(
    inspected: Inspected,
    inputs: dict[str, Tensor],
    chosen: slice,
    scope: Scope = nullcontext,
) -> Mixing:
    """Call it inside `probing`. `chosen` counts through the tokens of all rows."""
    layers = _trace(inspected, inputs, _Signal(inputs["input_ids"].numel(), chosen), scope)
    calls = [call for layer in layers for call in layer.walk()]
    mixers = {call.module for call in calls if call.is_watched and any(call.strays())}
    irregular = {call.module for call in calls if not (call.is_watched and call.is_regular)}
    everything = inspected.modules.all
    noisy = {everything[number] for number in inspected.noise.sources}

    def is_position_wise(call: _Call) -> bool:
        inside = {each.module for each in call.walk()}
        worthwhile = inside & noisy or _has_matrix(call.module)
        return call.module not in irregular and not inside & mixers and bool(worthwhile)

    numbers = {module: number for number, module in enumerate(everything)}

    def outermost(matches: Callable[[_Call], bool]) -> tuple[int, ...]:
        found, waiting = set(), [call for layer in layers for call in layer.calls]
        for call in waiting:  # It grows as it is read.
            if matches(call):
                found.add(numbers[call.module])
            else:
                waiting += call.calls
        return tuple(sorted(found))

    first = tuple(numbers[layer.module] for layer in layers[:1])
    return Mixing(outermost(lambda call: call.module in mixers), outermost(is_position_wise), first)


def _has_matrix(module: nn.Module) -> bool:
    """Some quantized layers keep theirs as a buffer."""
    return any(len(whole_shape(each)) > 1 for each in (*module.parameters(), *module.buffers()))


def _trace(inspected: Inspected, inputs: dict[str, Tensor], signal: _Signal, scope: Scope) -> list[_Call]:
    """The calls of the model's layers."""
    batch, layers = inputs["input_ids"].shape, layers_of(inspected.model)
    root = _Call(inspected.model, may_be_flat=False)
    running: list[_Call] = [root]

    def tapped(call: _Call, notes: list[Tensor], value: Any, *, may_be_flat: bool) -> Any:
        if type(value) is tuple:
            return tuple(tapped(call, notes, each, may_be_flat=may_be_flat) for each in value)
        if not isinstance(value, Tensor):
            call.is_regular &= isinstance(value, int | float | str | None)
            return value
        if not (value.shape[:2] == batch or (may_be_flat and value.shape[:1] == (batch.numel(),))):
            call.is_regular = False
            return value
        return _Tap.apply(value, signal, notes) if value.requires_grad else value  # type: ignore[no-untyped-call]

    def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = _Call(module, may_be_flat=len(running) == 2 and module in running[1].module.children())
        running[-1].calls.append(call)
        running.append(call)
        args, values = tapped(call, call.at_input, (args, tuple(kwargs.values())), may_be_flat=call.may_be_flat)
        return args, dict(zip(kwargs, values, strict=True))

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        call = running.pop()
        return tapped(call, call.at_output, output, may_be_flat=bool(call.may_be_flat or call.calls))

    with ExitStack() as hooks:

        def upstream(states: Tensor) -> Tensor:
            hooks.close()  # A recomputation is no call of the model's.
            return torch.ones_like(states)

        for module in dict.fromkeys(each for layer in layers for each in Modules(layer).all):
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        run_trial(inspected, inputs, scope, upstream=upstream)
    return root.calls


class _Tap(torch.autograd.Function):
    """Notes whether a gradient strays from the chosen tokens, and sends on one that does not."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, signal: _Signal, notes: list[Tensor]) -> Tensor:
        ctx.signal, ctx.notes = signal, notes
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        tokens, chosen = ctx.signal
        by_token = gradient.reshape(tokens, -1)
        ctx.notes.append(by_token[: chosen.start].any() | by_token[chosen.stop :].any())
        fresh = torch.zeros_like(by_token)
        fresh[chosen] = torch.nan  # It also passes a weight of zero.
        return fresh.view(gradient.shape), None, None
