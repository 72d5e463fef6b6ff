"""`PATCHER_GRAPHS`: runs a decode step once, and then launches the same operators again on the same addresses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from replacements._generation.decoder_call import MASK
from replacements._model.tracing import DataDependence
from replacements._step_aside import StepAside, require

_Result = TypeVar("_Result")
Replay = Callable[[], None]

_READS = {"tolist", "numpy", "cpu", "__array__"}  # On a CPU these reach no operator.
_UPLOADS = {"tensor", "as_tensor", "new_tensor"}


def require_graphs_on(device: torch.device) -> None:
    require(device.type == "cuda", f"there are no CUDA graphs on {device.type}")


class Graph:
    """For one static cache. Its first step runs as it is, its second is captured, and the others are replayed."""

    def __init__(self, device: torch.device, *, strict: bool) -> None:
        """With `strict`, the first step is watched for what a graph cannot hold."""
        self._device, self._strict = device, strict
        self._inputs: dict[str, Tensor] | None = None
        self._replay: Replay | None = None
        self._output: Any = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def __call__(self, run: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
        if self._inputs is None:
            self._inputs = {
                name: it.clone() for name, it in arguments.items() if isinstance(it, Tensor) and name != MASK
            }
            with warming_up(self._device), staying_on_device(self._device) if self._strict else nullcontext():
                return run(arguments | self._inputs)
        for name, static in self._inputs.items():
            static.copy_(arguments[name])
        if self._replay is None:
            self._output, self._replay = captured(functools.partial(run, arguments | self._inputs), self._device)
        else:
            self._replay()
        return self._output


@contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """For a real run of what is about to be captured, so that libraries set up their workspaces outside the graph."""
    if device.type != "cuda":
        yield
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """CUDA cannot capture the default stream. cuBLAS keeps a workspace for each stream, so there is only one."""
    return torch.cuda.Stream(device)


def captured(run: Callable[[], _Result], device: torch.device) -> tuple[_Result, Replay]:
    """Each replay writes to the tensors of the result. Raises StepAside, with nothing run, if CUDA refuses."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.empty_cache()  # During a capture the allocator cannot give back what the update left it.
    torch.clear_autocast_cache()  # The graph must not read a cast weight that autocast is about to free.
    try:
        with warming_up(device):
            graph.capture_begin(capture_error_mode="thread_local")  # NCCL's and the data loader's threads go on.
            try:
                result = run()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        raise StepAside(f"CUDA cannot capture the model ({error})") from error
    finally:
        torch.clear_autocast_cache()
    graph.replay()  # Capturing runs nothing.
    return result, graph.replay


def release(device: torch.device) -> None:
    """A graph's memory is a pool of its own, which no other tensor can use until it goes back to the driver."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextmanager
def staying_on_device(device: torch.device) -> Iterator[None]:
    """Raises StepAside afterwards if values passed between host and device. A capture would fail, or freeze them."""
    operators = DataDependence()
    found = operators.found

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "")
            uploads = name == "new_tensor" or (name in _UPLOADS and "device" in (kwargs or {}))
            found.extend([name] * (name in _READS or (uploads and not isinstance(args[-1], Tensor))))
            return function(*args, **(kwargs or {}))

    with operators, Functions(), _waits_are_errors(device):
        yield
    if found:
        raise StepAside(f"a decode step passes values between host and device, in {found[0]}")


@contextmanager
def _waits_are_errors(device: torch.device) -> Iterator[None]:
    """This finds those inside an operator too, before a capture fails, which torch may not recover from."""
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield
