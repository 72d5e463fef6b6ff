"""A module's graph, cut at its opaque calls into segments that are compiled with their backward pass.

A decoder layer becomes: a segment, attention, a segment, the MLP, and the residual's addition. All values live in one
numbered list: the inputs of the module's trace first, and then what each segment passes on.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from replacements._model import inductor
from replacements._step_aside import require

# Inductor chooses its threads and blocks for this many tokens. The kernels take any number.
_USUAL_TOKENS = 8192
_FREE = {torch.ops.aten._unsafe_view.default, torch.ops.aten.lift_fresh_copy.default}


class Stage(NamedTuple):
    run: Callable[..., Sequence[Tensor]] | None
    """It takes the number of tokens, and then the values at `inputs`. Its results are appended to the values."""
    inputs: list[int]
    outputs: list[int]
    """The tensors that the next opaque call is given, or after the last stage those that the module returns."""


class Interface(NamedTuple):
    """Of a traced call, which returns the tensors given to each opaque call, and then its own."""

    inputs: list[Tensor]
    varies: list[bool]
    trains: list[bool]
    outputs: tuple[int, ...]
    """How many of those tensors belong to each stage."""


class Program:
    def __init__(self, call: Callable[[], tuple[Tensor, ...]], interface: Interface, tokens: int) -> None:
        """Raises StepAside if `call` cannot be compiled."""

        def build(has_cpp_wrapper: bool) -> list[Stage]:
            self._symbolic = inductor.symbolic(interface.inputs, [tokens], interface.varies, [_USUAL_TOKENS])
            with torch.no_grad():
                graph = inductor.traced(call, interface.inputs, self._symbolic)
            return _stages(_functional(graph, self._symbolic), interface, self._symbolic, has_cpp_wrapper)

        self.stages = inductor.with_either_wrapper(build, interface.inputs[0].device)
        self._guards, self._served = inductor.Guards(self._symbolic), (0, False)

    def serves(self, tokens: int) -> bool:
        """The layer's code, or inductor, may have assumed something of the number. Every layer of a call asks."""
        if self._served[0] != tokens:
            self._served = tokens, tokens > 1 and self._guards.hold([tokens])
        return self._served[1]


def _functional(graph: GraphModule, symbolic: inductor.Symbolic) -> GraphModule:
    """Without writes in place, so that only its values tie a node to the others."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def writes(graph: GraphModule) -> bool:
        return any(hasattr(node.target, "_schema") and node.target._schema.is_mutable for node in graph.graph.nodes)

    def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """torch's own has no derivative."""
        return source.to(target.dtype).expand_as(target).clone(memory_format=torch.contiguous_format)

    if writes(graph):
        with torch._C._DisableAutocast():
            graph = make_fx(
                torch.func.functionalize(graph), {torch.ops.aten.copy.default: copy}, tracing_mode="symbolic"
            )(*symbolic.sizes, *symbolic.tensors)
    require(not writes(graph), "it writes to an argument or a buffer")
    return graph


def _stages(whole: GraphModule, interface: Interface, symbolic: inductor.Symbolic, cpp_wrapper: bool) -> list[Stage]:
    """Each node runs as late as it can, so that opaque calls in a row need no segment between them."""
    size, *inputs = whole.graph.find_nodes(op="placeholder")
    results = iter(whole.graph.find_nodes(op="output")[0].args[0])
    wanted: list[list[Node]] = [[next(results) for _ in range(count)] for count in interface.outputs]
    trains = {node for node, it in zip(inputs, interface.trains, strict=True) if it}
    for node in whole.graph.nodes:
        if _is_tensor(node) and node.meta["val"].is_floating_point() and not trains.isdisjoint(node.all_input_nodes):
            trains.add(node)

    known, members = {size, *inputs}, list[list[Node]]()
    for outputs in wanted:
        needed = _needed_for(outputs, known)
        members.append([node for node in whole.graph.nodes if node in needed])
        known |= set(filter(_is_tensor, needed))  # A size is worked out again wherever it is used.

    places, stages = {node: at for at, node in enumerate(inputs)}, []
    for number, (nodes, outputs) in enumerate(zip(members, wanted, strict=True)):
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each in places)
        later = {each for others in members[number + 1 :] for node in others for each in node.all_input_nodes}
        later |= {each for others in wanted[number:] for each in others}
        passed_on = [node for node in nodes if node in later and _is_tensor(node)]
        run: Callable[..., Any] | None = _extracted(whole, [size, *read], nodes, passed_on) if nodes else None
        # A compiled call costs the host about as much as one operator and some views.
        if isinstance(run, GraphModule) and sum(map(_computes, nodes)) > 1:
            examples = [_example(node, node in trains, symbolic) for node in read]
            run = inductor.with_backward(run, [*symbolic.sizes, *examples], symbolic, cpp_wrapper)
        elif isinstance(run, GraphModule):
            run = run.forward
        places |= {node: at for at, node in enumerate(passed_on, start=len(places))}
        stages.append(Stage(run, [places[node] for node in read], [places[node] for node in outputs]))
    return stages


def _needed_for(outputs: list[Node], known: set[Node]) -> set[Node]:
    needed, waiting = set(), list(outputs)
    for node in waiting:  # It grows as it is read.
        if node not in known and node not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    return needed


def _extracted(whole: GraphModule, inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(whole, graph)


def _example(node: Node, trains: bool, symbolic: inductor.Symbolic) -> Tensor:
    value = node.meta["val"]
    with symbolic.mode:
        return torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device, requires_grad=trains
        )


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _computes(node: Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload) and _is_tensor(node)
    return is_operator and not (getattr(node.target, "is_view", False) or node.target in _FREE)
