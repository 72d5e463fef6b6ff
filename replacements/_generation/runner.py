"""Runs the decoder's one-token steps over a static cache: through traced or compiled layers, or as a CUDA graph."""

import functools
import sys
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from replacements._distributed.sharding import own_type
from replacements._generation import attention, replay
from replacements._generation.cache import StaticCache, emptied, require_known_layers
from replacements._generation.decoder_call import MASK, POSITIONS, DecoderCall, decoder_of, tensors_in
from replacements._generation.layers import Layers
from replacements._generation.parts import Part
from replacements._generation.survey import sizes_for
from replacements._model.compiling import Compilation
from replacements._model.inspected import Inspected
from replacements._model.modules import without_adapters
from replacements._model.patch import Forward
from replacements._model.random_streams import forked_random_streams, forked_torch_stream
from replacements._model.swap import swapped
from replacements._probes.harness import failing_on, plain_embedding
from replacements._step_aside import require

# Attention reads the spare slots too, and new buffers copy the cache: (length's multiple, least share of it to spare).
_STRETCH = 32, 1 / 16
# New buffers also need a new capture, which costs about three eager steps.
_STRETCH_UNDER_GRAPHS = 256, 1 / 4
_FEWEST_STEPS_TO_CAPTURE = 4


def require_static(inspected: Inspected) -> None:
    """What a short probe cannot see of a model's masks."""
    base: Any = without_adapters(inspected.model)
    attention.require_known(inspected.attention)
    config = base.config.get_text_config()
    require(not getattr(config, "attention_chunk_size", None), "the model attends in chunks")
    # An older model, such as GPT-Neo, may make a window of its own from the number of keys.
    decoder = decoder_of(inspected)
    has_interface = hasattr(sys.modules[own_type(decoder).__module__], "ALL_ATTENTION_FUNCTIONS")
    is_listed = any(getattr(each, "_can_compile_fullgraph", False) for each in (base, decoder))
    takes_our_mask = has_interface or is_listed or not hasattr(config, "num_attention_heads")
    require(takes_our_mask, "transformers does not list the model as taking a static cache")
    weights = (each for module in inspected.modules.all for each in module._parameters.values())
    devices = {each.device for each in weights if each is not None}
    require(len(devices) <= 1 or inspected.engine.joint_forward, "the weights are on several devices")


def require_resident_weights(inspected: Inspected) -> None:
    """Traced layers and graphs hold on to the weights."""
    require(not inspected.engine.joint_forward, "the weights are sharded")
    hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    require(not hooks, "there are hooks on all modules")


class Runner:
    """For one `generate`."""

    def __init__(self, inspected: Inspected, call: DecoderCall, last_length: int, *, strict: bool) -> None:
        """The cache never holds more than `last_length` tokens. `strict` is for probes."""
        require_known_layers(call.cache)
        self._inspected, self._last_length, self._strict = inspected, last_length, strict
        self._device, self._attention = call.tokens.device, inspected.attention
        # Autocast would cast the whole cache for each token, to the same bits.
        casts = self._attention != "eager" and torch.is_autocast_enabled(self._device.type)
        self._dtype = torch.get_autocast_dtype(self._device.type) if casts else None
        self._modules = frozenset(inspected.modules.all)
        self.layers: Layers | None = None
        self.captures = False
        self._cache: StaticCache | None = None
        self._graph: replay.Graph | None = None
        self._undo = ExitStack()

    def survey(self, forward: Forward, call: DecoderCall, compilation: Compilation, *, compiles: bool) -> None:
        """Raises StepAside if all layers have to run as they are."""
        model: Any = self._inspected.model
        layers = Layers(self._inspected, compilation, self._device, compiles=compiles)
        rows, length = sizes = sizes_for(model.config.get_text_config())
        made_up = call.rows(call.tokens.new_zeros(rows)).having(emptied(call.cache, rows))
        cache = StaticCache(made_up.cache, call.tokens.new_ones(rows, 0), 1, length, self._dtype)

        def step() -> None:
            with failing_on("a made-up decode step"), cache.step() as mask:
                output = forward(**made_up.arguments | {MASK: mask})
            # Such outputs are collected by hooks, which a traced layer does not run.
            collected = (getattr(output, name, None) for name in ("router_logits", "hidden_states", "attentions"))
            require(not any(collected), "the model returns more than its last states")

        with (
            cache.installed(),
            attention.over_static_cache(self._attention, self._modules),
            forked_random_streams(self._device),
            swapped("training", [(each, False) for each in plain_embedding(self._inspected.model)]),
        ):
            layers.find(step, cache, tensors_in(made_up.arguments), sizes)
        self.layers = layers

    def step(self, forward: Forward, call: DecoderCall, length: int) -> Any:
        """`length` tokens are cached. Raises StepAside, with nothing run, if a graph or the buffers cannot be made."""
        if self._cache is None or not self._cache.room or self._cache.cache is not call.cache:
            self._allocate(call, length)
        assert self._cache is not None
        run = functools.partial(self._run, forward, self._cache)
        in_vain = self.layers is not None and self.layers.rates.draw_in_vain
        with forked_torch_stream(self._device) if in_vain else nullcontext():
            output = run(call.arguments) if self._graph is None else self._graph(run, call.arguments)
        self._cache.count_step()
        return output

    def parts_that_ran(self) -> set[Part]:
        replayed = self._graph is not None and self._graph.is_captured
        return {Part.CACHE, *(self.layers.ran if self.layers else ()), *[Part.GRAPHS] * replayed}

    def _run(self, forward: Forward, cache: StaticCache, arguments: dict[str, Any]) -> Any:
        with cache.step() as mask:
            return forward(**arguments | {MASK: mask})

    def _allocate(self, call: DecoderCall, length: int) -> None:
        self.release()
        remaining = max(self._last_length - length, 1)
        captures = self.captures and remaining >= _FEWEST_STEPS_TO_CAPTURE
        require(not captures or call.arguments.get(POSITIONS) is not None, "the model takes no position ids")
        block, share = _STRETCH_UNDER_GRAPHS if captures else _STRETCH
        steps = min(remaining, max(block // 2, int(share * length)))
        attended: Tensor = call.tokens.new_ones(len(call.tokens), length) if call.attended is None else call.attended
        self._cache = StaticCache(call.cache, attended[:, :length], steps, block, self._dtype)
        self._graph = replay.Graph(self._device, strict=self._strict) if captures else None
        self._undo.enter_context(self._cache.installed())
        self._undo.enter_context(attention.over_static_cache(self._attention, self._modules))
        if self.layers is not None:
            self._undo.enter_context(self.layers.over(self._cache))

    def settle(self) -> None:
        """transformers' cache can then be read."""
        if self._cache is not None:
            self._cache.settle()

    def release(self) -> None:
        """The model and transformers' cache are then as ever. The next step makes new buffers."""
        self._undo.close()
        self.settle()
        self._cache = self._graph = None
