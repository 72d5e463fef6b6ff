"""Writes new keys and values into spare room. transformers copies a layer's whole cache for each token."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from replacements._model.swap import swapped
from replacements._step_aside import refuse

# A buffer grows by this many tokens, so it is never much larger than transformers' own.
_SPARE_TOKENS = 64
_ROOM = "_patcher_room"
_APPENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OWNERS_OF_KEYS = (*_APPENDING, "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


def _is_transformers(value: object, names: tuple[str, ...]) -> bool:
    return type(value).__module__ == "transformers.cache_utils" and type(value).__name__ in names


def require_known_layers(cache: Any) -> None:
    """Raises StepAside unless each layer holds only keys, values and recurrent states, in transformers' own way."""
    known = _is_transformers(cache, ("DynamicCache",)) and hasattr(cache, "layers")
    refuse(None if known else "the model's cache is not made of layers that we know")
    other = next((each for each in cache.layers if not _is_transformers(each, _OWNERS_OF_KEYS + _WITHOUT_KEYS)), None)
    refuse(None if other is None else f"the model's cache has a {type(other).__name__}")


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4


def attention_layers(cache: Any) -> list[Any]:
    return [each for each in getattr(cache, "layers", ()) if _is_transformers(each, _OWNERS_OF_KEYS) and has_keys(each)]


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def stored_dtype(attention: str, device: torch.device) -> torch.dtype | None:
    """Autocast would cast the whole cache for each token, to the same bits. None: each tensor keeps its dtype."""
    casts = attention == "sdpa" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if casts else None


def written_in_place(cache: Any, dtype: torch.dtype | None, steps: int) -> AbstractContextManager[None]:
    """For a cache that has been prefilled, and gets at most `steps` more tokens."""
    layers = attention_layers(cache)
    refuse(None if layers else "the model's cache has no layer of keys that we know")
    return swapped(
        "update", [(layer, functools.partial(_update, layer, dtype, min(steps, _SPARE_TOKENS))) for layer in layers]
    )


def _update(layer: Any, dtype: torch.dtype | None, spare: int, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
    window = window_of(layer)
    if window is not None:
        layer.cumulative_length += keys.size(2)
    keys, layer.keys = _appended(layer.keys, keys, window, dtype, spare)
    values, layer.values = _appended(layer.values, values, window, dtype, spare)
    return keys, values


def _appended(
    old: Tensor, new: Tensor, window: int | None, dtype: torch.dtype | None, spare: int
) -> tuple[Tensor, Tensor]:
    """What attention reads now, and what the layer keeps.

    The kept view carries its buffer. So whatever replaces it, such as `reorder_cache`, also frees the buffer.
    """
    length, added = old.size(2), new.size(2)
    buffer, end = vars(old).get(_ROOM, (old, length))
    if end + added > buffer.size(2):
        shape = (*old.shape[:2], length + max(added, spare), old.size(3))
        buffer, end = old.new_empty(shape, dtype=dtype or old.dtype), length
        buffer.narrow(2, 0, length).copy_(old)
    buffer.narrow(2, end, added).copy_(new)
    kept = whole = buffer.narrow(2, end - length, length + added)
    if window is not None and length + added >= window:
        kept = whole[:, :, 1 - window :]
    vars(kept)[_ROOM] = buffer, end + added
    return whole, kept
