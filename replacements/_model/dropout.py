"""Dropout in compiled layers, also while TRL generates. We keep each row's distribution, and not stock's draws."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from replacements._model.modules import ADAPTER_SWITCH, Modules
from replacements._model.patch import ModelPatch
from replacements._model.swap import swapped


def in_adapters(modules: Modules) -> list[nn.Dropout]:
    """peft gives each its layer's input, so it draws for every row and token alone."""
    adapted = modules.having(ADAPTER_SWITCH)
    holders = (each for layer in adapted for name, each in layer._modules.items() if name.endswith("_dropout"))
    return [each for holder in holders for each in holder._modules.values() if type(each) is nn.Dropout and each.p]


class Rates:
    """The rates as tensors. They are then inputs of a compiled layer, which so serves evaluation too."""

    def __init__(self, dropouts: list[nn.Dropout], device: torch.device) -> None:
        self._dropouts = {each for each in dropouts if "forward" not in vars(each)}
        self._rates = {
            (p, training): torch.tensor(float(p * training), device=device)
            for p, training in {(each.p, each.training) for each in self._dropouts}
        }

    @property
    def draw_in_vain(self) -> bool:
        """Whether a compiled layer moves the random stream, although stock's does not."""
        return bool(self._rates) and not any(training for _, training in self._rates)

    def as_inputs(self, modules: Modules) -> AbstractContextManager[None]:
        rates = ((each, self._rates[each.p, each.training]) for each in self._dropouts.intersection(modules.all))
        return ModelPatch(forwards={each: functools.partial(_dropout, rate) for each, rate in rates}).applied()

    def sources(self) -> dict[int, Callable[[], Tensor]]:
        """By each rate's `id`: a function that gives it, or 0 while its modules are switched off."""

        def source(module: nn.Dropout, rate: Tensor) -> Callable[[], Tensor]:
            return lambda: rate if module.training else torch.zeros_like(rate)

        rates = {each: self._rates[each.p, each.training] for each in self._dropouts}
        return {id(rate): source(module, rate) for module, rate in rates.items()}

    def switched_off(self) -> AbstractContextManager[None]:
        return swapped("training", [(each, False) for each in self._dropouts])

    def zeroed_in(self, inputs: list[Tensor]) -> list[Tensor]:
        ours = set(map(id, self._rates.values()))
        return [torch.zeros_like(each) if id(each) in ours else each for each in inputs]


def _dropout(rate: Tensor, input: Tensor) -> Tensor:
    kept = torch.rand(input.shape, dtype=torch.float32, device=input.device) >= rate
    return torch.where(kept, input / (1 - rate), 0)
