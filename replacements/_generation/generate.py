"""Decides which parts a `generate` gets, runs it, and reports."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher import _status
from replacements._distributed.agreement import agreed
from replacements._generation import pictures, probe, sampling
from replacements._generation.decoding import Carryover, Decoding
from replacements._generation.parts import KEEP_EVERY_CALL, Part, Parts, Reasons
from replacements._model import traits
from replacements._model.inspected import Inspected, inspect_without_probes
from replacements._packing.towers import PictureMemory
from replacements._scoring.budget import call_cost
from replacements._step_aside import refuse, why_not

FEATURE = "generation"


class Choice(NamedTuple):
    inspected: Inspected
    parts: Parts
    reasons: Reasons

    def without(self, part: Part, reason: str | None = None) -> "Choice":
        """A part that has no use here needs no reason, and the status leaves it out."""
        others = {each: why for each, why in self.reasons.items() if each is not part}
        return Choice(self.inspected, self.parts - {part}, others | ({part: reason} if reason else {}))


def choose(model: nn.Module, device: torch.device, owner: Hashable, wanted: Parts) -> Choice:
    """Raises StepAside if `generate` has to run as it is. With sharded weights, all ranks have to call it."""
    inspected = inspect_without_probes(model, device, (FEATURE, owner))
    modules = inspected.modules

    def check() -> None:
        refuse("the model is compiled with torch.compile" if traits.is_compiled(modules) else None)
        refuse("prompt learning puts its own tokens into the cache" if traits.learns_a_prompt(modules) else None)
        refuse("activated LoRA follows each row by its number" if traits.has_activated_lora(model) else None)

    agreed(inspected.engine, check)
    reasons = probe.reasons_against(inspected, device, wanted)
    hooks = "the model has hooks, which may expect every row" if traits.has_user_hooks(modules) else None
    if reason := why_not(lambda: agreed(inspected.engine, lambda: refuse(hooks))):
        reasons = dict.fromkeys(wanted - KEEP_EVERY_CALL, reason) | reasons
    return Choice(inspected, wanted.difference(reasons), reasons)


class Report:
    """What the calls of `generate` for one batch have done."""

    def __init__(self) -> None:
        self.ran: set[Part] = set()
        self.reasons: Reasons = {}

    def publish(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for part in Part:
            if part in self.reasons and part not in self.ran:
                by_reason.setdefault(self.reasons[part], []).append(part.value)
        if not self.ran and len(by_reason) == 1:
            _status.report_off(next(iter(by_reason)), FEATURE)
            return
        without = [f"without {', '.join(names)}, since {reason}" for reason, names in by_reason.items()]
        _status.report_on(FEATURE, ", ".join(part.value for part in Part if part in self.ran), *without)


def run(
    call: Callable[[], Tensor],
    choice: Choice,
    device: torch.device,
    memory: Carryover,
    seen: PictureMemory,
    report: Report,
) -> tuple[Tensor, int]:
    """The sequences, and how many tokens fewer the decoder ran."""
    inspected, parts, reasons = choice
    decoding = Decoding(inspected, parts - {Part.PICTURES}, memory, call_cost(inspected, device))
    with ExitStack() as changes:
        if Part.PICTURES in parts:
            changes.enter_context(pictures.shared(inspected, seen, decoding.ran, decoding.reasons))
        changes.enter_context(decoding.active())
        sequences = call()
    report.ran |= decoding.ran
    report.reasons |= reasons | decoding.reasons
    report.publish()
    return sequences, decoding.tokens_saved


def require_plain_call(model: nn.Module, config: Any) -> None:
    """What can be told before any probe."""
    sampling.require_transformers_loop(model)
    if config is not None:
        sampling.require_plain(config)
