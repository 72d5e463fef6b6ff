"""What the training benchmark replays."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.families import FAMILIES
from patcher._replay.rollouts import Group, read_rollouts

# Each is one token after a space, in common vocabularies.
WORDS = "the of and to in is that for it as with on by at from this have or are be she he they each has more".split()  # noqa: SIM905


def synthetic(size, prompt_lengths, completion_lengths, tied_share, spread=0):
    """With `spread`, each group's completions are scaled by a log-normal factor with that sigma."""
    rng = random.Random(0)

    def text(lengths, factor=1):
        return "".join(" " + word for word in rng.choices(WORDS, k=round(factor * rng.randint(*lengths))))

    def group():
        rewards = [0.0] * size if rng.random() < tied_share else [rng.random() for _ in range(size)]
        factor = rng.lognormvariate(0, spread) if spread else 1
        return Group(
            text(prompt_lengths), [text(completion_lengths, factor) for _ in rewards], rewards, text((60, 140))
        )

    return [group() for _ in range(128)]


def _recorded_or_alike(rollouts):
    return read_rollouts(rollouts) if rollouts else synthetic(4, (30, 100), (40, 190), tied_share=0.46)


def _with_worked_examples(rollouts):
    return _after_the_last_four(_recorded_or_alike(rollouts))


def _after_the_last_four(groups):
    solved = [(group.prompt, group.reference or group.completions[0]) for group in groups[-4:]]
    return [replace(group, prompt=_after_examples(solved, group.prompt)) for group in groups[:-4] or groups]


def _after_examples(solved, prompt):
    if all(isinstance(each, str) for each in (prompt, *(question for question, _ in solved))):
        return "".join(f"{question}{answer}\n\n" for question, answer in solved) + prompt

    def turns(each, *, system):
        messages = [{"role": "user", "content": each}] if isinstance(each, str) else each
        return [message for message in messages if (message["role"] == "system") == system]

    conversation = turns(prompt, system=True)
    for question, answer in solved:
        conversation += [*turns(question, system=False), {"role": "assistant", "content": answer}]
    return conversation + turns(prompt, system=False)


@dataclass(frozen=True)
class Workload:
    groups: Callable
    """From the `--rollouts` path, or None, to a list of groups."""
    batch_size: int
    accumulation: int
    steps: int
    generated_tokens: int = 0
    """If set, the model really generates up to this many, and only the rewards are replayed."""
    launch_bound: bool = False
    """It runs on a model so narrow that the host's time is all that a call costs, whatever `--model` is."""
    family: str | None = None
    """One of FAMILIES, in place of `--model`."""
    tower: str | None = None
    """If set, SmolVLM sees one picture in each prompt. Its vision tower has `adapters`, or is `frozen`."""
    trl_defaults: bool = False
    """All weights train with AdamW, under bfloat16 autocast. The other workloads have LoRA and plain SGD."""
    lora_dropout: float | None = 0.0
    """None: all weights train."""
    turns: int = 1
    """With more, each completion but the last calls a tool."""
    qwen3: tuple | None = None
    """A random Qwen3's layers, hidden size, MLP size, heads and head size, in place of `--model`."""
    autocast: bool = False
    """To bfloat16, whatever the weights' dtype."""
    beta: float = 0.0
    four_bits: bool = False
    """The model is quantized to NF4 with bitsandbytes."""


def _long_prompts(rollouts):
    return synthetic(8, (1000, 1000), (63, 191), tied_share=0)  # The end token is added later.


def _nothing_to_save(rollouts):
    return synthetic(4, (4, 4), (383, 383), tied_share=0)


def _short_rows(tied_share, rollouts):
    return synthetic(8, (7, 11), (5, 13), tied_share)


def _launch_bound(batch_size, accumulation, tied_share=0):
    return Workload(functools.partial(_short_rows, tied_share), batch_size, accumulation, steps=20, launch_bound=True)


def _one_length(prompt, completion, rollouts, size=2):
    return synthetic(size, (prompt, prompt), (completion - 1, completion - 1), tied_share=0)


def _groups_of_eight(rollouts):
    return synthetic(8, (400, 400), (31, 95), tied_share=0)


def _fresh_prompts(rollouts):
    return synthetic(8, (20, 200), (1, 1), tied_share=0)


def _as_chat(group):
    is_text = isinstance(group.prompt, str)
    return replace(group, prompt=[{"role": "user", "content": group.prompt}]) if is_text else group


def _questions(rollouts):
    return [_as_chat(group) for group in synthetic(4, (10, 30), (15, 47), tied_share=0)]


def _chats(size, rollouts):
    """No group has equal rewards, so every row trains."""
    rewards = [float(number) for number in range(size)]
    return [
        replace(_as_chat(group), completions=[""] * size, rewards=rewards) for group in _recorded_or_alike(rollouts)
    ]


def _chats_with_worked_examples(rollouts):
    groups = [_as_chat(group) for group in _recorded_or_alike(rollouts)]
    return _after_the_last_four(groups)


