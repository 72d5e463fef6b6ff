"""Compiles a traced layer with inductor. Dynamo takes no part, so its caches and recompile limit stay the user's."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from replacements._model.random_streams import forked_random_streams
from replacements._model.tracing import Substituting
from replacements._step_aside import StepAside, require

_OPTIONS = {
    # One layer has few kernels. A pool of workers would take longer to start, and outlive the compilation.
    "compile_threads": 1,
    # These would tie the graph to the weights' values and addresses.
    "freezing": False,
    "triton.cudagraphs": False,
    # The caller checks each new buffer once.
    "size_asserts": False,
}
# These two are not in every release of torch.
_TRAINING_OPTIONS = {
    "shape_padding": False,  # It decides by a clock.
    "triton.mix_order_reduction": False,  # It would serve only large calls.
}
_AUTOGRAD_OPTIONS = {
    "enable_autograd_cache": False,  # Its key needs dynamo. Inductor's cache stays.
    "donated_buffer": False,  # A loss may run several backward passes.
    "force_non_lazy_backward_lowering": True,  # So that its guards and failures are known now.
    "guess_tangent_strides_as_outputs": True,
}
_LONGEST_MESSAGE = 200
_Built = TypeVar("_Built")


class Symbolic(NamedTuple):
    """A fake mode, a symbol for each free size, and a fake tensor for each input."""

    mode: Any
    sizes: list[Any]
    tensors: list[Tensor]


class Guards:
    """What the layer's code and inductor have assumed of the free sizes."""

    def __init__(self, symbolic: Symbolic) -> None:
        self._shapes = symbolic.mode.shape_env
        self._expression = self._shapes.produce_guards_expression(symbolic.sizes)

    def hold(self, sizes: list[int]) -> bool:
        return self._expression is None or bool(self._shapes.evaluate_guards_expression(self._expression, sizes))


def with_either_wrapper(build: Callable[[bool], _Built], device: torch.device) -> _Built:
    """`build` is told whether to use inductor's C++ wrapper. A failure is a StepAside."""
    # That one launches faster, but needs a toolkit's headers and does not take every operator.
    for has_cpp_wrapper in (True, False):
        try:
            with forked_random_streams(device), warnings.catch_warnings(), _disable_current_modes():
                warnings.simplefilter("ignore")  # They are about torch's own code.
                return build(has_cpp_wrapper)
        except StepAside:
            raise
        except Exception as error:  # noqa: BLE001 (a compiler fails in any way, and the status shows how)
            reason = f"the compiler fails ({_summary(error)})"
    raise StepAside(reason)


