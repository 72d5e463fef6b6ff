"""One call of TRL's `compute_loss`, as the scorer sees it."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from replacements._step_aside import leave_to_trl
from replacements._trainer.release import rival


class LossOutputs(NamedTuple):
    """What `compute_loss(..., return_outputs=True)` returns beside the loss. Both are [batch, completion]."""

    logprobs: Tensor
    completion_mask: Tensor


_current: "ContextVar[LossCall | None]" = ContextVar("loss_call", default=None)


def current_loss_call() -> "LossCall | None":
    return _current.get()


class LossCall:
    def __init__(self, trainer: Any, inputs: dict[str, Any], return_outputs: bool) -> None:
        self.trainer = trainer
        self.inputs = inputs
        self.return_outputs = return_outputs
        self.outputs: LossOutputs | None = None

    def __enter__(self) -> "LossCall":
        if reason := rival(self.trainer):  # Its loss never reaches our scorer, which would say so.
            leave_to_trl(reason)
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def result(self, loss: Tensor) -> Tensor | tuple[Tensor, LossOutputs]:
        if not self.return_outputs:
            return loss
        if self.outputs is None:
            raise ValueError("return_outputs=True needs per-token log-probabilities, and this loss computed none")
        return loss, self.outputs
