"""Checks that a call of several tokens goes on from the cache's recurrent state.

Some mixers, such as Jamba's, read it only for a single token. A probe's short rows leave so little in that state
that its loss can pass for rounding, so we put something large there.
"""

from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from replacements._generation.decoder_call import EMBEDDINGS, DecoderCall, decoder_of, tensors_in
from replacements._model.inspected import Inspected
from replacements._model.patch import Forward, around
from replacements._probes.harness import probing
from replacements._step_aside import require

_LARGE_STATE = 100
# Of the hidden states, relative to their spread. It is more than kernels that are not deterministic differ by.
_LEAST_EFFECT = 0.05


def checking_states(inspected: Inspected, device: torch.device) -> AbstractContextManager[None]:
    """Inside it, the decoder raises StepAside at such a call if the state has no effect."""

    def checked(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        call, inputs = DecoderCall(kwargs, {}), tensors_in([kwargs.get("input_ids"), kwargs.get(EMBEDDINGS)])
        if not (inputs and inputs[0].size(1) > 1 and any(each.any() for each in _states(call.cache))):
            return forward(*args, **kwargs)
        altered = deepcopy(call.cache)
        for state in _states(altered):
            state.fill_(_LARGE_STATE)
        with probing(inspected.model, device, "a call that adds several tokens to its cache", keep_mode=True):
            other, output = forward(*args, **call.having(altered).arguments), forward(*args, **kwargs)
        states = output.last_hidden_state.float()
        ignored = (other.last_hidden_state - states).abs().max() < _LEAST_EFFECT * states.std()
        require(not ignored, "the model reads its recurrent state only for a single token")
        return output

    return around({decoder_of(inspected): checked}).applied()


def _states(cache: Any) -> list[Tensor]:
    return tensors_in([getattr(each, "recurrent_states", None) for each in getattr(cache, "layers", ())])
