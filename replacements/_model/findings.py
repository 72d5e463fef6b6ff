"""Remembers what probes have found, for as long as the model stays as they saw it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from replacements._distributed.agreement import agreed, is_single_process
from replacements._distributed.engine import Engine
from replacements._ops.out_of_memory import is_out_of_memory
from replacements._step_aside import StepAside

_Finding = TypeVar("_Finding")


class _Undecided(StepAside):
    """Holds for this call alone."""


class Findings:
    """Those about one state of one model."""

    def __init__(self, engine: Engine, number: int) -> None:
        self.engine, self.number = engine, number
        self.training: Hashable = None
        """What trained in the last pass with a gradient, and under which checkpoints. None before the first."""
        self._found: dict[Hashable, Any] = {}

    def once(self, key: Hashable, probe: Callable[[], _Finding], *, on_this_rank: bool = False) -> _Finding:
        """Runs a probe on first use. Later calls give the same finding, or step aside for the same reason.

        The ranks agree on it, unless it is `on_this_rank`: for a probe that others may not reach.
        """
        if key not in self._found:
            try:
                self._found[key] = probe() if on_this_rank else agreed(self.engine, probe)
            except _Undecided:
                raise
            except StepAside as reason:
                self._found[key] = type(reason)(str(reason))  # Without its traceback, which holds the model.
            except (MemoryError, RuntimeError) as error:
                # Other ranks may be waiting inside the probe.
                if not (is_out_of_memory(error) and is_single_process()):
                    raise
        if key not in self._found:
            raise _Undecided("a probe ran out of memory, and will run again")
        if isinstance(self._found[key], StepAside):
            raise type(self._found[key])(str(self._found[key]))
        finding: _Finding = self._found[key]
        return finding
