"""Reads a `--rollouts` file: JSON Lines, one group a line."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

SIZE_LIMIT = 256 * 2**20
_LINE_END = re.compile(r"\r\n?|\n")
_LARGEST_REWARD = 1e18  # TRL squares rewards in float32.

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Group:
    prompt: str | Messages
    completions: list[str]
    rewards: list[float]
    reference: str = ""
    """A worked answer, if the line has one as text."""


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
    if missing := [name for name in ("prompt", "completions", "rewards") if name not in fields]:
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
    return Group(prompt, completions, list(map(float, rewards)), reference)


def _is_text(value: Any) -> bool:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("a text holds half of a surrogate pair, which no tokenizer takes")
    return isinstance(value, str)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and _is_text(value.get("role"))):
        return False
    return _is_text(value.get("content")) or isinstance(value.get("content"), list) or "tool_calls" in value
