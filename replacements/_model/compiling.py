"""Which kinds of layer a run compiles. Counts decide and never a clock, so that two runs choose alike."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from replacements._step_aside import StepAside, require, step_aside_if

_Kernel = TypeVar("_Kernel")
# Compiling a kind of layer takes as long as this many of its calls then save. Adapters add to both alike.
_CALLS_TO_REPAY = {"cpu": 100_000, "cuda": 150_000}
# Evaluation or a second adapter may give a layer another kind. More are a setting that follows a schedule.
_MOST_COMPILATIONS_OF_A_LAYER = 3
_KINDS_KEPT = 256


@dataclass(eq=False)
class Kind:
    """The layers with one signature, in any model of the process. It holds no weights."""

    kernel: Any = None
    """Their compiled code, once there is any."""


@functools.lru_cache(_KINDS_KEPT)
def kind_of(signature: Hashable) -> Kind:
    return Kind()


def require_compiler_for(device: torch.device) -> None:
    require(device.type in _CALLS_TO_REPAY, f"we do not compile for {device.type}")


def repays(layers: int, expected_steps: float, device: torch.device) -> bool:
    return layers * expected_steps >= calls_to_repay(device)


def calls_to_repay(device: torch.device) -> float:
    return _CALLS_TO_REPAY.get(device.type, math.inf)


@dataclass
class Compilation:
    """What one trainer has compiled and checked. Layers are known by their number."""

    purpose: str = "generate"
    expected_steps: float = 0
    """The decode steps to come, or training's calls counted as such, as of the decision to compile. 0 until then."""
    say: Callable[[str], None] | None = None
    seconds: float = 0
    verified: dict[int, object] = field(default_factory=dict)
    """The trace or the kernel that last gave each layer's eager result."""
    failures: dict[Kind, str] = field(default_factory=dict)
    """Why a kind's kernel cannot be built, or must not be used."""
    untraceable: dict[int, str] = field(default_factory=dict)
    _attempts: Counter[int] = field(default_factory=Counter)

    def kernel_for(
        self,
        kind: Kind,
        layers: list[int],
        build: Callable[[], _Kernel],
        device: torch.device,
        *,
        part: str = "decoder layer",
        alike: int = 0,
    ) -> _Kernel:
        """`layers` are those of the kind, or the first of so many `alike`. Raises StepAside if they get none."""
        step_aside_if(self.failures.get(kind))
        if kind.kernel is None:
            is_rare = not repays(alike or len(layers), self.expected_steps, device)
            require(not is_rare, "its kind is too rare to repay compiling")
            keeps_changing = min(self._attempts[each] for each in layers) >= _MOST_COMPILATIONS_OF_A_LAYER
            require(not keeps_changing, "what it computes keeps changing")
            self._attempts.update(layers)
            kind.kernel = self._compiled(kind, build, part, alike or len(layers))
        kernel: _Kernel = kind.kernel
        return kernel

    def _compiled(self, kind: Kind, build: Callable[[], _Kernel], part: str, layers: int) -> _Kernel:
        say, start = self.say or (lambda line: None), time.perf_counter()
        say(
            f"grpo-patcher: compiling one {part} for the {layers} of its kind, to {self.purpose} faster. That takes "
            "up to a minute, once. PATCHER_COMPILE=0 leaves it out."
        )
        try:
            return build()
        except StepAside as reason:
            self.failures[kind] = str(reason)
            say(f"grpo-patcher: those layers go on eagerly, since {reason}.")
            raise
        finally:
            self.seconds += time.perf_counter() - start
