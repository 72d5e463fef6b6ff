"""The keys and values of a prompt, kept so that later model calls can attend to it without running it."""

from typing import Any

import torch
from torch import Tensor, nn

from replacements._packing.rows import Tokens
from replacements._step_aside import StepAside


class Record:
    """If it `trains`, it keeps the prompt's graph, and collects the gradients that later calls send it.

    `settle` then runs the prompt's one backward pass. With `collects` off, gradients flow straight on instead,
    so every call that uses the record must be part of one backward pass.
    """

    def __init__(self, tokens: Tokens, *, trains: bool, collects: bool = True) -> None:
        self.tokens = tokens
        self.trains = trains
        self._collects = collects
        self._layers: dict[nn.Module, tuple[_Kept, _Kept]] = {}

    def starts(self, prompt: Tokens) -> bool:
        """The last token of a prompt always runs again: it predicts the completion's first."""
        return len(self.tokens) < len(prompt) and prompt[: len(self.tokens)] == self.tokens

    def write(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        if layer in self._layers:
            raise StepAside("the model runs an attention layer more than once")
        # A view would keep the whole fused projection alive.
        self._layers[layer] = (_Kept(key.contiguous()), _Kept(value.contiguous()))

    def read(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        key, value = self._layers[layer]
        return (key.read(), value.read()) if self._collects else (key.tensor, value.tensor)

    def elements(self) -> int:
        return sum(kept.tensor.numel() for pair in self._layers.values() for kept in pair)

    def settle(self) -> None:
        """Passes the collected gradients on to the model's parameters, and frees everything."""
        owed = [kept for pair in self._layers.values() for kept in pair if kept.gradient is not None]
        self.discard()
        if owed:
            torch.autograd.backward([kept.tensor for kept in owed], [kept.take_gradient() for kept in owed])

    def discard(self) -> None:
        self._layers = {}


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.gradient: Tensor | None = None

    def read(self) -> Tensor:
        if not (self.tensor.requires_grad and torch.is_grad_enabled()):
            return self.tensor.detach()
        collecting: Tensor = _Collect.apply(self.tensor.detach().requires_grad_(), self)  # type: ignore[no-untyped-call]
        return collecting

    def take_gradient(self) -> Tensor:
        assert self.gradient is not None
        gradient, self.gradient = self.gradient.to(self.tensor.dtype), None
        return gradient


class _Collect(torch.autograd.Function):
    """The identity. Its gradient stops here, and is summed in float32."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kept: _Kept) -> Tensor:
        ctx.kept = kept
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        kept = ctx.kept
        kept.gradient = gradient.to(torch.float32, copy=True) if kept.gradient is None else kept.gradient.add_(gradient)
        return None, None
