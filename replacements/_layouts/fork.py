"""Runs a recurrent or convolutional mixer once over each prompt, and every completion from a copy of its state."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import PrefixTree
from replacements._layouts.rows import map_arguments, padded_paths
from replacements._model.patch import Forward

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_NARROWEST = 2  # A single token would take the mixer's route for decoding, which works in place.


def takes_a_cache(forward: Forward) -> bool:
    parameters = inspect.signature(forward).parameters
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return has_keywords or ("attention_mask" in parameters and not parameters.keys().isdisjoint(_CACHE_ARGUMENTS))


class Fork:
    """A tree as two batches: the prompts, padded on the left as for generation, and what follows them in each row."""

    def __init__(self, tree: PrefixTree, prompt_lengths: Sequence[int], device: torch.device) -> None:
        paths, self._tokens = [tree.paths[number] for number in range(len(tree.paths))], len(tree.tokens)
        cuts = [min(length, len(path)) - 1 for length, path in zip(prompt_lengths, paths, strict=True)]
        # In a tree, a prefix is known by its last token.
        ends = [path[cut - 1] if cut else -1 for path, cut in zip(paths, cuts, strict=True)]
        _, leaders, owners = np.unique(ends, return_index=True, return_inverse=True)
        width = max(*cuts, _NARROWEST)
        positions = np.arange(-width, 0) + np.take(cuts, leaders)[:, None]
        prompts = np.stack([paths[row][own.clip(0)] for row, own in zip(leaders, positions, strict=True)])
        rests = [path[cut:] for path, cut in zip(paths, cuts, strict=True)]
        batches = prompts, padded_paths(rests, max(*map(len, rests), _NARROWEST))

        self.size = sum(batch.size for batch in batches)
        self._shapes = [batch.shape for batch in batches]
        self._spread = [Gather(batch.ravel(), self._tokens, device) for batch in batches]
        self._mask = torch.as_tensor(positions >= 0, device=device).long() if positions.min() < 0 else None
        self._owners = Gather(owners, len(leaders), device)
        real = np.concatenate([np.where(positions >= 0, prompts, self._tokens).ravel(), batches[1].ravel()])
        self._select = Gather(np.unique(real, return_index=True)[1][: self._tokens], self.size, device)

    def forked(self, forward: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            name = next((name for name in _CACHE_ARGUMENTS if name in kwargs), _CACHE_ARGUMENTS[0])
            cache = _States()
            prompts = self._run(0, forward, args, kwargs, {name: cache, "attention_mask": self._mask})
            cache = cache.copied(self._owners)
            rests = self._run(1, forward, args, kwargs, {name: cache, "attention_mask": None})
            if type(rests) is tuple:
                return self._joined(prompts[0], rests[0]), *[None] * (len(rests) - 1)
            return self._joined(prompts, rests)

        return run

    def _run(self, batch: int, forward: Forward, args: Any, kwargs: dict[str, Any], ours: dict[str, Any]) -> Any:
        def spread(values: Tensor) -> Tensor:
            if values.shape[:2] != (1, self._tokens):
                return values
            return self._spread[batch](values.squeeze(0)).view(*self._shapes[batch], *values.shape[2:])

        args, kwargs = map_arguments(spread, args, kwargs)
        return forward(*args, **kwargs | ours)

    def _joined(self, prompts: Tensor, rests: Tensor) -> Tensor:
        return self._select(torch.cat([prompts.flatten(0, 1), rests.flatten(0, 1)])).unsqueeze(0)


class _States:
    """What a mixer asks of transformers' cache. That one writes in place, which breaks the backward pass."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[str, int], Tensor] = {}
        self._written: dict[tuple[str, int], Tensor] = {}

    def copied(self, owners: Gather) -> "_States":
        """For the call that continues this one."""
        cache = _States()
        cache._earlier = {key: owners(state) for key, state in self._written.items()}
        return cache

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._earlier.get(("conv", state_idx))

    def update_conv_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Gives what the convolution is to run over."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is not None:
            return torch.cat([earlier, states], -1)
        missing = max(conv_kernel_size - states.size(-1), 0)
        self._written["conv", state_idx] = torch.nn.functional.pad(states[..., -conv_kernel_size:], (missing, 0))
        return states

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._earlier.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self._written["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0
