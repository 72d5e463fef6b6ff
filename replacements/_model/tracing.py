"""Records what a layer computes. Layers with equal traces are of one kind, and share one compiled graph.

A trace has every torch call with its constants, so whatever tells two layers apart shows in it: an adapter's scale,
a missing rotary, a quantization state. Tensors are only numbered, whether they are arguments, weights or the cache.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from replacements._model.modules import Modules
from replacements._model.origin import HUB_KERNELS, package_in, package_of
from replacements._model.patch import ModelPatch
from replacements._model.precision import autocast_on
from replacements._model.swap import swapped
from replacements._model.user_code import hooks_in, methods_of
from replacements._step_aside import StepAside, require

_TRACEABLE = {"replacements", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed"}
_TRACEABLE |= {"bitsandbytes", "liger_kernel", HUB_KERNELS}
_HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "data_ptr"}
_SEQUENCES = (tuple, list)
_HUB_KERNEL, _HUB_FUNCTIONS = "_kernel_repo", "_kernel_funcs"


class Trace(NamedTuple):
    """A layer's torch calls as Python source, in which `t0, t1…` are tensors and `c0, c1…` all other values."""

    lines: tuple[str, ...]
    constants: dict[Hashable, Any]
    inputs: dict[str, Tensor]
    """Every tensor that the layer read and did not make, in the order of first use."""
    autocast: frozenset[torch.dtype | None]
    """Each setting that a call was made under."""

    @property
    def signature(self) -> Hashable:
        layouts: list[Hashable] = [
            (each.dtype, each.device, each.shape, each.stride()) for each in self.inputs.values()
        ]
        return self.lines, tuple(self.constants), self.autocast, *layouts

    def as_function(self) -> Callable[[list[Tensor]], Any]:
        """Makes the same calls on other inputs of the same shapes, without the modules' Python between them."""
        require(len(self.autocast) == 1, "it switches autocast")
        names = {f"c{number}": value for number, value in enumerate(self.constants.values())}
        exec("\n    ".join(["def layer(inputs):", f"[{', '.join(self.inputs)}] = inputs", *self.lines]), names)
        function: Callable[[list[Tensor]], Any] = names.pop("layer")
        return function


class Recorder(TorchFunctionMode):
    """Enter it around a call of the whole decoder, so that it knows which tensors that call has made."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """By `id`. Holding them would add up every layer's dequantized or merged weights."""
        self._source: _Source | None = None

    def record(self, call: Callable[[], Any]) -> tuple[Any, Trace | str]:
        """The result, and the trace or why none can stand for the call."""
        source = self._source = _Source(self._device)
        try:
            result = call()
        finally:
            self._source = None
        return result, source.finished(result)

    def paused(self) -> AbstractContextManager[None]:
        """What is made in here becomes an input of the trace."""
        return swapped("_source", [(self, None)])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        new: list[Tensor | None] = []
        for each in result if isinstance(result, _SEQUENCES) else (result,):
            # An operator that has nothing to do, or works in place, returns its argument.
            is_new = isinstance(each, Tensor) and id(each) not in map(id, args)
            new.append(self.made.setdefault(id(each), each) if is_new else None)
        if self._source is not None:
            self._source.add(function, args, kwargs or {}, result, new, sys._getframe(1).f_globals)
        return result


