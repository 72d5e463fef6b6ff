"""What the training benchmark replays."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Each is one token after a space, in common vocabularies.
WORDS = "the of and to in is that for it as with on by at from this have or are be she he they each has more".split()  # noqa: SIM905


@dataclass(frozen=True)
class Group:
    prompt: str
    completions: list
    rewards: list
    reference: str = ""


def read_rollouts(path):
    """JSON Lines with `prompt`, `completions`, `rewards` and, for worked examples, `reference`."""
    groups = []
    for number, line in enumerate(Path(path).read_text(encoding="utf-8-sig").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            group = Group(fields["prompt"], fields["completions"], fields["rewards"], fields.get("reference", ""))
            if not all(isinstance(text, str) for text in (group.prompt, *group.completions)):
                raise ValueError("the prompt and the completions must be text")
            expected = len((groups[0] if groups else group).completions)
            if not len(group.completions) == len([float(reward) for reward in group.rewards]) == expected >= 2:
                raise ValueError("every line needs the same number of completions and rewards, at least 2")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}, line {number}: {type(error).__name__}: {error}") from error
        groups.append(group)
    if not groups:
        raise ValueError(f"{path} holds no rollouts")
    return groups


def synthetic(size, prompt_lengths, completion_lengths, tied_share):
    rng = random.Random(0)

    def text(lengths):
        return "".join(" " + word for word in rng.choices(WORDS, k=rng.randint(*lengths)))

    def group():
        rewards = [0.0] * size if rng.random() < tied_share else [rng.random() for _ in range(size)]
        return Group(text(prompt_lengths), [text(completion_lengths) for _ in rewards], rewards, text((60, 140)))

    return [group() for _ in range(128)]


def _recorded_or_alike(rollouts):
    return read_rollouts(rollouts) if rollouts else synthetic(4, (30, 100), (40, 190), tied_share=0.46)


def _with_worked_examples(rollouts):
    groups = _recorded_or_alike(rollouts)
    examples = "".join(f"{group.prompt}{group.reference or group.completions[0]}\n\n" for group in groups[-4:])
    return [Group(examples + group.prompt, group.completions, group.rewards) for group in groups[:-4] or groups]


@dataclass(frozen=True)
class Workload:
    groups: Callable
    """From the `--rollouts` path, or None, to a list of groups."""
    batch_size: int
    accumulation: int
    steps: int
    generated_tokens: int = 0
    """If set, the model really generates up to this many, and only the rewards are replayed."""


def _long_prompts(rollouts):
    return synthetic(8, (1000, 1000), (63, 191), tied_share=0)  # The end token is added later.


def _nothing_to_save(rollouts):
    return synthetic(4, (4, 4), (383, 383), tied_share=0)


WORKLOADS = {
    "rollouts": Workload(_recorded_or_alike, batch_size=8, accumulation=2, steps=4),
    "few-shot": Workload(_with_worked_examples, batch_size=4, accumulation=2, steps=4),
    "long-prompts": Workload(_long_prompts, batch_size=1, accumulation=8, steps=1),
    "nothing-to-save": Workload(_nothing_to_save, batch_size=4, accumulation=2, steps=1),
    "with-generation": Workload(_recorded_or_alike, batch_size=8, accumulation=2, steps=1, generated_tokens=128),
}
