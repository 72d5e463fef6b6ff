"""The version of a model's weights, which tells whether it still computes what it did."""

import torch
from torch import Tensor

from replacements._distributed.sharding import shard_of
from replacements._model.content import checksum
from replacements._model.inspected import Inspected
from replacements._model.modules import ADAPTER_SWITCH

_ADAPTER_STATE = (ADAPTER_SWITCH, "_active_adapter", "merged_adapters", "scaling")


class Weights:
    def __init__(self, inspected: Inspected) -> None:
        self._model, self._modules = inspected.model, inspected.modules
        # An engine swaps gathered weights in and out, and its shards stay.
        self._shards = list(map(shard_of, self._weights())) if inspected.engine.joint_forward else None
        self.checksums = self._checksums()
        self._settings = self._current_settings()

    def is_current(self) -> bool:
        return self._current_settings() == self._settings and self._checksums() == self.checksums

    def _current_settings(self) -> object:
        adapted = self._modules.having(ADAPTER_SWITCH)
        adapters = repr([[vars(layer).get(name) for name in _ADAPTER_STATE] for layer in adapted])
        return self._model.training, adapters

    def _weights(self) -> list[Tensor | None]:
        return [each for module in self._modules.all if module._parameters for each in module._parameters.values()]

    def _checksums(self) -> list[list[int]]:
        """Of all weights, frozen ones too. A write through `.data`, as to add noise, leaves no trace but the values."""
        sums: dict[torch.device, list[Tensor]] = {}
        for values in self._weights() if self._shards is None else self._shards:
            if values is not None and not values.is_meta:
                sums.setdefault(values.device, []).append(checksum(values))
        return [torch.stack(each).tolist() for each in sums.values()]
