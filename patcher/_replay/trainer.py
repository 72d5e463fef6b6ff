"""A GRPOTrainer, of any release, whose completions and rewards are recorded ones.

It is patched unless `PATCHER_DISABLE=1` is set before the first one is built.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from patcher._replay.rollouts import Group, Messages, RolloutsError, completion_text

_SETTINGS = {
    # Plain SGD without clipping: the change in the weights is the gradient.
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "beta": 0.0,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_ONLY_IN_SOME_RELEASES = ("max_prompt_length", "generation_batch_size", "shuffle_dataset")


def load_tokenizer(name: str, **options: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", **options)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(name: str, dtype: str, *, loader: str = "AutoModelForCausalLM", **options: Any) -> Any:
    import transformers

    keyword = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
    transformers.utils.logging.disable_progress_bar()
    return getattr(transformers, loader).from_pretrained(name, **{keyword: getattr(torch, dtype)}, **options)


def prompt_text(prompt: str | Messages, tokenizer: Any, **template_options: Any) -> str:
    """Messages become text here, so that one file may hold both kinds."""
    if isinstance(prompt, str):
        return prompt
    if not tokenizer.chat_template:
        raise RolloutsError("the rollouts hold chat messages, and this model's tokenizer has no chat template")
    begun = prompt[-1]["role"] == "assistant"
    ending = {"continue_final_message": begun, "add_generation_prompt": not begun}
    return str(tokenizer.apply_chat_template(prompt, tokenize=False, **ending | template_options))


def replaying_trainer(
    model: Any,
    tokenizer: Any,
    groups: Sequence[Group],
    folder: str,
    *,
    generate: bool = False,
    as_messages: bool = False,
    pictures: Sequence[Any] = (),
    **settings: Any,
) -> Any:
    """`settings` go to GRPOConfig. With `generate` the model really generates, and only the rewards are replayed.

    With `pictures`, one for each group, `tokenizer` is the model's processor. `as_messages` leaves the chat
    template to TRL, which pictures and tools need.
    """
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    known = {field.name for field in dataclasses.fields(GRPOConfig)}
    settings = _SETTINGS | {"num_generations": len(groups[0].completions), "max_prompt_length": None} | settings
    settings = {name: value for name, value in settings.items() if name in known or name not in _ONLY_IN_SOME_RELEASES}
    prompts = [group.prompt if as_messages else prompt_text(group.prompt, tokenizer) for group in groups]
    columns = {"prompt": prompts, "group": range(len(groups))} | ({"image": pictures} if pictures else {})
    dataset, replay = Dataset.from_dict(columns), _Replay(groups, tokenizer.tokenizer if pictures else tokenizer)
    trainer = GRPOTrainer(model, replay.reward, GRPOConfig(folder, **settings), dataset, processing_class=tokenizer)
    replay.follow(trainer)
    if not generate:
        model.generate = replay.generate
    return trainer


class _Replay:
    def __init__(self, groups: Sequence[Group], tokenizer: Any) -> None:
        self._groups = groups
        self._tokenizer = tokenizer
        self._rows: list[tuple[str | list[int], float]] = []
        self._ends: set[int] = set()

    def follow(self, trainer: Any) -> None:
        """Rows are known by their number: releases tokenize prompts differently, and two groups may have one prompt."""
        generate_and_score, ends = trainer._generate_and_score_completions, trainer.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

        def noting_rows(inputs: list[dict[str, Any]]) -> Any:
            self._rows = []
            for row, example in enumerate(inputs, start=trainer.accelerator.process_index * len(inputs)):
                group = self._groups[example["group"]]
                member = row % len(group.completions)
                self._rows.append((self._completion(group, member), group.rewards[member]))
            return generate_and_score(inputs)

        trainer._generate_and_score_completions = noting_rows

    def _completion(self, group: Group, member: int) -> str | list[int]:
        """The recorded tokens, if they are this tokenizer's for the text."""
        text, rows = group.completions[member], group.recorded.completion_ids if group.recorded else []
        if len(rows) == len(group.completions) and max(rows[member], default=0) < len(self._tokenizer):
            return rows[member] if completion_text(self._tokenizer, rows[member]) == text else text
        return text

    def generate(self, input_ids: Tensor, **ignored: Any) -> Tensor:
        tokenizer, texts = self._tokenizer, [each for each, _ in self._rows if isinstance(each, str)]
        tokenized = iter(tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else ())
        rows = [[*next(tokenized), tokenizer.eos_token_id] if isinstance(it, str) else it for it, _ in self._rows]
        width = max(map(len, rows))
        completions = [input_ids.new_tensor(self._as_one_turn(row, width)) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(completions, batch_first=True, padding_value=tokenizer.pad_token_id)
        return torch.cat([input_ids, padded], dim=1)

    def _as_one_turn(self, row: list[int], width: int) -> list[int]:
        """TRL takes a row to its first end token, or to the batch's width. A tool loop's has one in each turn."""
        if not self._ends.isdisjoint(row[:-1]):
            other = next((token for token in row if token not in self._ends), row[0])
            row = [*(other if token in self._ends else token for token in row[:-1]), row[-1]]
        has_ended = row and (row[-1] in self._ends or len(row) == width)
        return row if has_ended else [*row[:-1], self._tokenizer.eos_token_id]

    def reward(self, **ignored: Any) -> list[float]:
        return [reward for _, reward in self._rows]
