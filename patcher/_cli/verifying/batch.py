"""The groups that a trial trains on, and their pictures."""

import math
import random
from dataclasses import replace
from typing import Any

from patcher._cli.verifying.job import Job
from patcher._replay.rollouts import Group, Messages
from patcher._replay.trainer import prompt_text

_LONGEST_TEXT = 64
# Made-up completions are nearly as long as they may be. Padding that the run may not have would flatter us.
_SHORTEST_SHARE_OF_LIMIT = 0.9
_SIDES = (168, 224, 280)
_Lengths = tuple[int, int]


def groups_for(job: Job, tokenizer: Any, context_length: int | None, *, with_pictures: bool) -> list[Group]:
    """Prompts are text. Beside a picture they are messages, into which TRL puts it."""
    longest = min(_LONGEST_TEXT, context_length // 3) if context_length else _LONGEST_TEXT
    prompts = completions = (math.ceil(longest / 4), longest)
    if (limit := job.settings.get("max_completion_length")) and not job.generate:
        limit = min(limit, context_length - longest - 1) if context_length else limit
        completions = (math.floor(_SHORTEST_SHARE_OF_LIMIT * limit), limit - 1)  # The end token is added.
    # A processor's markers for pictures are added tokens, and not always special ones.
    reserved = {*tokenizer.all_special_ids, *(tokenizer.get_added_vocab().values() if with_pictures else ())}
    groups, share = [], job.share_of_text
    for group in job.recorded or _synthetic(job, tokenizer, prompts, completions, reserved):
        prompt: str | Messages
        if with_pictures:
            prompt = [{"role": role, "content": _end_of(text, share)} for role, text in _turns(group.prompt)]
        else:
            template_options = job.settings.get("chat_template_kwargs") or {}
            prompt = _end_of(prompt_text(group.prompt, tokenizer, **template_options), share)
        texts = [text[: math.ceil(len(text) * share)] for text in group.completions]
        groups.append(replace(group, prompt=prompt, completions=texts))
    return groups


def picture_for(group: Group) -> Any:
    """Blurred patches of colour. Trials know a row by its tokens, so equal prompts must have equal pictures."""
    from PIL import Image

    rng = random.Random(str(group.prompt))
    patches = Image.frombytes("RGB", (6, 6), rng.randbytes(6 * 6 * 3))
    return patches.resize((rng.choice(_SIDES), rng.choice(_SIDES)))


def with_fewer_completions(group: Group, count: int) -> Group:
    """The lowest and the highest reward stay, so that a group with a gradient keeps one."""
    lowest, *middle, highest = sorted(range(len(group.rewards)), key=group.rewards.__getitem__)
    kept = [lowest, highest, *middle][:count]
    return Group(group.prompt, [group.completions[n] for n in kept], [group.rewards[n] for n in kept])


def _synthetic(job: Job, tokenizer: Any, prompts: _Lengths, completions: _Lengths, reserved: set[int]) -> list[Group]:
    """Lengths differ, and the second group of every four has equal rewards, so that each feature has work."""
    rng = random.Random(0)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - reserved)
    common = ordinary[:2000]  # Rare tokens were barely trained, and are noisy in half precision.

    def text(lengths: _Lengths) -> str:
        length = rng.randint(*lengths)
        drawn = tokenizer.decode(rng.choices(common, k=length))
        return str(tokenizer.decode(tokenizer(drawn, add_special_tokens=False)["input_ids"][:length]))

    def group(number: int) -> Group:
        rewards = [0.0 if number % 4 == 1 else rng.random() for _ in range(job.group_size)]
        return Group(text(prompts), [text(completions) for _ in rewards], rewards)

    return [group(number) for _ in range(job.batches) for number in range(job.group_count)]


def _end_of(text: str, share: float) -> str:
    return text[-math.ceil(len(text) * share) :]


def _turns(prompt: str | Messages) -> list[tuple[str, str]]:
    """Each message's role and text. The pictures that recorded messages name are not at hand."""
    turns = []
    for message in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
        turns.append((message["role"], str(content)))
    return turns
