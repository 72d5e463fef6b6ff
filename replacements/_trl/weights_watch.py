"""Tells whether the model still computes what it did when it generated."""

from collections.abc import Hashable

import torch

from replacements._model.inspected import Inspected
from replacements._model.modules import ADAPTER_SWITCH
from replacements._trl.protocol import Trainer

_ADAPTER_STATE = (ADAPTER_SWITCH, "_active_adapter", "merged_adapters", "scaling")
_SAMPLED_WEIGHTS = 64


class WeightsWatch:
    def __init__(self, trainer: Trainer, inspected: Inspected) -> None:
        self._trainer, self._trained = trainer, inspected.modules.trained_parameters
        self._adapted = inspected.modules.having(ADAPTER_SWITCH)
        # A write through `.data`, as to swap in averaged weights, leaves no trace but the values. Shards come and go.
        self._sampled = [] if inspected.engine.joint_forward else self._trained[:1] + self._trained[-1:]
        self._version = self._now()

    def has_changed(self) -> bool:
        return self._now() != self._version

    def _now(self) -> Hashable:
        """Some optimizers write to the weights without torch's knowing, so the step counts too."""
        trainer, writes = self._trainer, sum(each._version for each in self._trained)
        adapters = repr([[vars(layer).get(name) for name in _ADAPTER_STATE] for layer in self._adapted])
        values = [each.detach().flatten()[:_SAMPLED_WEIGHTS].to(self._sampled[0].device) for each in self._sampled]
        sample = tuple(torch.cat(values).tolist()) if values else ()
        return trainer.state.global_step, trainer.model.training, writes, adapters, sample
