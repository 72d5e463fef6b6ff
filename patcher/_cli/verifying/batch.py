"""The groups that a trial trains on."""

import math
import random
from typing import Any

from patcher._cli.verifying.job import SYNTHETIC_GROUP_SIZE, Job
from patcher._replay.rollouts import Group
from patcher._replay.trainer import prompt_text

_LONGEST_TEXT = 64


def groups_for(job: Job, tokenizer: Any, context_length: int | None) -> list[Group]:
    longest = min(_LONGEST_TEXT, context_length // 3) if context_length else _LONGEST_TEXT
    groups = job.recorded or _synthetic(job.group_count, tokenizer, longest)
    return [_shortened(group, tokenizer, job.share_of_text) for group in groups]


def with_fewer_completions(group: Group, count: int) -> Group:
    """The lowest and the highest reward stay, so that a group with a gradient keeps one."""
    lowest, *middle, highest = sorted(range(len(group.rewards)), key=group.rewards.__getitem__)
    kept = [lowest, highest, *middle][:count]
    return Group(group.prompt, [group.completions[n] for n in kept], [group.rewards[n] for n in kept])


def _synthetic(count: int, tokenizer: Any, longest: int) -> list[Group]:
    """Lengths differ, and the second group of every four has equal rewards, so that each feature has work."""
    rng = random.Random(0)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    common = ordinary[:2000]  # Rare tokens were barely trained, and are noisy in half precision.

    def text() -> str:
        length = rng.randint(math.ceil(longest / 4), longest)
        drawn = tokenizer.decode(rng.choices(common, k=length))
        return str(tokenizer.decode(tokenizer(drawn, add_special_tokens=False)["input_ids"][:length]))

    def group(number: int) -> Group:
        rewards = [0.0 if number % 4 == 1 else rng.random() for _ in range(SYNTHETIC_GROUP_SIZE)]
        return Group(text(), [text() for _ in rewards], rewards)

    return [group(number) for number in range(count)]


def _shortened(group: Group, tokenizer: Any, share: float) -> Group:
    prompt = prompt_text(group.prompt, tokenizer)
    completions = [text[: math.ceil(len(text) * share)] for text in group.completions]
    return Group(prompt[-math.ceil(len(prompt) * share) :], completions, group.rewards)
