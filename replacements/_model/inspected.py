"""A model that has passed its checks, with what they found."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._distributed import sharding
from replacements._distributed.agreement import agreed
from replacements._distributed.engine import Engine, engine_of, unwrapped
from replacements._model import fingerprint
from replacements._model.findings import Findings, findings_for
from replacements._model.head import head_replaced, plain_head
from replacements._model.head_probe import LogitRule, measure_logit_rule
from replacements._model.modules import Modules
from replacements._model.noise import TOKEN_TYPES, Noise, watch_a_call
from replacements._model.own_head import OwnHead, body_tapped, find_own_head
from replacements._model.traits import Traits, has_activated_lora, read_traits
from replacements._step_aside import OwnLogits, StepAside


class FusedHead(NamedTuple):
    linear: nn.Linear
    rule: LogitRule


class Inspected(NamedTuple):
    wrapped: nn.Module
    """The object that TRL passed in. Gradients are reduced only if it is the one called."""
    model: nn.Module
    head: FusedHead | OwnHead | str
    """A string says why the model's full logits have to be scored."""
    modules: Modules
    traits: Traits
    engine: Engine
    findings: Findings
    noise: Noise

    @property
    def has_dropout(self) -> bool:
        return bool(self.noise.sources)

    @property
    def attention(self) -> str:
        model: Any = self.model
        return str(model.config.get_text_config()._attn_implementation)

    def chunked_head(self) -> FusedHead | OwnHead:
        if isinstance(self.head, str):
            raise StepAside("needs the feature head")
        return self.head

    def states_given_to(self, run: Callable[[Tensor], tuple[Tensor, ...]]) -> AbstractContextManager[None]:
        """In here the model returns `(run(its last states), router logits or None)`."""
        head = self.chunked_head()
        if isinstance(head, OwnHead):
            return body_tapped(self.model, head.body, run)
        return head_replaced(self.model, head.linear, run)


def without_adapters(model: Any) -> nn.Module:
    base: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base


def takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(without_adapters(model)).forward).parameters


def inspect_model(wrapped: nn.Module, device: torch.device, owner: Hashable) -> Inspected:
    """Raises StepAside if only TRL can score with this model. What was found for one `owner` serves no other."""
    engine = engine_of(wrapped)
    model, head = check_head(wrapped, device, engine, owner)
    modules = Modules(model)
    findings = findings_for(model, (owner, device, isinstance(head, str), fingerprint.of_structure(modules)))
    inspected = Inspected(wrapped, model, head, modules, read_traits(modules), engine, findings, Noise())
    if inspected.traits.why_batch_stays:
        return inspected
    noise = findings.once(
        "noise", lambda: watch_a_call(inspected, device, tuple(name for name in TOKEN_TYPES if takes(model, name)))
    )
    return inspected._replace(traits=inspected.traits._replace(why_batch_stays=noise.why_batch_stays), noise=noise)


def inspect_without_probes(model: nn.Module, device: torch.device, owner: Hashable) -> Inspected:
    """For a caller that has probes of its own, and leaves the head alone."""
    modules = Modules(model)
    findings = findings_for(model, (owner, device, fingerprint.of_structure(modules)))
    return Inspected(model, model, "not probed", modules, read_traits(modules), engine_of(model), findings, Noise())


def check_head(
    wrapped: nn.Module, device: torch.device, caller: Engine, owner: Hashable
) -> tuple[nn.Module, FusedHead | OwnHead | str]:
    """`caller` is the engine of the model that is about to score, which says whether the other ranks are here too."""
    model = unwrapped(wrapped)
    findings = findings_for(model, (owner, device, fingerprint.of_head(model, without_adapters(model))))
    try:
        # A logging tool may have hooked the model on one rank only.
        linear = agreed(caller, lambda: _usable_head(model))
        rule = findings.once("head", lambda: measure_logit_rule(model, linear, device))
    except OwnLogits as reason:
        if engine_of(wrapped).joint_backward:  # Each chunk would be a call of the head, and ranks differ in chunks.
            return model, str(reason)
        return model, _own_head(model, device, findings, str(reason))
    return model, FusedHead(linear, rule)


def _usable_head(model: nn.Module) -> nn.Linear:
    if isinstance(model, nn.DataParallel):
        raise StepAside("the model is in a DataParallel wrapper. Launch one process for each GPU instead")
    if hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        raise StepAside("the model is compiled with torch.compile")
    if any(sharding.has_foreign_hooks(each._forward_hooks) for each in (model, without_adapters(model))):
        raise StepAside("the model has forward hooks, which may read its logits")
    if has_activated_lora(model):
        raise StepAside("activated LoRA looks for its tokens in the very rows that TRL passes")
    linear = plain_head(model)
    sharding.require_head_in_reach(model, linear)
    return linear


def _own_head(model: nn.Module, device: torch.device, findings: Findings, reason: str) -> OwnHead | str:
    found = findings.once(("own head", reason), lambda: find_own_head(model, without_adapters(model), device, reason))
    return found or reason
