"""Compiles a traced layer with inductor. Dynamo takes no part, so its caches and recompile limit stay the user's."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
_LONGEST_MESSAGE = 200


class _Symbolic(NamedTuple):
    mode: Any
    sizes: list[Any]
    tensors: list[Tensor]


class Kernel:
    """A layer's graph. It is called with its `size_arguments`, and then the tensors of its trace."""

    def __init__(self, call: Callable[[], Any], inputs: list[Tensor], sizes: Sequence[int], varies: list[bool]) -> None:
        """In an input that `varies`, each dimension that has one of `sizes` is free. A failure is a StepAside."""
        # The C++ wrapper launches faster, but needs a toolkit's headers and does not take every operator.
        for self.has_cpp_wrapper in (True, False):
            try:
                with forked_random_streams(inputs[0].device), warnings.catch_warnings(), _disable_current_modes():
                    warnings.simplefilter("ignore")  # They are about torch's own code.
                    symbolic = _symbolic(inputs, sizes, varies)
                    self._compile(self._traced(call, inputs, symbolic), symbolic)
                return
            except StepAside:
                raise
            except Exception as error:  # noqa: BLE001 (a compiler fails in any way, and the status shows how)
                reason = f"the compiler fails ({_summary(error)})"
        raise StepAside(reason)

    def _traced(self, call: Callable[[], Any], inputs: list[Tensor], symbolic: _Symbolic) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        def layer(*arguments: Any) -> list[Tensor]:
            substituting = Substituting(inputs, arguments[len(symbolic.sizes) :])
            with substituting:
                result = call()
            self._returns_tuple = isinstance(result, tuple)
            leaves = substituting.replaced(result if self._returns_tuple else (result,))
            self._is_tensor = [each is not None for each in leaves]
            return [each for each in leaves if each is not None]

        graph = make_fx(layer, tracing_mode="symbolic")(*symbolic.sizes, *symbolic.tensors)
        # The graph serves other layers too, so it may hold no tensor but a literal.
        readers = (user for node in graph.graph.find_nodes(op="get_attr") for user in node.users)
        holds_a_weight = any(each.target is not torch.ops.aten.lift_fresh_copy.default for each in readers)
        require(not holds_a_weight, "it uses a weight in a way that cannot be traced")
        for node in graph.graph.find_nodes(op="placeholder"):
            del node.meta["val"]  # Inductor would take it for an exported graph, and lose the sizes.
        return graph

    def _compile(self, graph: Any, symbolic: _Symbolic) -> None:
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
        self._shapes = symbolic.mode.shape_env
        self._guards = self._shapes.produce_guards_expression(symbolic.sizes)

    def size_arguments(self, sizes: list[int]) -> list[Any]:
        """Raises StepAside if the layer's code, or inductor, has assumed something else of these sizes."""
        holds = self._guards is None or self._shapes.evaluate_guards_expression(self._guards, sizes)
        require(holds, "its code takes another path at some sizes")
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


def _symbolic(inputs: list[Tensor], sizes: Sequence[int], varies: list[bool]) -> _Symbolic:
    """A fake mode, a symbol for each size, and a fake tensor for each input."""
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
            shapes.create_symbol(size, ConstantSource(f"size{number}"), DimDynamic.DYNAMIC), hint=size
        )
        for number, size in enumerate(sizes)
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

    return _Symbolic(mode, list(symbols.values()), list(map(fake, inputs, varies)))


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_MESSAGE]
