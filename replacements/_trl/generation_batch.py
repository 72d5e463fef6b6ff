"""`PATCHER_GENERATION_STEPS`: TRL 0.16 generates and scores several micro-batches at once, and serves them in turn."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags
from replacements._model.swap import swapped
from replacements._step.protocol import Inputs, Trainer
from replacements._trl.generation_steps import Step, StepLoader
from replacements._trl.state import state_of

_OLD = "old_per_token_logps"


def train_dataloader(trainer: Trainer, call: Callable[[], Any]) -> Any:
    steps = _flags.current().generation_steps
    return call() if steps is None else StepLoader(trainer, call(), steps)


def served_ahead(trainer: Trainer, inputs: Any) -> Inputs | None:
    """What `_prepare_inputs` returns, or None if TRL's own code is to run."""
    if not isinstance(inputs, Step):
        return None if _flags.current().generation_steps is None else _unbuffered(trainer, inputs)
    place = inputs.place
    # A resumed run may start in the middle of a generation batch. Each batch has one list of indices, its own.
    if state_of(trainer).generated_rows is not place.indices:
        trainer._buffered_inputs = _generate(trainer, inputs)
        state_of(trainer).generated_rows = place.indices
    trainer._step += 1
    batch: Inputs = trainer._buffered_inputs[place.served % place.micro_batches]
    return batch


def _unbuffered(trainer: Trainer, inputs: Any) -> Inputs:
    if state_of(trainer).in_micro_step:
        raise ValueError(
            f"PATCHER_GENERATION_STEPS needs each batch to reach `_prepare_inputs` from TRL's own data loader, and "
            f"{type(trainer).__name__} passes another. Edit the batch in place, or unset the flag."
        )
    batch: Inputs = trainer._generate_and_score_completions(inputs)
    return batch


def _generate(trainer: Trainer, step: Step) -> list[Inputs]:
    place, count = step.place, len(step)
    size = count // place.micro_batches
    with swapped("rows_in_a_part", [(state_of(trainer), size)]):
        batch = trainer._generate_and_score_completions(list(step))
        if place.spans_an_update and batch.get(_OLD) is None:
            batch[_OLD] = _old_logprobs(trainer, batch)
    # Not from torch's stream: a resumed run has to find the same rows in the micro-batches that are left.
    shuffler = random.Random(f"{trainer.args.seed} {place.generation} {trainer.accelerator.process_index}")
    order = shuffler.sample(range(count), count)
    return [
        {name: _rows_of(name, values, order[start : start + size], count) for name, values in batch.items()}
        for start in range(0, count, size)
    ]


@torch.no_grad()
def _old_logprobs(trainer: Trainer, batch: Inputs) -> Any:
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
    trainer: Trainer, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int
) -> Tensor | None:
    """Scoring a generation batch takes no more memory than scoring a micro-batch. None if this is only one."""
    size = state_of(trainer).rows_in_a_part
    if size is None or len(input_ids) <= size:
        return None
    score = trainer._patcher_stock_methods["_get_per_token_logps"]  # A subclass's own has run already.
    parts = zip(input_ids.split(size), attention_mask.split(size), strict=True)
    return torch.cat([score(trainer, model, *part, logits_to_keep) for part in parts])


def keeps_old_logprobs(inputs: Inputs) -> bool:
    return _flags.current().generation_steps is not None and inputs.get(_OLD) is not None
