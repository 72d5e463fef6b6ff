"""Runs one real call of a layer in several ways, and leaves the cache and the random stream as they were."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._generation.decoder_call import tensors_in
from replacements._model.arguments import leaves
from replacements._model.modules import Modules
from replacements._model.random_streams import forked_torch_stream
from replacements._model.tracing import Recorder, Trace
from replacements._probes.harness import failing_on
from replacements._probes.tolerance import TOLERANCE, typical
from replacements._step_aside import StepAside, require

_ROUNDINGS = 2  # A compiled layer keeps its sums in float32, where the eager one rounds each.


class Trial(NamedTuple):
    module: nn.Module
    call: functools.partial[Any]
    inputs: list[Tensor]
    """As the survey has wired them."""
    cached: list[Tensor]
    """Those of them that belong to the cache."""

    def trace(self) -> Trace:
        recorder = Recorder(self.inputs[0].device)
        with self._undone(), recorder:
            _, trace = recorder.record(self.call)
        if isinstance(trace, str):
            raise StepAside(trace)
        # An argument may have been copied, to make it contiguous.
        given = {id(each) for each in tensors_in([self.call.args, self.call.keywords])}
        pairs = zip(trace.inputs.values(), self.inputs, strict=False)
        is_same = all(it is wired or (id(it) in given and torch.equal(it, wired)) for it, wired in pairs)
        require(is_same and len(trace.inputs) == len(self.inputs), "its code takes another path at some sizes")
        return trace

    def eagerly(self, cache: Any) -> list[Tensor] | None:
        """None if the layer has set anything in its arguments, the cache or its modules: only its Python does that."""
        held = [self.call.args, self.call.keywords, *map(vars, [cache, *cache.layers, *Modules(self.module).all])]
        before = list(leaves(held))
        outcome = self._outcome(self.call)
        is_as_before = [(path, id(it)) for path, it in leaves(held)] == [(path, id(it)) for path, it in before]
        return outcome if is_as_before else None

    def difference(self, run: Callable[[], Any], expected: list[Tensor], precision: torch.dtype) -> str | None:
        try:
            with failing_on("the step"):
                actual = self._outcome(run)
        except StepAside as reason:
            return str(reason)
        # A layer adds to its input, and a large input would hide a fault in what it adds.
        states = tensors_in([self.call.args, self.call.keywords])[0]
        outputs = expected[: len(expected) - len(self.cached)]
        before = [states if each.shape == states.shape else torch.zeros_like(each) for each in outputs] + self.cached
        agrees = len(actual) == len(expected) and all(
            map(functools.partial(_agree, precision), actual, expected, before)
        )
        return None if agrees else "it gives another result than eagerly"

    def _outcome(self, run: Callable[[], Any]) -> list[Tensor]:
        """The outputs, and then the cache's tensors."""
        with self._undone():
            return [each.clone() for each in (*tensors_in(run()), *self.cached)]

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = [each.clone() for each in self.cached]
        try:
            with forked_torch_stream(self.inputs[0].device):
                yield
        finally:
            for now, old in zip(self.cached, before, strict=True):
                now.copy_(old)


def _agree(precision: torch.dtype, actual: Tensor, expected: Tensor, before: Tensor) -> bool:
    """Row by row, relative to what the step has changed, and beyond the rounding of the sum."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)

    def norms(values: Tensor) -> Tensor:
        result: Tensor = torch.atleast_2d(values).flatten(1).float().norm(dim=1)
        return result

    rounding = _ROUNDINGS * torch.finfo(expected.dtype).eps * norms(expected * (expected != before))
    errors = (norms(actual - expected) - rounding) / norms(expected - before).clamp(min=1e-30)
    return typical(errors, precision) <= TOLERANCE[precision].output
