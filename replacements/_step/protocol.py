"""What we use of a GRPOTrainer or an RLOOTrainer. What only some releases have is read with `getattr`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

Inputs = dict[str, Any]
"""One micro-batch, as `_prepare_inputs` returns it."""


class Trainer(Protocol):
    model: nn.Module
    model_wrapped: nn.Module
    ref_model: nn.Module | None
    is_deepspeed_enabled: bool
    beta: float
    num_generations: int
    num_iterations: int
    loss_type: str
    importance_sampling_level: str
    tools: object
    # The types of these seven belong to transformers and accelerate, and change between their releases.
    accelerator: Any
    args: Any
    callback_handler: Any
    control: Any
    optimizer: Any
    processing_class: Any
    state: Any
    _step: int
    _train_batch_size: int
    _buffered_inputs: list[Inputs]
    _patcher_release: Any
    _patcher_stock_methods: dict[str, Any]
    _patcher_scoring: Any
    _patcher_scoring_helpers: Any
    _patcher_loss_helpers: Any

    def compute_loss(self, model: nn.Module, inputs: Inputs, **options: Any) -> Tensor: ...
    def compute_loss_context_manager(self) -> AbstractContextManager[None]: ...
    def _prepare_inputs(self, inputs: Any, /) -> Inputs: ...
    def _generate_and_score_completions(self, inputs: Any, /) -> Inputs: ...
    def _get_per_token_logps(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int, /) -> Tensor: ...
    def _get_train_sampler(self) -> Iterable[int]: ...
