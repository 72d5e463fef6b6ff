"""What we know of transformers' cache, and the static one that stands in for it while tokens are decoded."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from replacements._generation.decoder_call import DecoderCall, tensors_in
from replacements._model.swap import swapped
from replacements._step_aside import require

KEYS = ("keys", "values")
_APPENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OWNERS_OF_KEYS = (*_APPENDING, "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


def _is_transformers(value: object, names: tuple[str, ...]) -> bool:
    return type(value).__module__ == "transformers.cache_utils" and type(value).__name__ in names


def require_known_layers(cache: Any) -> None:
    """Raises StepAside unless each layer holds only keys, values and recurrent states, in transformers' own way."""
    known = _is_transformers(cache, ("DynamicCache",)) and hasattr(cache, "layers")
    require(known, "the model's cache is not made of layers that we know")
    other = next((each for each in cache.layers if not _is_transformers(each, _OWNERS_OF_KEYS + _WITHOUT_KEYS)), None)
    require(other is None, f"the model's cache has a {type(other).__name__}")


def with_company(call: DecoderCall, rows: list[int]) -> list[int]:
    """A lone padded row runs twice. In transformers 5.0 to 5.14, mixers mask padding only in a batch of several."""
    layers = getattr(call.cache, "layers", ())
    only_keys = _is_transformers(call.cache, ("DynamicCache",)) and all(
        _is_transformers(it, _APPENDING) for it in layers
    )
    is_safe = len(rows) > 1 or only_keys or call.attended is None or bool(call.attended[rows[0]].all())
    return rows if is_safe else rows * 2


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def emptied(cache: Any, rows: int) -> Any:
    """A cache with the same layers for another number of rows, with no keys and with states of zero."""
    result = copy(cache)
    result.layers = [copy(each) for each in cache.layers]
    for layer in result.layers:
        if has_keys(layer):
            layer.keys, layer.values = (
                it.new_zeros(rows, it.size(1), 0, it.size(3)) for it in (layer.keys, layer.values)
            )
        _replace_states(layer, lambda state: state.new_zeros((rows, *state.shape[1:]) if state.ndim else ()))
    return result


def _replace_states(layer: Any, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Each of the layer's tensors but its keys and values. Gives the new ones."""
    states = {name: it for name, it in vars(layer).items() if name not in KEYS and isinstance(it, Tensor | dict)}
    if not states:
        return []
    vars(layer).update(states := _pytree.tree_map_only(Tensor, change, states))
    return tensors_in(states)


def _with_room(held: Tensor, spare: int, dtype: torch.dtype | None) -> Tensor:
    """`pad` would write everything twice. The spare slots are masked, but must hold no NaN."""
    rows, heads, length, size = held.shape
    buffer = held.new_empty(rows, heads, length + spare, size, dtype=dtype)
    buffer.narrow(2, 0, length).copy_(held)
    buffer.narrow(2, length, spare).zero_()
    return buffer


class StaticCache:
    """Buffers of fixed shapes and addresses, for one number of rows and a stretch of tokens.

    A layer's buffer has the keys that it held, and then a slot for each step. Its mask hides the slots to come. The
    slot is a tensor, so every step launches the very same operators. Recurrent states are written in place already.
    """

    def __init__(self, cache: Any, attended: Tensor, least_steps: int, block: int, dtype: torch.dtype | None) -> None:
        """`attended` is the mask of the cached tokens. Lengths are multiples of `block`. `dtype` is for the buffers."""
        self.cache, self.length, self.lengths_read = cache, attended.size(1), 0
        self._first_length = self.length
        layers = {number: each for number, each in enumerate(cache.layers) if has_keys(each)}
        self._held = {window_of(each): each.keys.size(2) for each in layers.values()}
        require(len(self._held.keys() - {None}) <= 1, "the model has windows of several sizes")
        sizes = {window: -(-(held + least_steps) // block) * block for window, held in self._held.items()}
        self.room = min((sizes[window] - held for window, held in self._held.items()), default=torch.inf)
        """The steps that are left."""

        self._slots = {window: attended.new_full((1,), held, dtype=torch.long) for window, held in self._held.items()}
        self._buffers: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        for number, layer in layers.items():
            window = window_of(layer)
            spare = sizes[window] - self._held[window]
            keys, values = (_with_room(each, spare, dtype) for each in (layer.keys, layer.values))
            self._buffers[number] = keys, values, self._slots[window]
            self._settle(number)  # This frees the old keys, a layer at a time.
            if window not in self._masks:
                hidden = nn.functional.pad(attended[:, self.length - self._held[window] :], (0, spare)) == 0
                self._masks[window] = (hidden.to(keys.dtype) * torch.finfo(keys.dtype).min)[:, None, None]
        self._columns = {it: torch.arange(sizes[it], device=attended.device) for it in sizes if it is not None}
        self.tensors = [each for own in self._buffers.values() for each in own]
        self.tensors += [each for layer in cache.layers for each in _replace_states(layer, Tensor.contiguous)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            swapped("update", [(self.cache, self._update)]),
            swapped("get_seq_length", [(self.cache, self._get_seq_length)]),
            swapped("get_mask_sizes", [(self.cache, self._get_mask_sizes)]),
        ):
            yield

    @contextmanager
    def step(self) -> Iterator[Tensor | dict[str, Tensor | None] | None]:
        """Gives the decoder's mask, None for a mixer. This only launches operators, so a graph can capture it."""
        for window, mask in self._masks.items():
            mask.index_fill_(3, self._slots[window], 0)
            if window is not None:
                mask.masked_fill_(self._columns[window] == self._slots[window] - window, torch.finfo(mask.dtype).min)
        masks = {"sliding_attention" if window else "full_attention": mask for window, mask in self._masks.items()}
        yield defaultdict(lambda: None, masks) if len(masks) > 1 else next(iter(masks.values()), None)
        for slot in self._slots.values():
            slot += 1

    def count_step(self) -> None:
        self.length += 1
        self.room -= 1

    def settle(self) -> None:
        """Brings transformers' own layers up to date, as views of the buffers."""
        for number in self._buffers:
            self._settle(number)

    def _settle(self, number: int) -> None:
        layer, (keys, values, _) = self.cache.layers[number], self._buffers[number]
        window = window_of(layer)
        end = self._held[window] + self.length - self._first_length
        start = 0 if window is None else max(end - window + 1, 0)
        layer.keys, layer.values = keys[:, :, start:end], values[:, :, start:end]
        if window is not None:
            layer.cumulative_length = self.length

    def _update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values, slot = self._buffers[layer_idx]
        return keys.index_copy_(2, slot, key.to(keys.dtype)), values.index_copy_(2, slot, value.to(values.dtype))

    def _get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        """For a picture model, which may make a mask before its decoder gets ours."""
        self.settle()
        self.lengths_read += 1
        return type(self.cache).get_mask_sizes(self.cache, *args, **kwargs)

    def _get_seq_length(self, *_: Any, **__: Any) -> int:
        self.lengths_read += 1
        return self.length
