"""`PATCHER_RECORD`: a run's first generation batches become a rollouts file.

All ranks hand their rows to the main process, which alone writes. So a group that TRL spread over ranks is whole.
"""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from patcher import _announcements, _flags
from patcher._replay.rollouts import (
    RECORDED_SETTINGS,
    Group,
    Recorded,
    completion_text,
    why_not_writable,
    write_rollouts,
)
from replacements._distributed.agreement import all_gather
from replacements._model.swap import swapped
from replacements._step.clock import REST
from replacements._step.protocol import Inputs, Trainer
from replacements._trl.release import loss_type
from replacements._trl.state import speaks, state_of

BATCHES = 4
_METHOD = "_generate_and_score_completions"
_Row = tuple[list[int], list[int], float]
"""The prompt, the completion and the advantage."""


def require_writable(trainer: Trainer) -> None:
    """Every rank calls this before the first step, so that a bad path costs no training and all of them stop."""
    if (path := _flags.current().record) is None or state_of(trainer).recorded_batches:
        return
    if problem := all_gather(why_not_writable(path) if trainer.accelerator.is_main_process else None)[0]:
        raise ValueError(f"PATCHER_RECORD={path} cannot be written: {problem}")


def watching_batches(trainer: Trainer) -> AbstractContextManager[None]:
    """For one micro-step. The watcher stands on the trainer, so that it sees what a subclass makes of the batch."""
    path = _flags.current().record
    if path is None or state_of(trainer).recorded_batches >= BATCHES:
        return nullcontext()
    return swapped(_METHOD, [(trainer, functools.partial(_record, trainer, path, getattr(trainer, _METHOD)))])


def _record(trainer: Trainer, path: str, method: Callable[..., Inputs], /, *args: Any, **kwargs: Any) -> Inputs:
    state = state_of(trainer)
    state.rewards = None
    batch = method(*args, **kwargs)
    with state.history.clock.timing(REST):
        tokenizer: Any = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        rows = [row for rows in all_gather(_rows(batch, tokenizer.pad_token_id)) for row in rows]
        state.recorded_batches += 1
        if trainer.accelerator.is_main_process:
            try:
                groups = _groups(trainer, tokenizer, rows, has_pictures="pixel_values" in batch)
                write_rollouts(path, groups, append=state.has_recorded)
            except (OSError, ValueError) as error:  # The run is worth more than its recording.
                warnings.warn(f"grpo-patcher: PATCHER_RECORD leaves out a batch: {error}", stacklevel=2)
                return batch
            if not state.has_recorded and speaks(trainer):
                _announcements.say(f"grpo-patcher: recording the first {BATCHES} generation batches in {path}.")
            state.has_recorded = True
    return batch


def _rows(batch: Inputs, pad: int) -> list[_Row]:
    names = "prompt_ids", "prompt_mask", "completion_ids", "completion_mask"
    if not {*names, "advantages"} <= batch.keys():
        return []
    columns, rows = [batch[name].cpu() for name in (*names, "advantages")], []
    for prompt, attended, completion, mask, advantage in zip(*columns, strict=False):
        kept = mask != 0 if mask.any() else completion != pad  # A truncated completion may be masked whole.
        rows.append((prompt[attended != 0].tolist(), completion[kept].tolist(), float(advantage.float().mean())))
    return rows


def _groups(trainer: Trainer, tokenizer: Any, rows: list[_Row], *, has_pictures: bool) -> list[Group]:
    size, rewards = trainer.num_generations, state_of(trainer).rewards
    groups = [rows[start : start + size] for start in range(0, len(rows), size)]
    if not rows or len(rows) % size or (rewards is not None and len(rewards) != len(groups)):
        raise ValueError(f"{type(trainer).__name__} does not train on whole groups of {size}")
    result, settings = [], _settings(trainer)
    for number, group in enumerate(groups):
        # What matters is which groups train. Where the rewards are not seen, or do not tell, advantages stand in.
        group_rewards = advantages = [advantage for *_, advantage in group]
        if rewards and (len(set(rewards[number])) == 1) == (len(set(advantages)) == 1):
            group_rewards = rewards[number]
        prompt_ids, completions = group[0][0], [completion for _, completion, _ in group]
        texts = [completion_text(tokenizer, each) for each in completions]
        # A picture is not recorded, so its placeholders go. The tokenizer will put its own first token back.
        start = len(first := tokenizer("")["input_ids"][:1]) * (prompt_ids[:1] == first)
        prompt = tokenizer.decode(
            prompt_ids[start:], skip_special_tokens=has_pictures, clean_up_tokenization_spaces=False
        )
        result.append(Group(prompt or " ", texts, group_rewards, recorded=Recorded(completions, settings)))
    return result


def _settings(trainer: Trainer) -> dict[str, Any]:
    values = {name: getattr(trainer.args, name, None) for name in RECORDED_SETTINGS}
    adapter = getattr(trainer.model, "active_peft_config", None)
    values |= {"lora_r": getattr(adapter, "r", 0), "lora_dropout": getattr(adapter, "lora_dropout", 0)}
    values["use_vllm"] = getattr(trainer, "use_vllm", False)
    values["beta"] = 0 if loss_type(trainer) == "rloo" else values["beta"]  # Its penalty is in the advantages.
    return {name: RECORDED_SETTINGS[name](value) for name, value in values.items() if value is not None}
