"""Asks of a model what does not depend on the batch: whose code it runs, what its head does, and its noise."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from replacements._distributed import sharding
from replacements._distributed.agreement import agreed, all_reduce_max
from replacements._distributed.engine import Engine, engine_of, unwrapped
from replacements._model.findings import Findings
from replacements._model.head import FusedHead, plain_head
from replacements._model.inspected import TOKEN_TYPES, Inspected, Noise, takes
from replacements._model.modules import without_adapters
from replacements._model.own_head import OwnHead
from replacements._model.structure import Structure
from replacements._model.traits import has_activated_lora
from replacements._probes.head import measure_logit_rule
from replacements._probes.noise import watch_a_call
from replacements._probes.own_head import find_own_head
from replacements._step_aside import OwnLogits, require, step_aside_if, unless_trusted

# A run moves between a few states: adapters on and off, training and evaluation.
_FINDINGS_KEPT, _STRUCTURES_KEPT = 32, 3


class Inspector:
    """One trainer's. A new trainer probes the model again, whatever was done to it in between."""

    def __init__(self) -> None:
        self._findings: WeakKeyDictionary[nn.Module, dict[Hashable, Findings]] = WeakKeyDictionary()
        self._structures: dict[nn.Module, list[Structure]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Inspector, ()

    def hold_only(self, *models: nn.Module | None) -> None:
        """A structure keeps its model alive, so those of other models are read anew for each call."""
        kept = (unwrapped(each) for each in models if each is not None)
        self._structures = {model: self._structures.get(model, []) for model in kept}

    def structure_of(self, wrapped: nn.Module) -> Structure:
        model = unwrapped(wrapped)
        known = self._structures.get(model, [])
        if (structure := next((each for each in known if each.is_current()), None)) is None:
            structure = Structure(model)
            known[:] = filter(structure.has_the_parts_of, known)  # The others would keep what was replaced alive.
        known[:] = [structure, *(each for each in known if each is not structure)][:_STRUCTURES_KEPT]
        return structure

    def is_training(self, wrapped: nn.Module) -> bool:
        """True only if `train()` would change nothing. That walks the modules far more slowly."""
        return wrapped.training and any(it.is_still_training() for it in self._structures.get(unwrapped(wrapped), ()))

    def for_scoring(self, wrapped: nn.Module, device: torch.device, *others: nn.Module) -> Inspected:
        """Raises StepAside if only TRL can score with this model, or with one of the `others`."""
        engine, model = engine_of(wrapped), unwrapped(wrapped)
        models = {unwrapped(each): each for each in (*others, wrapped)}
        structures = {each: self.structure_of(each) for each in models}
        agreed(engine, lambda: require_known_code(*structures.values()))
        heads = {each: self._head(outer, structures[each], device, engine) for each, outer in models.items()}
        head, structure = heads[model], structures[model]
        findings = self._findings_for(model, (device, isinstance(head, str), structure.version()))
        inspected = Inspected(wrapped, model, head, structure.modules, structure.traits, engine, findings, Noise())
        if inspected.traits.why_stock_layout:
            return inspected
        token_types = tuple(name for name in TOKEN_TYPES if takes(model, name))
        noise = findings.once("noise", lambda: watch_a_call(inspected, device, token_types))
        traits = inspected.traits._replace(why_stock_layout=noise.why_stock_layout)
        return inspected._replace(traits=traits, noise=noise)

    def for_generation(self, structure: Structure, device: torch.device) -> Inspected:
        """Generation has probes of its own, and leaves the head alone."""
        model = structure.modules.all[0]
        engine = engine_of(model)
        agreed(engine, lambda: require_known_code(structure))
        findings = self._findings_for(model, ("generation", device, structure.version()))
        return Inspected(model, model, "not probed", structure.modules, structure.traits, engine, findings, Noise())

    def _head(
        self, wrapped: nn.Module, structure: Structure, device: torch.device, caller: Engine
    ) -> FusedHead | OwnHead | str:
        """`caller` is the engine of the model that is about to score. It says whether the other ranks are here too."""
        model = unwrapped(wrapped)
        findings = self._findings_for(model, (device, structure.head_version()))
        try:
            # A logging tool may have hooked the model on one rank only.
            linear = agreed(caller, lambda: _usable_head(model))
            return FusedHead(linear, findings.once("head", lambda: measure_logit_rule(model, linear, device)))
        except OwnLogits as failure:
            reason = str(failure)
        if engine_of(wrapped).joint_backward:  # Each chunk would be a call of the head, and ranks differ in chunks.
            return reason
        return findings.once(("own head", reason), lambda: find_own_head(model, device, reason)) or reason

    def _findings_for(self, model: nn.Module, version: Hashable) -> Findings:
        known, engine = self._findings.setdefault(model, {}), engine_of(model)
        next_number = max((each.number for each in known.values()), default=-1) + 1
        findings = known.pop(version, None) or Findings(engine, next_number)
        if engine.joint_forward:  # A probe is then a collective call, and the model may have changed on one rank only.
            highest, negated_lowest = all_reduce_max([findings.number, -findings.number])
            findings = findings if highest == -negated_lowest else Findings(engine, max(highest, next_number))
        known[version] = findings
        if len(known) > _FINDINGS_KEPT:
            del known[next(iter(known))]
        return findings


def require_known_code(*structures: Structure) -> None:
    """No probe can show that the user's code will never act on a position, a step or the size of a call."""
    for structure in structures:
        step_aside_if(unless_trusted(structure.users_code(), "that treats each token alike in any call"))


def _usable_head(model: nn.Module) -> nn.Linear:
    is_parallel = isinstance(model, nn.DataParallel)
    require(not is_parallel, "the model is in a DataParallel wrapper. Launch one process for each GPU instead")
    is_compiled = hasattr(model, "_orig_mod") or model._compiled_call_impl is not None
    require(not is_compiled, "the model is compiled with torch.compile")
    is_hooked = sharding.have_hooks(each._forward_hooks for each in (model, without_adapters(model)))
    require(not is_hooked, "the model has forward hooks, which may read its logits")
    require(not has_activated_lora(model), "activated LoRA looks for its tokens in the very rows that TRL passes")
    linear = plain_head(model)
    sharding.require_head_in_reach(model, linear)
    return linear
