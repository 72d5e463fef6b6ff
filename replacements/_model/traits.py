"""What a small probe cannot reach, read from the model's modules on every call."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from replacements._engines.sharding import gathers_separate_experts

_LIBRARIES = {"accelerate", "deepspeed", "peft", "torch", "transformers", "trl"}


def depends_on_width(modules: Sequence[nn.Module], width: int) -> str | None:
    """Why a row's scores depend on the longest row beside it, at this padded width."""
    for attributes in map(vars, modules):
        kinds = str(attributes.get("rope_type", ""))  # A name, or one for each kind of layer.
        if "dynamic" in kinds or "longrope" in kinds:
            config = attributes["config"]
            limit = config.max_position_embeddings
            if "longrope" in kinds:
                limit = min([limit, *_values_of("original_max_position_embeddings", vars(config))])
            if width >= limit:
                return f"the model's rotary frequencies follow the batch's longest row, from {limit} tokens"
    return None


def depends_on_packed_index(modules: Sequence[nn.Module], tokens: int) -> str | None:
    """Why a token's score depends on where it sits in a packed row of this many."""
    for attributes in map(vars, modules):
        limits = [attributes["floor_scale"]] if attributes.get("attn_temperature_tuning") else []
        if "rope_type" in attributes and _values_of("llama_4_scaling_beta", vars(attributes["config"])):
            limits += _values_of("original_max_position_embeddings", vars(attributes["config"]))
        if limits and tokens >= min(limits):
            return f"the model scales attention by a token's index, from {min(limits)} tokens"
    return None


def _values_of(name: str, settings: dict[str, Any]) -> list[Any]:
    """Where a rotary setting sits in the config differs between releases and models."""
    nested = [found for value in settings.values() if isinstance(value, dict) for found in _values_of(name, value)]
    return [settings[name], *nested] if settings.get(name) else nested


def trains_separate_experts(modules: Sequence[nn.Module]) -> str | None:
    """An expert that no token reaches has no gradient, one that only idle tokens reach has zero, and Adam cares."""
    for module in modules:
        experts = module._modules.get("experts")
        if isinstance(experts, nn.ModuleList | nn.ModuleDict) and any(p.requires_grad for p in experts.parameters()):
            return "the model trains experts whose gradient is zero or absent, depending on the tokens that run"
    return None


def has_user_hooks(modules: Sequence[nn.Module]) -> bool:
    """Other than those that the libraries attach themselves, and those on embeddings, which count tokens."""
    for module in modules:
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        owners = {str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] for hook in hooks}
        if owners - _LIBRARIES and not isinstance(module, nn.Embedding):
            return True
    return False


def has_dropout(modules: Sequence[nn.Module]) -> bool:
    """As a module, or as a rate that the model hands to a function. A router's jitter counts too."""
    for module in filter(lambda module: module.training, modules):
        rates = [value for name, value in vars(module).items() if "dropout" in name or "jitter" in name]
        if any(
            isinstance(rate, float) and rate > 0 for rate in ([module.p] if isinstance(module, nn.Dropout) else rates)
        ):
            return True
    return False


def depends_on_padding(modules: Sequence[nn.Module], width: int) -> str | None:
    """Why the update is TRL's only if the model sees the very batch that TRL padded."""
    if getattr(getattr(modules[0], "active_peft_config", None), "is_prompt_learning", False):
        return "prompt learning puts its own tokens in front of the padding"
    if any("neftune_noise_alpha" in vars(module) for module in modules):
        return "NEFTune scales its noise by the padded length"
    if any(module.training and vars(module).get("layerdrop") for module in modules):
        return "LayerDrop draws its layers anew for each model call"
    return depends_on_width(modules, width) or trains_separate_experts(modules) or gathers_separate_experts(modules)
