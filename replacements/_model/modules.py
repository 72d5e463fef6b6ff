"""One walk over a model's modules. With LoRA there are thousands, and each further walk would cost milliseconds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import nn

from replacements._distributed.sharding import ZERO_ATTRIBUTES

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
ADAPTER_SWITCH = "_disable_adapters"  # peft's, on each layer that it wraps.
_NOT_ITS_OWN = frozenset(vars(nn.Module())) | ZERO_ATTRIBUTES
# Nine in ten of a LoRA model's modules. Their own attributes are sizes and keys.
_PLAIN = {nn.Identity, nn.Linear, nn.ModuleDict, nn.ModuleList, nn.ParameterDict}


class Modules:
    def __init__(self, model: nn.Module, *, inside_layers: bool = True) -> None:
        self.all: list[Any] = [model]
        seen = {model, None}
        for module in self.all:  # It grows as it is read.
            for child in module._modules.values() if inside_layers or not isinstance(module, nn.ModuleList) else ():
                if child not in seen:
                    seen.add(child)
                    self.all.append(child)
        self._having: dict[str, list[Any]] = {}

    @cached_property
    def classes(self) -> list[type]:
        return list(dict.fromkeys(map(type, self.all)))

    @cached_property
    def text_config(self) -> Any:
        return self.all[0].config.get_text_config()

    @cached_property
    def attribute_names(self) -> set[str]:
        return set().union(*map(vars, self.all))

    def having(self, name: str) -> list[Any]:
        """The modules with an instance attribute of this name."""
        if name in self.attribute_names and name not in self._having:
            self._having[name] = [each for each in self.all if name in vars(each)]
        return self._having.get(name, [])

    def of_class(self, matches: Callable[[type], bool]) -> list[Any]:
        kinds = set(filter(matches, self.classes))
        return [module for module in self.all if type(module) in kinds] if kinds else []

    @cached_property
    def trained_parameters(self) -> list[nn.Parameter]:
        parameters = (each for module in self.all if module._parameters for each in module._parameters.values())
        return list(dict.fromkeys(each for each in parameters if each is not None and each.requires_grad))


def without_adapters(model: Any) -> nn.Module:
    base: nn.Module = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return base


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists."""
    stacks = Modules(model, inside_layers=False).of_class(lambda kind: issubclass(kind, nn.ModuleList))
    return list(dict.fromkeys(layer for stack in stacks for layer in stack if layer is not None))


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Its settings and state, without its parameters, buffers, children and hooks."""
    state = vars(module)
    if type(module) in _PLAIN and "forward" not in state:
        return {}
    return {name: state[name] for name in state.keys() - _NOT_ITS_OWN}


@contextmanager
def walking_quickly(model_class: type[nn.Module]) -> Iterator[None]:
    """In here `modules()` gives the same as torch's, which also builds every name through nested generators."""

    def modules(self: nn.Module, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        return nn.Module.modules(self, *args, **kwargs) if args or kwargs else _depth_first(self)

    if model_class.modules is not nn.Module.modules:
        yield
        return
    model_class.modules = modules  # type: ignore[method-assign]
    try:
        yield
    finally:
        del model_class.modules


def _depth_first(model: nn.Module) -> Iterator[nn.Module]:
    seen, waiting = set[nn.Module | None]([None]), list[Any]([model])
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            yield module
            waiting += reversed(module._modules.values())
