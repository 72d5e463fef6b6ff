"""`PATCHER_GRAPHS`: replays the decoder's step as a graph, over a static cache.

A graph serves one number of rows and one stretch of tokens. It is captured anew in each `generate`, and so sees
that step's weights.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from replacements._generation import replay
from replacements._generation.cache import attention_layers, require_known_layers, stored_dtype, window_of
from replacements._generation.decoder_call import MASK, POSITIONS, DecoderCall, decoder_of
from replacements._model.inspected import Inspected, without_adapters
from replacements._model.swap import swapped
from replacements._step_aside import refuse

# Attention reads the whole static cache, so a stretch is short. Its capture costs about three eager steps.
_LEAST_STEPS, _SHARE_OF_LENGTH = 256, 1 / 4
FEWEST_STEPS = 4
"""A shorter stretch does not pay for its capture."""


def require_capturable(inspected: Inspected, device: torch.device) -> None:
    """What a short probe cannot see."""
    base: Any = without_adapters(inspected.model)
    refuse(None if device.type in ("cuda", "cpu") else f"there are no CUDA graphs on {device.type}")
    refuse("the weights are sharded" if inspected.engine.joint_forward else None)
    places = {
        each.device for module in inspected.modules.all for each in module._parameters.values() if each is not None
    }
    refuse("the weights are on several devices" if len(places) > 1 else None)
    refuse(
        None if inspected.attention in ("sdpa", "eager") else f"{inspected.attention} takes no mask of ours. Use sdpa"
    )
    refuse(
        "the model attends in chunks" if getattr(base.config.get_text_config(), "attention_chunk_size", None) else None
    )
    static = any(getattr(each, "_can_compile_fullgraph", False) for each in (base, decoder_of(inspected)))
    refuse(None if static else "transformers does not list the model as taking a static cache")


class Graph:
    """Its first step runs eagerly, its second is captured, and the others are replayed."""

    def __init__(
        self,
        forward: Callable[..., Any],
        call: DecoderCall,
        attention: str,
        length: int,
        remaining: int,
        *,
        strict: bool,
    ) -> None:
        """`length` tokens are cached. With `strict`, the first step is watched for what a graph cannot hold."""
        require_known_layers(call.cache)
        refuse(None if call.arguments.get(POSITIONS) is not None else "the model takes no position ids")
        self._layers, self._device = attention_layers(call.cache), call.tokens.device
        held = {window_of(layer): layer.keys.size(2) for layer in self._layers}
        refuse("the model has windows of several sizes" if len(held.keys() - {None}) > 1 else None)
        self._forward, self._strict, self._length, self._eager = forward, strict, length, attention == "eager"
        self._steps, self._taken = min(remaining, max(_LEAST_STEPS, int(_SHARE_OF_LENGTH * length))), 0
        self._step = torch.zeros(1, dtype=torch.long, device=self._device)
        self._inputs = {
            name: it.clone() for name, it in call.arguments.items() if isinstance(it, Tensor) and name != MASK
        }

        # A layer's buffer has the keys that it held, and then one slot for each step. So has its mask.
        attended = (
            call.tokens.new_ones(len(call.tokens), length) if call.attended is None else call.attended[:, :length]
        )
        self._held = held
        self._attended = {
            window: nn.functional.pad(attended[:, length - count :], (0, self._steps), value=1).bool()
            for window, count in held.items()
        }
        dtype = stored_dtype(attention, self._device)
        self._buffers = []
        for layer in self._layers:
            keys, values = (
                nn.functional.pad(each.to(dtype), (0, 0, 0, self._steps)) for each in (layer.keys, layer.values)
            )
            self._buffers.append((keys, values))
            self._point(layer, keys, values)
        self._replay: replay.Replay | None = None
        self._output: Any = None

    @property
    def is_full(self) -> bool:
        return self._taken == self._steps

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def __call__(self, call: DecoderCall) -> Any:
        for name, static in self._inputs.items():
            static.copy_(call.arguments[name])
        if self._replay is not None:
            self._replay()
        elif self._taken:
            self._output, self._replay = replay.captured(functools.partial(self._run, call), self._device)
        else:
            with (
                replay.warming_up(self._device),
                replay.staying_on_device(self._device) if self._strict else nullcontext(),
            ):
                self._output = self._run(call)
        self._taken += 1
        return self._output

    def settle(self) -> None:
        """Brings the cache's own layers up to date. A replay runs none of their Python."""
        for layer, buffers in zip(self._layers, self._buffers, strict=True):
            self._point(layer, *buffers)

    def _point(self, layer: Any, keys: Tensor, values: Tensor) -> None:
        window = window_of(layer)
        end = self._held[window] + self._taken
        start = 0 if window is None else max(end - window + 1, 0)
        layer.keys, layer.values = keys[:, :, start:end], values[:, :, start:end]
        if window is not None:
            layer.cumulative_length = self._length + self._taken

    def _run(self, call: DecoderCall) -> Any:
        slots = {window: self._step + count for window, count in self._held.items()}
        masks = {
            "full_attention" if window is None else "sliding_attention": self._mask(window, slot)
            for window, slot in slots.items()
        }
        updates = [
            (layer, functools.partial(_written, slots[window_of(layer)], *buffers))
            for layer, buffers in zip(self._layers, self._buffers, strict=True)
        ]
        mask = masks if len(masks) > 1 else next(iter(masks.values()), None)
        with swapped("update", updates):
            output = self._forward(**call.arguments | self._inputs | {MASK: mask})
        self._step += 1
        return output

    def _mask(self, window: int | None, slot: Tensor) -> Tensor:
        behind = slot - torch.arange(self._attended[window].size(1), device=self._device)
        visible = (self._attended[window] & (behind >= 0) & (window is None or behind < window))[:, None, None]
        if not self._eager:
            return visible
        dtype = self._buffers[0][0].dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def _written(slot: Tensor, keys: Tensor, values: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    return keys.index_copy_(2, slot, key.to(keys.dtype)), values.index_copy_(2, slot, value.to(values.dtype))