def traced(call: Callable[[], tuple[Tensor, ...]], inputs: list[Tensor], symbolic: Symbolic) -> Any:
    """A graph from the free sizes and the inputs to what `call` returns."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def layer(*arguments: Any) -> list[Tensor]:
        substituting = Substituting(inputs, arguments[len(symbolic.sizes) :])
        with substituting:
            result = call()
        return list(substituting.replaced(result))

    graph = make_fx(layer, tracing_mode="symbolic")(*symbolic.sizes, *symbolic.tensors)
    # The graph serves other layers too, so it may hold no tensor but a literal.
    readers = (user for node in graph.graph.find_nodes(op="get_attr") for user in node.users)
    holds_a_weight = any(each.target is not torch.ops.aten.lift_fresh_copy.default for each in readers)
    require(not holds_a_weight, "it uses a weight in a way that cannot be traced")
    return graph


def with_backward(graph: Any, examples: list[Any], symbolic: Symbolic, has_cpp_wrapper: bool) -> Callable[..., Any]:
    """A differentiable function, in each of the `examples` that requires a gradient."""
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile_fx, list_options

    options = _OPTIONS | {"cpp_wrapper": has_cpp_wrapper}
    options |= {name: value for name, value in _TRAINING_OPTIONS.items() if name in list_options()}
    with (
        tracing(TracingContext(symbolic.mode)),
        torch._C._DisableAutocast(),  # Its casts are in the graph.
        torch.enable_grad(),
        _summing_any_length(symbolic),
        config.patch({name: value for name, value in _AUTOGRAD_OPTIONS.items() if hasattr(config, name)}),
    ):
        compiled: Any = compile_fx.compile_fx(graph, examples, config_patches=options)
    function: Callable[..., Any] = compiled
    return function


@contextmanager
def _summing_any_length(symbolic: Symbolic) -> Iterator[None]:
    """On a CPU inductor sums in a cascade from 4,096 terms, and would guard on that. Either way is right for any."""
    from torch._inductor.codegen.cpp import CppKernel

    kernel: Any = CppKernel
    if (choose := getattr(kernel, "need_use_acc_helper", None)) is None:
        yield
        return
    kernel.need_use_acc_helper = lambda *args: _unguarded(symbolic, choose, *args)
    try:
        yield
    finally:
        kernel.need_use_acc_helper = choose


def _unguarded(symbolic: Symbolic, function: Callable[..., Any], *args: Any) -> Any:
    with symbolic.mode.shape_env.suppress_guards():
        return function(*args)


class Kernel:
    """A layer's graph, without a backward pass. It takes its `size_arguments`, and then its trace's tensors."""

    def __init__(self, call: Callable[[], Any], inputs: list[Tensor], sizes: Sequence[int], varies: list[bool]) -> None:
        """In an input that `varies`, each dimension that has one of `sizes` is free. A failure is a StepAside."""

        def noting_the_result() -> tuple[Tensor, ...]:
            result = call()
            self._returns_tuple = isinstance(result, tuple)
            members = result if self._returns_tuple else (result,)
            self._is_tensor = [each is not None for each in members]
            return tuple(each for each in members if each is not None)

        def build(has_cpp_wrapper: bool) -> None:
            self.has_cpp_wrapper, fakes = has_cpp_wrapper, symbolic(inputs, sizes, varies, sizes)
            graph = traced(noting_the_result, inputs, fakes)
            for node in graph.graph.find_nodes(op="placeholder"):
                del node.meta["val"]  # Inductor would take it for an exported graph, and lose the sizes.
            self._compile(graph, fakes)

        with_either_wrapper(build, inputs[0].device)

    def _compile(self, graph: Any, symbolic: Symbolic) -> None:
        from torch._functorch import config
        from torch._guards import TracingContext, tracing
        from torch._inductor import compile_fx

        examples, direct = [*symbolic.sizes, *symbolic.tensors], []

        def inner_compile(lowered: Any, inputs: Any, **options: Any) -> Any:
            outputs = lowered.graph.find_nodes(op="output")[0].args[0]
            is_as_traced = (len(inputs), len(outputs)) == (len(examples), sum(self._is_tensor))
            compiled: Any = compile_fx.compile_fx_inner(lowered, inputs, **options)
            direct.extend([compiled.current_callable] * is_as_traced)
            return compiled

        with (
            tracing(TracingContext(symbolic.mode)),
            torch._C._DisableAutocast(),  # Its casts are in the graph.
            config.patch(enable_autograd_cache=False),  # A hit would pass `inner_compile` by. Inductor's cache stays.
        ):
            options = _OPTIONS | {"cpp_wrapper": self.has_cpp_wrapper}
            wrapped: Any = compile_fx.compile_fx(graph, examples, inner_compile, options)
        # Where AOTAutograd has kept the inputs and outputs, its wrappers only cost time.
        self._run = direct[0] if direct else lambda arguments: wrapped(*arguments)
        self._guards = Guards(symbolic)

    def size_arguments(self, sizes: list[int]) -> list[Any]:
        """Raises StepAside if the layer's code, or inductor, has assumed something else of these sizes."""
        require(self._guards.hold(sizes), "its code takes another path at some sizes")
        # The C++ wrapper would make a tensor of each in every call.
        return [torch.tensor(each, device="cpu") for each in sizes] if self.has_cpp_wrapper else sizes

    def __call__(self, arguments: list[Any]) -> Any:
        """It may empty the list."""
        with torch._C._DisableAutocast():
            outputs = self._run(arguments)
        if not self._returns_tuple:
            return outputs[0]
        tensors = iter(outputs)
        return tuple(next(tensors) if each else None for each in self._is_tensor)


def symbolic(inputs: list[Tensor], sizes: Sequence[int], varies: list[bool], hints: Sequence[int]) -> Symbolic:
    """`hints` are the values of the free `sizes` that inductor is to tune for."""
    from torch._dynamo.source import ConstantSource
    from torch._functorch import config
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    # A Triton or C++ kernel must fail on a fake tensor, and not be launched on a null pointer.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=shapes)
    symbols = {
        size: shapes.create_symintnode(
            shapes.create_symbol(hint, ConstantSource(f"size{number}"), DimDynamic.DYNAMIC), hint=hint
        )
        for number, (size, hint) in enumerate(zip(sizes, hints, strict=True))
    }

    def fake(tensor: Tensor, is_free: bool) -> Tensor:
        kind: Any = {"dtype": tensor.dtype, "device": tensor.device}
        shape, strides, is_packed = tensor.shape, tensor.stride(), tensor.is_mkldnn
        with mode:
            if is_free:
                return torch.empty([symbols.get(size, size) for size in shape], **kind)
            if is_packed:  # Only oneDNN's own operator reads it.
                return torch.empty(shape, **kind)
            return torch.empty_strided(shape, strides, **kind)

    return Symbolic(mode, list(symbols.values()), list(map(fake, inputs, varies)))


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_MESSAGE]
