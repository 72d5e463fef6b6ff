"""Reads and writes a rollouts file: JSON Lines, one group a line.

Version 1 has texts and rewards. Version 2 adds what a run recorded, under a key that version 1's readers pass over.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIZE_LIMIT = 256 * 2**20
_LINE_END = re.compile(r"\r\n?|\n")
_LARGEST_REWARD = 1e18  # TRL squares rewards in float32.

_REQUIRED = ("prompt", "completions", "rewards")
_KEY, _VERSION = "grpo_patcher", 2
_COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "num_iterations")
RECORDED_SETTINGS: dict[str, type] = {
    **dict.fromkeys((*_COUNTS, "max_completion_length", "lora_r"), int),
    **dict.fromkeys(("gradient_checkpointing", "mask_truncated_completions", "bf16", "use_vllm"), bool),
    **dict.fromkeys(("beta", "lora_dropout"), float),
}
"""Those that decide what a run saves, by their names in TRL's config. Without LoRA the rank is 0."""

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Recorded:
    completion_ids: list[list[int]]
    """As they were sampled. Their text may be tokenized in another way."""
    settings: dict[str, Any]


@dataclass(frozen=True)
class Group:
    prompt: str | Messages
    completions: list[str]
    rewards: list[float]
    reference: str = ""
    """A worked answer, if the line has one as text."""
    recorded: Recorded | None = None


class RolloutsError(ValueError):
    """Its message names the file, the line and the cause."""


def read_rollouts(path: str | os.PathLike[str]) -> list[Group]:
    groups: list[Group] = []
    for number, line in enumerate(_LINE_END.split(_text(path)), start=1):
        line = line.strip().removeprefix("\ufeff")  # Files that were joined have a mark at each seam.
        if not line:
            continue
        try:
            groups.append(_group(_parse(line)))
            if (size := len(groups[-1].completions)) != (first := len(groups[0].completions)):
                raise ValueError(f"it has {size} completions, and the first group has {first}. TRL needs one size")
        except ValueError as error:
            raise RolloutsError(f"{path}, line {number}: {error}") from None
    if not groups:
        raise RolloutsError(f"{path} holds no rollouts")
    return groups


def completion_text(tokenizer: Any, ids: list[int]) -> str:
    """Without its end token, as the file has it."""
    has_ended = ids[-1:] == [tokenizer.eos_token_id]
    return str(tokenizer.decode(ids[: len(ids) - has_ended], clean_up_tokenization_spaces=False))


def why_not_writable(path: str) -> str | None:
    """An earlier recording may be replaced, and no other file."""
    target = Path(os.path.realpath(path))
    try:
        if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            return f"{target.parent} is not a folder that takes new files"
        if not target.exists():
            return None
        if not target.is_file():
            return "it is not a file"
        with target.open("rb") as file:
            is_ours = file.read(len(start := f'{{"{_KEY}":'.encode())) in (start, b"")
    except OSError as error:
        return error.strerror
    return None if is_ours else "it exists, and no run recorded it. Choose another name"


def write_rollouts(path: str, groups: list[Group], *, append: bool) -> None:
    """Whole or not at all, so that a run which is killed leaves a file that opens."""
    target = Path(os.path.realpath(path))
    content = bytearray(target.read_bytes() if append else b"")
    for group in groups:
        fields = {_KEY: {"version": _VERSION, **vars(group.recorded)}} if group.recorded else {}
        line = json.dumps(fields | {name: getattr(group, name) for name in _REQUIRED}, separators=(",", ":"))
        _group(_parse(line))  # Raises ValueError for what could not be read back, such as an infinite reward.
        if len(content) + len(line) < SIZE_LIMIT:
            content += f"{line}\n".encode()
    partial = target.with_name(f".{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is bounded too.
            too_large = os.fstat(file.fileno()).st_size > SIZE_LIMIT
            content = b"" if too_large else file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise RolloutsError(f"{path} cannot be read: {error.strerror}") from None
    if too_large or len(content) > SIZE_LIMIT:
        raise RolloutsError(f"{path} is over the limit of {SIZE_LIMIT // 2**20} MB. Keep its first lines only")
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode(encoding, "replace")))
        raise RolloutsError(f"{path}, line {number}: it is not Unicode text. Save the file as UTF-8") from None


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}). Each line holds one object") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _group(fields: Any) -> Group:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object. Each line holds one, with no brackets around them all")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"it has no {' and no '.join(map(json.dumps, missing))}")
    prompt, completions, rewards = fields["prompt"], fields["completions"], fields["rewards"]
    if not (prompt and (_is_text(prompt) or (isinstance(prompt, list) and all(map(_is_message, prompt))))):
        raise ValueError('"prompt" must be text, or a list of messages with a "role" and a "content", and not empty')
    if not (isinstance(completions, list) and all(map(_is_text, completions))):
        raise ValueError('"completions" must be a list of texts')
    if not isinstance(rewards, list):
        raise ValueError('"rewards" must be a list of numbers')
    for reward in rewards:
        if not (isinstance(reward, int | float) and abs(reward) <= _LARGEST_REWARD):
            raise ValueError(f"the reward {json.dumps(reward):.40} is not a number between -1e18 and 1e18")
    if len(completions) != len(rewards):
        raise ValueError(f"it has {len(completions)} completions and {len(rewards)} rewards")
    if len(completions) < 2:
        raise ValueError("a group needs at least 2 completions")
    reference = fields["reference"] if _is_text(fields.get("reference")) else ""
    recorded = _recorded(fields[_KEY], len(completions)) if isinstance(fields.get(_KEY), dict) else None
    return Group(prompt, completions, list(map(float, rewards)), reference, recorded)


def _recorded(fields: dict[str, Any], count: int) -> Recorded:
    if (version := fields.get("version")) != _VERSION:
        raise ValueError(f"it is of version {version!r:.20}, and this grpo-patcher reads up to {_VERSION}")
    rows, settings = fields.get("completion_ids"), fields.get("settings")
    if not (isinstance(rows, list) and len(rows) == count and all(map(_are_ids, rows))):
        raise ValueError('"completion_ids" must hold a list of token ids for each completion')
    if not isinstance(settings, dict):
        raise ValueError('"settings" must be an object')
    known = {name: settings[name] for name in RECORDED_SETTINGS if name in settings}
    for name, value in known.items():
        if type(value) not in (RECORDED_SETTINGS[name], int) or not (name in _COUNTS) <= value < 10**9:
            raise ValueError(f"the setting {name} cannot be {json.dumps(value):.40}")
    return Recorded(rows, known)


def _are_ids(row: Any) -> bool:
    return isinstance(row, list) and all(type(each) is int and 0 <= each < 2**31 for each in row)


def _is_text(value: Any) -> bool:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("a text holds half of a surrogate pair, which no tokenizer takes")
    return isinstance(value, str)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and _is_text(value.get("role"))):
        return False
    return _is_text(value.get("content")) or isinstance(value.get("content"), list) or "tool_calls" in value
