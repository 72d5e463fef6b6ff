"""Decides which parts a `generate` gets, runs it, and reports."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher import _status
from replacements._distributed.agreement import agreed
from replacements._distributed.engine import engine_of
from replacements._generation import pictures, probe, sampling
from replacements._generation.decoding import Carryover, Decoding
from replacements._generation.parts import KEEP_EVERY_CALL, Part, Parts, Reasons
from replacements._layouts.towers import PictureMemory
from replacements._model import dropout, traits
from replacements._model.costs import call_cost, size_of
from replacements._model.inspected import Inspected
from replacements._model.weights import Weights
from replacements._probes.inspector import Inspector
from replacements._scoring.features import DROPOUT_NOTE
from replacements._step_aside import require

FEATURE = "generation"
_STEPS_TO_REPAY_THE_CHECKS = 8
# Finding equal prompts takes the host as long as this many layers of a call.
_LAYERS_TO_COMPARE_ROWS = 1 / 4


class Choice(NamedTuple):
    inspected: Inspected
    parts: Parts
    reasons: Reasons

    def without(self, part: Part, reason: str | None = None) -> "Choice":
        """A part that has no use here needs no reason, and the status leaves it out."""
        others = {each: why for each, why in self.reasons.items() if each is not part}
        return Choice(self.inspected, self.parts - {part}, others | ({part: reason} if reason else {}))


def choose(inspector: Inspector, model: nn.Module, device: torch.device, wanted: Parts) -> Choice:
    """Raises StepAside if `generate` has to run as it is. With sharded weights, all ranks have to call it."""
    structure = inspector.structure_of(model)
    modules = structure.modules

    def check() -> None:
        require(not traits.is_compiled(modules), "the model is compiled with torch.compile")
        require(not traits.learns_a_prompt(modules), "prompt learning puts its own tokens into the cache")
        require(not traits.has_activated_lora(model), "activated LoRA follows each row by its number")

    agreed(engine_of(model), check)
    inspected = inspector.for_generation(structure, device)
    hook = structure.hook() if Part.GRAPHS in wanted else None
    reasons = {Part.GRAPHS: f"{hook}, which a graph would not run"} if hook else {}
    reasons |= probe.reasons_against(inspected, device, wanted.difference(reasons))
    return Choice(inspected, wanted.difference(reasons), reasons)


class Report:
    """What the calls of `generate` for one batch have done."""

    def __init__(self) -> None:
        self.ran: set[Part] = set()
        self.reasons: Reasons = {}
        self.slower_layers: dict[int, str] = {}
        self.notes: list[str] = []

    def publish(self) -> None:
        reasons = dict(self.reasons)
        # Each layer runs in one of these two ways, so the faster one that was asked for is the one to speak of.
        fastest = Part.TRACES if Part.COMPILE in reasons and Part.COMPILE not in self.ran else Part.COMPILE
        if fastest is Part.COMPILE:
            reasons.pop(Part.TRACES, None)
        if self.slower_layers:
            reasons.setdefault(fastest, next(iter(self.slower_layers.values())))
        by_reason = _by_reason({it.value: reasons[it] for it in Part if it in reasons and it not in self.ran})
        if not self.ran and len(by_reason) == 1:
            _status.report_off(next(iter(by_reason)), FEATURE)
            return
        without = [f"without {', '.join(names)}, since {reason}" for reason, names in by_reason.items()]
        layers = _by_reason({str(at): why for at, why in sorted(self.slower_layers.items()) if fastest in self.ran})
        without += [f"without {fastest.value} for layer {', '.join(at)}, since {why}" for why, at in layers.items()]
        ran = ", ".join(part.value for part in Part if part in self.ran)
        _status.report_on(FEATURE, ran, *without, *self.notes)


@dataclass
class Rollout:
    """The calls of `generate` for one generation batch: one, or one for each turn of a tool loop."""

    calls: int = 0
    begins_compiling: bool = False
    choice: Choice | None = None
    weights: Weights | None = None
    """Those that the kept cache was made with."""
    memory: Carryover = field(default_factory=Carryover)
    pictures: PictureMemory = field(default_factory=PictureMemory)
    report: Report = field(default_factory=Report)


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names


def run(
    call: Callable[[], Tensor],
    choice: Choice,
    device: torch.device,
    memory: Carryover,
    seen: PictureMemory,
    report: Report,
) -> tuple[Tensor, int, int]:
    """The sequences, how many tokens fewer the decoder ran, and its decode steps."""
    inspected, parts, reasons = choice
    decoding = Decoding(inspected, parts - {Part.PICTURES}, memory, call_cost(inspected.model, device))
    with ExitStack() as changes:
        if Part.PICTURES in parts:
            changes.enter_context(pictures.shared(inspected, seen, decoding.ran, decoding.reasons))
        changes.enter_context(decoding.active())
        sequences = call()
    report.ran |= decoding.ran
    report.reasons |= reasons | decoding.reasons
    report.slower_layers |= decoding.slower_layers
    if report.ran - KEEP_EVERY_CALL and any(each.training for each in dropout.in_adapters(inspected.modules)):
        report.notes = [DROPOUT_NOTE]
    report.publish()
    return sequences, decoding.tokens_saved, decoding.steps


def require_enough_work(model: nn.Module, tokens: Tensor, config: Any) -> None:
    """For a text batch of one turn. Checking the model and building the static cache cost about one decode step."""
    steps = getattr(config, "max_new_tokens", None) or _STEPS_TO_REPAY_THE_CHECKS
    if steps < _STEPS_TO_REPAY_THE_CHECKS and not engine_of(model).joint_forward:
        pays = tokens.numel() >= _LAYERS_TO_COMPARE_ROWS * call_cost(model, tokens.device) / size_of(model).layers
        require(pays, "the batch is too small, and the completions too short, for that to pay")


def require_plain_call(model: nn.Module, config: Any) -> None:
    """What can be told before any probe."""
    sampling.require_transformers_loop(model)
    sampling.require_known_bound_arguments(model)
    if config is not None:
        sampling.require_plain(sampling.with_bound_settings(model, config))
