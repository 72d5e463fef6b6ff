"""Finds each decoder layer's kind and tensors as they are now, in one recorded step on made-up rows.

That is done for each `generate`, in place of the guards that `torch.compile` would run in every call.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from replacements._generation.cache import StaticCache
from replacements._model import tracing
from replacements._model.arguments import Path, leaves, settings_in
from replacements._model.compiling import Kind, kind_of
from replacements._model.inductor import Kernel
from replacements._model.patch import around
from replacements._step_aside import require


class Sizes(NamedTuple):
    """Of the made-up step. The model has neither, so a dimension of such a size is known to be free."""

    rows: int
    length: int


def sizes_for(config: Any) -> Sizes:
    """The length is a multiple of 16 as the real ones are, which attention kernels ask about."""
    taken = {each for each in vars(config).values() if isinstance(each, int)}
    primes = (7, 11, 13, 17, 19, 23)
    return Sizes(
        next(it for it in primes if it not in taken), next(16 * it for it in primes[1:] if 16 * it not in taken)
    )


class Wiring(NamedTuple):
    """Where a layer's trace finds its inputs. Each table is by their place in the trace."""

    weights: list[Tensor | None]
    """None for the others."""
    arguments: dict[int, Path]
    """Into `(args, kwargs)`."""
    cached: dict[int, int]
    """Into `StaticCache.tensors`."""
    layouts: dict[int, tuple[Any, Any]]
    """The shape and dtype of those two."""
    settings: dict[Path, Any]
    free: Sizes

    def inputs(self, args: Any, kwargs: Any, cache: StaticCache) -> tuple[list[Tensor], list[int]]:
        """Those of a real call, and its rows and length. Raises StepAside if it differs from the survey's otherwise."""
        given, sizes = dict(leaves((args, kwargs))), dict[int, int]()
        require(settings_in(given) == self.settings, "its arguments change from step to step")
        inputs: list[Any] = list(self.weights)
        for at, (shape, dtype) in self.layouts.items():
            tensor = given[self.arguments[at]].contiguous() if at in self.arguments else cache.tensors[self.cached[at]]
            pairs = zip(shape, tensor.shape, strict=False)
            expected = [sizes.setdefault(old, new) if old in self.free else old for old, new in pairs]
            fits = tensor.dtype == dtype and tensor.ndim == len(shape) and list(tensor.shape) == expected
            require(fits, "its arguments have other shapes than the rows and the length explain")
            inputs[at] = tensor
        return inputs, [sizes.get(each, each) for each in self.free]


class Surveyed(NamedTuple):
    kind: Kind
    wiring: Wiring
    build: Callable[[], Kernel]
    """It holds the made-up step's tensors."""


def survey(
    layers: dict[int, nn.Module], step: Callable[[], object], cache: StaticCache, given: list[Tensor], sizes: Sizes
) -> dict[int, Surveyed | str]:
    """`step` runs the decoder on the `given` tensors and `cache`. A string says why a layer has to run as it is."""
    recorder, found = tracing.Recorder(given[0].device), dict[int, Surveyed | str]()
    recorder.made.update({id(each): each for each in given})
    in_cache = {id(each): place for place, each in enumerate(cache.tensors)}
    traces: dict[int, tuple[Callable[[], Any], tracing.Trace, dict[Path, Any]]] = {}

    def record(number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, lengths_read = functools.partial(forward, *args, **kwargs), cache.lengths_read
        arguments = dict(leaves((args, kwargs)))
        result, trace = recorder.record(call)
        known = in_cache.keys() | map(id, arguments.values())
        if isinstance(trace, str):
            found[number] = trace
        elif [path for path, _ in leaves((args, kwargs))] != list(arguments):
            found[number] = "it passes something on through its arguments"
        elif number in traces:
            found[number] = "it runs twice in a step"
        elif cache.lengths_read != lengths_read:
            found[number] = "it asks for the cache's length"
        elif any(id(each) in recorder.made and id(each) not in known for each in trace.inputs.values()):
            found[number] = "it reads a tensor that is not among its arguments"
        else:
            traces[number] = call, trace, arguments
        return result

    with around({layer: functools.partial(record, at) for at, layer in layers.items()}).applied(), recorder:
        step()
    return {number: _surveyed(*each, in_cache, sizes) for number, each in traces.items()} | found


def _surveyed(
    call: Callable[[], Any], trace: tracing.Trace, given: dict[Path, Any], in_cache: dict[int, int], sizes: Sizes
) -> Surveyed:
    inputs, paths = list(trace.inputs.values()), {id(each): path for path, each in given.items()}
    cached = {at: in_cache[id(each)] for at, each in enumerate(inputs) if id(each) in in_cache}
    arguments = {at: paths[id(each)] for at, each in enumerate(inputs) if id(each) in paths and at not in cached}
    layouts = {at: (inputs[at].shape, inputs[at].dtype) for at in cached | arguments}
    weights = [None if at in layouts else each for at, each in enumerate(inputs)]
    varies = [each is None for each in weights]
    wiring = Wiring(weights, arguments, cached, layouts, settings_in(given), sizes)
    return Surveyed(
        kind_of((trace.signature, sizes, *varies)), wiring, functools.partial(Kernel, call, inputs, sizes, varies)
    )
