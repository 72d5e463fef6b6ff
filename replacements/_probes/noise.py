"""Watches one call of a model for what else it does than compute: random draws, and statistics that it keeps.

Dropout is drawn for each token, and has the same distribution in any layout. Noise that is drawn once for a call or a
row has not, and nor has a statistic, so the model must then be given TRL's own calls.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from replacements._model.inspected import Inspected, Noise
from replacements._model.modules import Modules
from replacements._model.random_streams import RandomStreams
from replacements._probes.harness import plain_batch, probing, small_buffers, with_gradient
from replacements._probes.trial import run_trial
from replacements._step_aside import StepAside

_ROWS, _LENGTH = 2, 11  # A prime that is no weight's size, so that a draw's shape tells what it is for.
_MOST_COPIES_OF_A_TOKEN = 32


def watch_a_call(inspected: Inspected, device: torch.device, token_types: tuple[str, ...]) -> Noise:
    """`token_types` are those that the model takes."""
    try:
        return _watch(inspected, device, ())
    except StepAside as reason:
        failure = reason
    try:
        return _watch(inspected, device, token_types) if token_types else Noise(why_stock_layout=str(failure))
    except StepAside:
        return Noise(why_stock_layout=str(failure))


def _watch(inspected: Inspected, device: torch.device, token_types: tuple[str, ...]) -> Noise:
    model, modules = inspected.model, inspected.modules.all

    def call(scope: Callable[[], AbstractContextManager[Any]]) -> tuple[bool, str | None]:
        """Whether torch drew anything, and why the batch has to stay."""
        with probing(model, device, "a short batch", keep_mode=True), with_gradient() if trains else nullcontext():
            inputs = plain_batch(model, device, _ROWS, _LENGTH)
            inputs |= dict.fromkeys(token_types, torch.zeros_like(inputs["input_ids"]))
            # An engine frees the weights that it gathered for a graph only in a backward pass.
            upstream = torch.zeros_like if trains and inspected.findings.engine.joint_forward else None
            streams = RandomStreams(device)
            run_trial(inspected, inputs, scope, upstream=upstream)
            if streams.moved_elsewhere():
                return False, "the model draws a number in each call, with Python or NumPy"
            return streams.moved_in_torch(), changed_statistic(statistics)

    trains = model.training
    statistics = statistics_of(inspected.modules)
    drew, reason = call(nullcontext)
    if reason or not drew:
        return Noise((), token_types, reason)
    draws = _Draws(set(modules), model)  # It slows every operator, so most models are spared it.
    call(lambda: draws)
    once = next((module for module, noise in draws.seen if not _is_for_each_token(noise.shape)), None)
    if once is not None:
        reason = f"{_name(once)} draws noise once for each call or row"
    elif draws.sampler is not None:
        reason = f"{_name(draws.sampler)} samples noise that is not dropout"
    sources = {module for module, _ in draws.seen}
    return Noise(tuple(number for number, module in enumerate(modules) if module in sources), token_types, reason)


def _name(module: nn.Module) -> str:
    """peft calls most of its layers `Linear`."""
    adapter = re.match(r"peft\.tuners\.(\w+)\.", type(module).__module__)
    return f"the model's {adapter[1] + ' ' if adapter else ''}{type(module).__name__}"


def statistics_of(modules: Modules) -> dict[nn.Module, dict[str, Tensor]]:
    return {each: small_buffers(each) for each in modules.all if each._buffers and "rope_type" not in vars(each)}


def changed_statistic(before: dict[nn.Module, dict[str, Tensor]]) -> str | None:
    """A buffer that changes its shape is a table that has grown."""
    for module, buffers in before.items():
        for name, old in buffers.items():
            new = module._buffers.get(name)
            if new is None or new.shape != old.shape or old.is_meta or new.is_meta or old.is_sparse:
                continue
            if not torch.equal(old.to(new).nan_to_num(), new.nan_to_num()):
                return f"{_name(module)} updates a buffer in each call"
    return None


def _is_for_each_token(shape: torch.Size) -> bool:
    along_tokens = any(size % _LENGTH == 0 and size <= _LENGTH * _MOST_COPIES_OF_A_TOKEN for size in shape)
    return along_tokens and shape.numel() % (_ROWS * _LENGTH) == 0


class _Draws(TorchDispatchMode):
    """Notes each random tensor, with the module that asked for it."""

    supports_higher_order_operators = True

    def __init__(self, modules: set[nn.Module], root: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._modules, self._root = modules, root
        self.seen: list[tuple[nn.Module, Tensor]] = []
        self.sampler: nn.Module | None = None
        """One that draws from a normal distribution. Such noise is a method's own, and so gets stock's draws."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(function, torch._ops.OpOverload):
            return result
        names = (argument.name for argument in function._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        # Fused attention counts as random even without dropout, and other packages' kernels never do.
        is_attention = "attention" in function.name() or "dropout_p" in given
        if given.get("dropout_p") if is_attention else torch.Tag.nondeterministic_seeded in function.tags:
            self.seen.append((self._running_module(), result if isinstance(result, Tensor) else result[0]))
            if "randn" in function.name() or "normal" in function.name():
                self.sampler = self.seen[-1][0]
        elif function.name() in ("aten::lt.Scalar", "aten::gt.Scalar") and args[1] == 0 and args[0].numel() == 1:
            # LayerDrop and its kin draw a number even where their rate is 0.
            self.seen = [(module, noise) for module, noise in self.seen if noise.data_ptr() != args[0].data_ptr()]
        return result

    def _running_module(self) -> nn.Module:
        frame = inspect.currentframe()
        while frame is not None:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and owner in self._modules:
                return owner
            frame = frame.f_back
        return self._root
