"""Swaps a model's attention for one that follows a prefix tree.

The tree travels to each layer in place of the attention mask. So a checkpointed layer finds it again when it is
recomputed, and code that expects a real mask fails loudly instead of letting rows see each other.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from replacements._distributed.ulysses import Split
from replacements._layouts import flash, visibility
from replacements._layouts.batched import BatchedAttention, fused_attention
from replacements._layouts.prefix_tree import PrefixTree
from replacements._model.inspected import Inspected, takes
from replacements._model.opaque import opaque
from replacements._model.patch import ModelPatch, cudnn_attention_off
from replacements._model.swap import swapped
from replacements._step_aside import StepAside, require

_NAME = "grpo_patcher_packed"
_IMPLEMENTATION = "_attn_implementation_internal"
_MASK_METHOD = "_update_causal_mask"
_HARMLESS_TENSORS = ("position_ids", "cache_position", "s_aux")

KVCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each layer's keys and values of one prompt, with their graph. Only batch invariance runs a prompt on its own."""


@dataclass
class _Call:
    tree: PrefixTree
    implementation: str
    cache: KVCache | None
    """Read if the tree has cached tokens, and filled otherwise."""
    split: Split | None
    has_positions: bool


@dataclass(eq=False)
class _PackedMask:
    call: _Call
    read_visibility: Callable[[], visibility.Visibility]
    batched: dict[tuple[torch.device, torch.dtype], BatchedAttention] = field(default_factory=dict)
    varlen: dict[tuple[torch.device, str], flash.FlashAttention] = field(default_factory=dict)
    """The first layer plans each route, and the others reuse its plan."""

    @functools.cached_property
    def visible(self) -> visibility.Visibility:
        """Read on first use: some models build masks that no layer gets, such as a window of 0."""
        return self.read_visibility()

    def __getitem__(self, parts: Any) -> "_PackedMask":
        """Layers that reuse keys cut the mask to the positions whose logits are wanted. We want all."""
        if not (isinstance(parts, tuple) and all(part in (slice(None), slice(0, None)) for part in parts)):
            raise StepAside("the model edits its attention mask")
        return self


_current: ContextVar[_Call] = ContextVar("packed_call")


def packed_attention(
    inspected: Inspected, tree: PrefixTree, cache: KVCache | None = None, split: Split | None = None
) -> ModelPatch:
    """With this patch the model takes `tree.model_inputs()`, or with `split` this rank's slice of them."""
    _register()
    configs = {id(each.config): each.config for each in inspected.modules.having("config")}
    ours = [(config, _NAME) for config in configs.values() if hasattr(config, _IMPLEMENTATION)]
    builders = inspected.modules.of_class(lambda kind: hasattr(kind, _MASK_METHOD))
    implementation, has_positions = inspected.attention, takes(inspected.model, "position_ids")

    @contextmanager
    def tree_as_mask() -> Iterator[None]:
        call = _Call(tree, implementation, cache, split, has_positions)
        token = _current.set(call)
        try:
            with swapped(_MASK_METHOD, [(each, functools.partial(_build_mask, each, call)) for each in builders]):
                yield
        finally:
            _current.reset(token)
            if not tree.cached:
                call.cache = None  # A recomputation must not fill it again.

    settings = functools.partial(swapped, _IMPLEMENTATION, ours), cudnn_attention_off
    return ModelPatch(settings, changes=(tree_as_mask,))


@functools.cache
def _register() -> None:
    import transformers

    if not hasattr(transformers, "AttentionInterface"):
        raise StepAside("transformers is older than 4.51, and takes no attention function")
    transformers.AttentionInterface.register(_NAME, _attend)
    if hasattr(transformers, "AttentionMaskInterface"):
        transformers.AttentionMaskInterface.register(_NAME, _make_mask)


def _make_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> _PackedMask:
    require(options["attention_mask"] is not None, "the model does not hand its attention mask on")
    device = options["attention_mask"].device
    return _PackedMask(_current.get(), lambda: visibility.from_mask_function(mask_function, local_size, device))


