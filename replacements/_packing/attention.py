"""Swaps a model's attention for one that follows a packed layout, segment by segment.

The layout travels to each layer in place of the attention mask. So a checkpointed layer finds it again when it is
recomputed, and code that expects a real mask fails loudly instead of letting rows see each other.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from replacements._model import checkpoints
from replacements._model.inspected import Inspected
from replacements._model.swap import swapped
from replacements._packing import visibility
from replacements._packing.layout import Layout
from replacements._packing.record import Record
from replacements._packing.segment import SegmentAttention
from replacements._packing.split import Split
from replacements._step_aside import StepAside

_NAME = "grpo_patcher_packed"
_IMPLEMENTATION = "_attn_implementation_internal"
_MASK_METHOD = "_update_causal_mask"
_HARMLESS_TENSORS = ("position_ids", "cache_position", "s_aux")


@dataclass
class _Call:
    layout: Layout
    implementation: str
    recording: Record | None
    split: Split | None


class _PackedMask:
    def __init__(self, call: _Call, visible: visibility.Visibility) -> None:
        self.call = call
        self.visible = visible


class _Swap:
    """Points a model's configs at our attention.

    Autograd has a thread for each GPU, so recomputations can overlap. Whichever leaves last undoes it all.
    """

    _lock = threading.Lock()
    _undo = ExitStack()
    _users = 0

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        configs = (vars(module).get("config") for module in modules)
        self._configs = {id(config): config for config in configs if hasattr(config, _IMPLEMENTATION)}

    @contextmanager
    def active(self) -> Iterator[None]:
        with _Swap._lock:
            _Swap._users += 1
            _Swap._undo.enter_context(swapped(_IMPLEMENTATION, ((each, _NAME) for each in self._configs.values())))
            # cuDNN builds a plan for each new shape, and nearly every segment has one.
            _Swap._undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            with _Swap._lock:
                _Swap._users -= 1
                if _Swap._users == 0:
                    _Swap._undo.close()


_current: ContextVar[_Call] = ContextVar("packed_call")


def chosen_attention(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)


@contextmanager
def packed_attention(
    inspected: Inspected, layout: Layout, recording: Record | None = None, split: Split | None = None
) -> Iterator[None]:
    """In here the model takes `layout.model_inputs()`, or with `split` this rank's slice of them.

    With `recording`, the one segment's keys go there.
    """
    _register()
    swap = _Swap(inspected.modules)
    call = _Call(layout, chosen_attention(inspected.model), recording, split)
    builders = [module for module in inspected.modules if hasattr(type(module), _MASK_METHOD)]
    masks = swapped(_MASK_METHOD, [(each, functools.partial(_build_mask, each, call)) for each in builders])
    token = _current.set(call)
    try:
        # Recorded keys need their graph. A checkpointed layer runs again long after this call has returned.
        graph = nullcontext() if recording is None else checkpoints.non_reentrant(inspected.modules)
        with swap.active(), masks, graph, checkpoints.recomputing_within(inspected.modules, swap.active):
            yield
    finally:
        _current.reset(token)
        call.recording = None  # A recomputation must not record again.


@functools.cache
def _register() -> None:
    import transformers

    if not hasattr(transformers, "AttentionInterface"):
        raise StepAside("transformers is older than 4.51, and takes no attention function")
    transformers.AttentionInterface.register(_NAME, _attend)
    if hasattr(transformers, "AttentionMaskInterface"):
        transformers.AttentionMaskInterface.register(_NAME, _make_mask)


def _make_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _PackedMask:
    return _PackedMask(_current.get(), visibility.from_mask_function(mask_function, local_size))


def _build_mask(module: nn.Module, call: _Call, attention_mask: Tensor, states: Tensor, *_: Any) -> _PackedMask:
    if "flash" in call.implementation:  # It gets no mask from the model, and a window only as an option.
        return _PackedMask(call, visibility.sliding(None))
    own = functools.partial(getattr(type(module), _MASK_METHOD), module)
    return _PackedMask(call, visibility.from_mask_method(own, states, max(call.layout.positions) + 1))


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _PackedMask):
        raise StepAside("the model builds its attention mask itself")
    call, visible = attention_mask.call, attention_mask.visible
    _check_options(options, call.implementation, visible.window)
    eager = call.implementation == "eager"
    if not eager and torch.is_autocast_enabled(query.device.type):
        # Autocast would do this inside the operator, too late for the choice of a fused kernel.
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))

    attend = SegmentAttention(layer, visible, options, eager=eager)
    if call.split is None:
        return _by_segment(attend, call, layer, query, key, value).contiguous(), None
    query, key, value = call.split.to_heads(query, key, value)
    with call.split.own_heads(layer, query, key):
        return call.split.to_positions(_by_segment(attend, call, layer, query, key, value)).contiguous(), None


def _by_segment(
    attend: SegmentAttention, call: _Call, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    segments = call.layout.segments
    pieces = list(zip(*(t.split(call.layout.piece_lengths, dim=2) for t in (key, value)), strict=True))
    recorded = {record: record.read(layer) for record in dict.fromkeys(s.record for s in segments) if record}
    outputs = []
    for segment, queries in zip(segments, query.split([s.length for s in segments], dim=2), strict=True):
        seen = [recorded[segment.record]] if segment.record else []
        seen += [pieces[piece] for piece in segment.pieces]
        keys, values = (_joined(parts, dim=2) for parts in zip(*seen, strict=True))
        if call.recording is not None:
            call.recording.write(layer, keys, values)
        outputs.append(attend(queries, keys, values))
    return _joined(tuple(outputs), dim=1)


def _joined(parts: tuple[Tensor, ...], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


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
