"""`PATCHER_GENERATION_STEPS`: TRL 0.16 generates and scores several micro-batches at once, and serves them in turn."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._trainer.generation_steps import Step, StepLoader
from replacements._trainer.window import running_window

_Inputs = dict[str, Any]
_OLD = "old_per_token_logps"

_rows_in_a_part: ContextVar[int | None] = ContextVar("rows_in_a_part", default=None)


def train_dataloader(trainer: Any, call: Callable[[], Any]) -> Any:
    steps = _flags.current().generation_steps
    return call() if steps is None else StepLoader(trainer, call(), steps)


def served_ahead(trainer: Any, inputs: Any) -> _Inputs | None:
    """What `_prepare_inputs` returns, or None if TRL's own code is to run."""
    if "batching" in _flags.current().disable:
        _status.report_off(_status.SWITCHED_OFF, "batching")
    else:
        _status.report_off(
            "the loss of TRL 0.16 is a mean over each micro-batch, so rows stay where they are", "batching"
        )
    if not isinstance(inputs, Step):
        return None if _flags.current().generation_steps is None else _unbuffered(trainer, inputs)
    place = inputs.place
    # A resumed run may start in the middle of a generation batch. Each batch has one list of indices, its own.
    if getattr(trainer, "_patcher_generated", None) is not place.indices:
        trainer._buffered_inputs = _generate(trainer, inputs)
        trainer._patcher_generated = place.indices
    trainer._step += 1
    batch: _Inputs = trainer._buffered_inputs[place.served % place.micro_batches]
    return batch


def _unbuffered(trainer: Any, inputs: Any) -> _Inputs:
    if running_window(trainer) is not None:
        raise ValueError(
            f"PATCHER_GENERATION_STEPS needs each batch to reach `_prepare_inputs` from TRL's own data loader, and "
            f"{type(trainer).__name__} passes another. Edit the batch in place, or unset the flag."
        )
    batch: _Inputs = trainer._generate_and_score_completions(inputs)
    return batch


def _generate(trainer: Any, step: Step) -> list[_Inputs]:
    place, count = step.place, len(step)
    size = count // place.micro_batches
    token = _rows_in_a_part.set(size)
    try:
        batch = trainer._generate_and_score_completions(list(step))
        if place.spans_an_update and batch.get(_OLD) is None:
            batch[_OLD] = _old_logprobs(trainer, batch)
    finally:
        _rows_in_a_part.reset(token)
    # Not from torch's stream: a resumed run has to find the same rows in the micro-batches that are left.
    shuffler = random.Random(f"{trainer.args.seed} {place.generation} {trainer.accelerator.process_index}")
    order = shuffler.sample(range(count), count)
    return [
        {name: _rows_of(name, values, order[start : start + size], count) for name, values in batch.items()}
        for start in range(0, count, size)
    ]


@torch.no_grad()
def _old_logprobs(trainer: Any, batch: _Inputs) -> Any:
    input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    attention_mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    return trainer._get_per_token_logps(trainer.model, input_ids, attention_mask, batch["completion_ids"].size(1))


def _rows_of(name: str, values: Any, rows: list[int], count: int) -> Any:
    if not isinstance(values, Tensor | list) or (isinstance(values, Tensor) and values.ndim == 0):
        return values
    if len(values) != count:
        raise ValueError(f"PATCHER_GENERATION_STEPS cannot split {name}: it has {len(values)} entries for {count} rows")
    return values[rows] if isinstance(values, Tensor) else [values[row] for row in rows]


def scored_in_parts(
    trainer: Any, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int
) -> Tensor | None:
    """Scoring a generation batch takes no more memory than scoring a micro-batch. None if this is only one."""
    size = _rows_in_a_part.get()
    if size is None or len(input_ids) <= size:
        return None
    score = trainer._patcher_stock_methods["_get_per_token_logps"]  # A subclass's own has run already.
    parts = zip(input_ids.split(size), attention_mask.split(size), strict=True)
    return torch.cat([score(trainer, model, *part, logits_to_keep) for part in parts])


def keeps_old_logprobs(inputs: _Inputs) -> bool:
    return _flags.current().generation_steps is not None and inputs.get(_OLD) is not None