def _build_mask(module: nn.Module, call: _Call, attention_mask: Tensor, states: Tensor, *_: Any) -> _PackedMask:
    if "flash" in call.implementation:  # It gets no mask from the model, and a window only as an option.
        return _PackedMask(call, visibility.Visibility)
    own = functools.partial(getattr(type(module), _MASK_METHOD), module)
    longest = max(len(segment.keys) for segment in call.tree.segments)
    visible = visibility.from_mask_method(own, states, longest)
    return _PackedMask(call, lambda: visible)


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size], as transformers' attention functions do."""
    if not isinstance(attention_mask, _PackedMask):
        raise StepAside("the model builds its attention mask itself")
    require(len(query) == 1, "the model gives its attention other rows than it got")
    if attention_mask.call.implementation != "eager" and torch.is_autocast_enabled(query.device.type):
        # Autocast would do this inside the operator, too late for the choice of a fused kernel.
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))
    query, key, value = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))
    return _attend_to_tokens(layer, query, key, value, attention_mask, options).unsqueeze(0), None


@opaque
def _attend_to_tokens(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _PackedMask, options: dict[str, Any]
) -> Tensor:
    """Tensors come in and leave as [tokens, heads, size]."""
    call = attention_mask.call
    require(call.has_positions, "the model takes no position ids")
    _check_options(options, call.implementation, attention_mask.visible.window)
    if call.cache is not None:
        key, value = _through_cache(call.cache, layer, key, value, read=call.tree.cached > 0)
    if call.split is None:
        output = _over_the_tree(attention_mask, layer, query, key, value, options)
    else:
        query, key, value = call.split.to_heads(query, key, value)
        # An eager attention function reads from its layer how the heads are grouped, and a sink for each.
        sinks = getattr(layer, "sinks", None)
        own_sinks = [(layer, call.split.own_heads(sinks))] if isinstance(sinks, Tensor) else []
        with swapped("num_key_value_groups", [(layer, query.size(1) // key.size(1))]), swapped("sinks", own_sinks):
            output = call.split.to_positions(_over_the_tree(attention_mask, layer, query, key, value, options))
    return output.contiguous()


def _through_cache(cache: KVCache, layer: nn.Module, key: Tensor, value: Tensor, *, read: bool) -> tuple[Tensor, ...]:
    if read:
        return tuple(torch.cat([old.to(new.dtype), new]) for old, new in zip(cache[layer], (key, value), strict=True))
    if layer in cache:
        raise StepAside("the model runs an attention layer more than once")
    # In float32, where the completions' gradients add up. A view would keep a whole fused projection alive.
    cache[layer] = key.to(torch.float32, copy=True), value.to(torch.float32, copy=True)
    return key, value


def _over_the_tree(
    mask: _PackedMask, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    tree, device, eager = mask.call.tree, query.device, mask.call.implementation == "eager"
    settings = {"dropout": options.get("dropout", 0.0), "scale": options.get("scaling")}
    if varlen := flash.choose(mask.call.implementation, query, key, value, settings["dropout"], mask.visible):
        if (device, varlen) not in mask.varlen:
            mask.varlen[device, varlen] = flash.FlashAttention(tree, mask.visible, device, varlen)
        return mask.varlen[device, varlen](query, key, value, **settings)
    if (device, query.dtype) not in mask.batched:
        mask.batched[device, query.dtype] = BatchedAttention(tree, mask.visible, query, needs_mask=eager)
    kernel = functools.partial(_eager, layer, options) if eager else functools.partial(fused_attention, **settings)
    return mask.batched[device, query.dtype](query, key, value, kernel)


def _eager(layer: nn.Module, options: dict[str, Any], *tensors: Tensor | None) -> Tensor:
    """The model's own function, with whatever soft cap or sinks it has."""
    function = getattr(sys.modules[type(layer).__module__], "eager_attention_forward", None)
    if function is None:
        raise StepAside("the model has no eager attention function to call for each segment")
    output: Tensor = function(layer, *tensors, **options)[0]
    return output


def _check_options(options: dict[str, Any], implementation: str, window: int | None) -> None:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise StepAside(f"the model passes {name} to its attention")
    # Flash attention obeys these options. transformers' sdpa ignores them, and so do we in its place.
    if "flash" in implementation:
        if options.get("softcap") is not None or options.get("s_aux") is not None:
            raise StepAside("flash attention runs with a soft cap or sinks, which torch's fused kernels lack")
        if options.get("sliding_window") not in (None, window):
            raise StepAside("the model gives flash attention a window that its mask does not have")
