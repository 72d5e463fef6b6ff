"""Finds out whether a model's own head, which we cannot fuse, can run on a few states at a time."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from replacements._model.modules import Modules, without_adapters
from replacements._model.own_head import STATES, OwnHead, body_tapped
from replacements._model.patch import Forward, around
from replacements._model.precision import precision_of
from replacements._probes.harness import plain_batch, probing
from replacements._probes.tolerance import TOLERANCE, logit_errors
from replacements._step_aside import StepAside, require

_LENGTH = 8
_CHUNK = [6, 1, 4]  # Out of order, so that a head which looks at positions or neighbours shows.


def find_own_head(model: nn.Module, device: torch.device, reason: str) -> OwnHead | None:
    """None unless a token's logits follow from its own state alone."""
    base = without_adapters(model)
    inner = getattr(base, "base_model", base)
    for body in (inner, getattr(inner, "decoder", None), getattr(base, "model", None)):
        if isinstance(body, nn.Module) and body is not base:
            with suppress(StepAside):
                return _proven(model, body, device, reason)
    return None


def _proven(model: nn.Module, body: nn.Module, device: torch.device, reason: str) -> OwnHead:
    calls = []

    def noted(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        require(isinstance(output, dict) and STATES in output, "the body does not name its states")
        calls.append((type(output), output[STATES].shape[:-1], precision_of(Modules(model), output[STATES])))
        return output

    with probing(model, device, "the probe of its own head"):
        inputs = plain_batch(model, device, 1, _LENGTH)
        with around({body: noted}).applied():
            whole = model(**inputs, use_cache=False).logits
        require([shape for _, shape, _ in calls] == [whole.shape[:-1]], "the body does not give each token one state")
        output_type, _, precision = calls[0]
        head = OwnHead(body, output_type, whole.size(-1), reason)
        with body_tapped(model, body, lambda states: (head.logits(model, states[0, _CHUNK]),)):
            (chunk,), _ = model(**inputs, use_cache=False)
        expected = whole[0, _CHUNK]
        agrees = chunk.shape == expected.shape and logit_errors(chunk, expected).max() <= TOLERANCE[precision].layer
        require(agrees, "a token's logits depend on more than its state")
    return head