WORKLOADS = {
    "rollouts": Workload(_recorded_or_alike, batch_size=8, accumulation=2, steps=4),
    "few-shot": Workload(_with_worked_examples, batch_size=4, accumulation=2, steps=4),
    "long-prompts": Workload(_long_prompts, batch_size=1, accumulation=8, steps=1),
    "nothing-to-save": Workload(_nothing_to_save, batch_size=4, accumulation=2, steps=1),
    "launch-1x8": _launch_bound(1, 8),
    "launch-2x8": _launch_bound(2, 8, tied_share=0.46),
    "launch-8x2": _launch_bound(8, 2),
    "launch-32x1": _launch_bound(32, 1),
}
OTHER_MODELS = {
    **{name: Workload(_groups_of_eight, batch_size=2, accumulation=4, steps=4, family=name) for name in FAMILIES},
    **{f"launch-{name}": replace(_launch_bound(1, 8), steps=8, family=name) for name in FAMILIES},
    "launch-convolution-32x1": replace(_launch_bound(32, 1), family="convolution"),
    "pictures": Workload(_questions, batch_size=4, accumulation=1, steps=2, tower="adapters"),
    "pictures-frozen-tower": Workload(_questions, batch_size=4, accumulation=1, steps=2, tower="frozen"),
}
WHOLE_STEPS = {
    "defaults": Workload(functools.partial(_chats, 8), 8, 1, steps=3, generated_tokens=192, trl_defaults=True),
    "worked-examples": Workload(_chats_with_worked_examples, 8, accumulation=2, steps=3, generated_tokens=160),
    "one-picture": Workload(_questions, 4, accumulation=1, steps=2, generated_tokens=16, tower="frozen"),
    "tool-loop": Workload(functools.partial(_chats, 4), 8, accumulation=1, steps=1, generated_tokens=48, turns=4),
    "launch-step-1x8": replace(_launch_bound(1, 8), steps=8, generated_tokens=32),
    "launch-step-32x1": replace(_launch_bound(32, 1), steps=8, generated_tokens=32),
}
_DECODING = replace(_launch_bound(8, 1), generated_tokens=256)
DECODING = {
    "lora": _DECODING,
    "all-weights": replace(_DECODING, lora_dropout=None),
    "lora-dropout": replace(_DECODING, lora_dropout=0.05),
    "hybrid": replace(_DECODING, family="delta-rule"),
    # On `--model`. Rows are dropped, and each step's prompts bring new shapes.
    "64-rows": Workload(_fresh_prompts, batch_size=8, accumulation=8, steps=7, generated_tokens=128),
}
_LONG_ROWS = Workload(functools.partial(_one_length, 10, 500, size=4), 4, 1, steps=7, qwen3=(6, 512, 1536, 8, 64))
LAYERS = {
    "long-rows": _LONG_ROWS,
    "long-rows-autocast": replace(_LONG_ROWS, autocast=True),
    "launch-32x1": WORKLOADS["launch-32x1"],
    "launch-1x8": WORKLOADS["launch-1x8"],
    "6000-tokens": Workload(functools.partial(_one_length, 10, 5990), 1, 2, steps=7, qwen3=(4, 256, 1024, 4, 64)),
    "tiny-2000-tokens": Workload(functools.partial(_one_length, 10, 1990), 1, 4, steps=7, qwen3=(2, 32, 64, 4, 8)),
}


def _of_spread(spread, tied_share, beta=0.0):
    groups = functools.partial(_spread_groups, spread, tied_share)
    return Workload(groups, batch_size=2, accumulation=4, steps=20, qwen3=(4, 256, 768, 4, 64), beta=beta)


def _spread_groups(spread, tied_share, rollouts):
    return synthetic(8, (20, 40), (120, 360) if spread else (240, 240), tied_share, spread)


RANKS = {
    "uneven-tied": _of_spread(0.6, tied_share=0.4),
    "uneven-kl": _of_spread(0.6, tied_share=0, beta=0.04),
    "even-kl": _of_spread(0, tied_share=0, beta=0.04),
    "launch-2x8": WORKLOADS["launch-2x8"],
}
SET_UPS = {
    "generate-launch": replace(_DECODING, steps=7),
    "generate-smollm2": Workload(functools.partial(_chats, 8), 2, accumulation=4, steps=3, generated_tokens=96),
    "long-completions": replace(LAYERS["6000-tokens"], steps=4),
    "qlora-launch": replace(_DECODING, steps=7, four_bits=True),
    "qlora-smollm2": Workload(_recorded_or_alike, batch_size=2, accumulation=4, steps=5, four_bits=True),
    "two-ranks": RANKS["uneven-tied"],
}
BY_NAME = WORKLOADS | OTHER_MODELS | WHOLE_STEPS | DECODING | LAYERS | RANKS | SET_UPS

# A padded GSM8K row has about 250 tokens. A quarter of each row here is its prompt.
CONTEXTS = {
    length: Workload(functools.partial(_one_length, length // 4, length - length // 4), 2, accumulation=1, steps=1)
    for length in (250, 500, 1000, 2500)
}
LONG_COMPLETIONS = Workload(functools.partial(_one_length, 100, 3000), batch_size=1, accumulation=1, steps=1)
WARM_UP = Workload(functools.partial(_one_length, 20, 100), batch_size=1, accumulation=1, steps=1)
