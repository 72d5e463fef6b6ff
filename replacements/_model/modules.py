"""One walk over a model's modules. With LoRA there are thousands, and each further walk would cost milliseconds."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn


class Modules:
    def __init__(self, model: nn.Module) -> None:
        self.all: list[Any] = [model]
        seen = {model, None}
        for module in self.all:  # It grows as it is read.
            for child in module._modules.values():
                if child not in seen:
                    seen.add(child)
                    self.all.append(child)
        self._having: dict[str, list[Any]] = {}

    @cached_property
    def attribute_names(self) -> set[str]:
        return set().union(*map(vars, self.all))

    def having(self, name: str) -> list[Any]:
        """The modules with an instance attribute of this name."""
        if name in self.attribute_names and name not in self._having:
            self._having[name] = [each for each in self.all if name in vars(each)]
        return self._having.get(name, [])

    def of_class(self, matches: Callable[[type], bool]) -> list[Any]:
        kinds = set(filter(matches, set(map(type, self.all))))
        return [module for module in self.all if type(module) in kinds] if kinds else []

    @cached_property
    def trained_parameters(self) -> list[nn.Parameter]:
        parameters = (each for module in self.all if module._parameters for each in module._parameters.values())
        return list(dict.fromkeys(each for each in parameters if each is not None and each.requires_grad))
