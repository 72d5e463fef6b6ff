"""What a small probe cannot find out about a model, read from its modules."""

import inspect
import math
from typing import Any, NamedTuple

from torch import nn

from replacements._distributed.sharding import gathers_separately
from replacements._model.modules import Modules


class Traits(NamedTuple):
    why_stock_layout: str | None
    """Why the update is TRL's only if the model sees the very batch that TRL padded."""
    rotary_limit: float
    """From this padded width, a row's scores depend on the longest row beside it."""
    index_limit: float
    """From this many packed tokens, a token's score depends on its index among them."""

    def depends_on_padding(self, width: int) -> str | None:
        return self.why_stock_layout or self.depends_on_longest_row(width)

    def depends_on_longest_row(self, width: int) -> str | None:
        reason = f"the model's rotary frequencies follow the batch's longest row, from {self.rotary_limit} tokens"
        return reason if width >= self.rotary_limit else None

    def depends_on_packed_index(self, tokens: int) -> str | None:
        reason = f"the model scales attention by a token's index, from {self.index_limit} tokens"
        return reason if tokens >= self.index_limit else None


def read_traits(modules: Modules) -> Traits:
    rotary_limits, index_limits = [math.inf], [math.inf]
    for rotary in modules.having("rope_type"):
        kinds, config = str(rotary.rope_type), vars(rotary).get("config")  # A name, or one for each kind of layer.
        settings = getattr(config, "__dict__", {})
        original = _values_of("original_max_position_embeddings", settings)
        if "dynamic" in kinds or "longrope" in kinds:
            rotary_limits += [rotary.config.max_position_embeddings, *(original if "longrope" in kinds else [])]
        index_limits += original if _values_of("llama_4_scaling_beta", settings) else []
    index_limits += [each.floor_scale for each in modules.having("floor_scale") if each.attn_temperature_tuning]
    return Traits(_why_stock_layout(modules), min(rotary_limits), min(index_limits))


def _values_of(name: str, settings: dict[str, Any]) -> list[Any]:
    """Where a rotary setting sits in the config differs between releases and models."""
    nested = [found for value in settings.values() if isinstance(value, dict) for found in _values_of(name, value)]
    return [settings[name], *nested] if settings.get(name) else nested


def learns_a_prompt(modules: Modules) -> bool:
    return bool(getattr(getattr(modules.all[0], "active_peft_config", None), "is_prompt_learning", False))


def is_compiled(modules: Modules) -> bool:
    """Any module, or its `forward`, which may have other wrappers on top."""

    def marked(function: Any) -> bool:
        return hasattr(function, "_torchdynamo_orig_callable")

    wrapped = modules.having("_compiled_call_impl") or any("_orig_mod" in each._modules for each in modules.all)
    return bool(wrapped) or any(marked(inspect.unwrap(each.forward, stop=marked)) for each in modules.having("forward"))


def has_activated_lora(model: nn.Module) -> bool:
    return any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values())


def _why_stock_layout(modules: Modules) -> str | None:
    if learns_a_prompt(modules):
        return "prompt learning puts its own tokens in front of the padding"
    if modules.having("neftune_noise_alpha"):
        return "NEFTune scales its noise by the padded length"
    for experts in (module._modules["experts"] for module in modules.all if "experts" in module._modules):
        if isinstance(experts, nn.ModuleList | nn.ModuleDict):
            # An expert that no token reaches has no gradient, one that only idle tokens reach has zero, and Adam cares.
            if any(parameter.requires_grad for parameter in experts.parameters()):
                return "the model trains experts whose gradient is zero or absent, depending on the tokens that run"
            if gathers_separately(experts):
                return "each expert's weights are gathered only when a token reaches it"
    return None