class _Source:
    def __init__(self, device: torch.device) -> None:
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        """Of tensors by their `id`, and of constants by their key."""
        self._named: list[Tensor] = []
        """They are kept, so that no other tensor gets their `id`."""
        self._constants: dict[Hashable, Any] = {}
        self._inputs: dict[str, Tensor] = {}
        self._device_type = device.type
        self._autocast = {autocast_on(self._device_type)}
        self._has_gradient = torch.is_grad_enabled()
        self._objection: str | None = None

    def add(
        self, function: Any, args: Any, kwargs: Any, result: Any, new: list[Tensor | None], caller: Mapping[str, Any]
    ) -> None:
        if (name := getattr(function, "__name__", "")) == "__get__" and not isinstance(result, Tensor):
            self._text(args[0])  # Half of all calls only read a shape or a dtype.
            return
        if name in _HOST_READS or (name == "where" and len(args) + len(kwargs) == 1):
            self._objection = f"it hands a tensor to the host or to a kernel of its own, with {name}"
        elif (package := package_in(caller)) not in _TRACEABLE:
            self._objection = f"it runs code from {package}"
        elif self._has_gradient and not torch.is_grad_enabled():  # As it is inside an autograd function.
            self._objection = "it has a backward pass of its own, or switches the gradient off"
        arguments = [*map(self._text, args), *[f"{key}={self._text(value)}" for key, value in kwargs.items()]]
        if not (result is None or isinstance(result, Tensor) or any(each is not None for each in new)):
            return  # Such as `size`.
        self._autocast.add(autocast_on(self._device_type))
        targets = ", ".join(["_" if each is None else self._name(each) for each in new])
        targets = f"[{targets}]" if isinstance(result, _SEQUENCES) else targets
        self._lines.append(f"{targets} = {self._text(function)}({', '.join(arguments)})")

    def finished(self, result: Any) -> Trace | str:
        self._lines.append(f"return {self._text(result)}")
        if any(type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in self._inputs.values()):
            return "its weights are of a tensor subclass"
        if not all(isinstance(each, Tensor | None) for each in (result if type(result) is tuple else (result,))):
            return "it returns more than tensors"
        return self._objection or Trace(tuple(self._lines), self._constants, self._inputs, frozenset(self._autocast))

    def _name(self, tensor: Tensor) -> str:
        self._named.append(tensor)
        return self._names.setdefault(id(tensor), f"t{len(self._names)}")

    def _text(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self._inputs[self._name(value)] = value
            return self._names[id(value)]
        if type(value) in _SEQUENCES:
            members = "".join([f"{self._text(each)}, " for each in value])
            return f"({members})" if type(value) is tuple else f"[{members}]"
        key = value if callable(value) else repr(value)  # 1, 1.0 and True are equal.
        if key not in self._names:
            self._names[key], self._constants[key] = f"c{len(self._constants)}", value
        return self._names[key]


class Substituting(TorchFunctionMode):
    """Hands torch a stand-in wherever it would get one of `tensors`, so a layer can be traced without altering it."""

    def __init__(self, tensors: list[Tensor], stand_ins: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, tensors), stand_ins, strict=True))

    def replaced(self, value: Any) -> Any:
        return _pytree.tree_map_only(Tensor, lambda each: self._stand_ins.get(id(each), each), value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self.replaced(args), **self.replaced(kwargs or {}))


class DataDependence(TorchDispatchMode):
    """Notes the operators that hand a tensor's values to the host, or whose output's shape follows them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tags = function.name(), function.tags
        if name.startswith("aten::index") and isinstance(args[1], _SEQUENCES):
            depends = any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            depends = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.found.extend([name] * (depends and not (kwargs or {}).get("output_size")))
        return function(*args, **(kwargs or {}))


def require_known_code(modules: list[nn.Module]) -> None:
    """A trace runs no Python. Other code than the libraries' may count its calls, or act only in some."""
    kinds = {type(each) for each in modules}
    replaced = [each for each in modules if "forward" in vars(each) and _HUB_KERNEL not in vars(each)]
    forwards = [getattr(each, name, each.forward) for each in replaced for name in ("forward", "_old_forward")]
    code = [
        *kinds,
        *forwards,
        *filter(None, (methods_of(kind)["forward"] for kind in kinds)),
        *(hook for _, _, hook in hooks_in(modules)),
    ]
    if unknown := set(map(package_of, code)) - _TRACEABLE:
        raise StepAside(f"it runs code from {min(unknown)}")


@contextmanager
def traceable(modules: Modules) -> Iterator[None]:
    """In here the libraries take their PyTorch code. A kernel from the Hub or from fla is opaque to a tracer."""
    own_forwards = {each: MethodType(type(each).forward, each) for each in modules.having(_HUB_KERNEL)}
    own_functions = [
        (each, {name: type(function)() for name, function in vars(each)[_HUB_FUNCTIONS].items()})
        for each in modules.having(_HUB_FUNCTIONS)
        if any("forward" in vars(function) for function in vars(each)[_HUB_FUNCTIONS].values())
    ]
    with ExitStack() as undo:
        undo.enter_context(ModelPatch(forwards=own_forwards).applied())
        undo.enter_context(swapped(_HUB_FUNCTIONS, own_functions))
        undo.enter_context(swapped("_is_compiling_flag", [(torch.compiler, True)]))
        if hub := sys.modules.get("transformers.integrations.hub_kernels"):
            undo.enter_context(swapped("is_torchdynamo_exporting", [(hub, lambda: True)]))
        yield
