"""Tells a step's generation from its update."""

from dataclasses import dataclass, field

import torch
from torch import nn

from benchmarks import measure
from benchmarks.tokens import watching_tokens


@dataclass
class Generation:
    seconds: float = 0
    completions: list = field(default_factory=list)
    sampled: int = 0
    """Tokens, without a tool's."""
    prefilled: int = 0
    encodings: int = 0
    """The pictures that a vision tower took in, in the update too."""

    def clear(self):
        vars(self).update(vars(Generation()))


def watching_generation(trainer):
    """The result fills as the trainer trains."""
    seen, generate, device = Generation(), trainer._generate, trainer.accelerator.device

    def note_prefill(embedding, ids):
        seen.prefilled += ids.numel() * (ids.size(1) > 1)

    def timed(*args, **kwargs):
        start = measure.now(device)
        with watching_tokens(trainer.model, note_prefill):
            _, completions, tool_masks, *_ = result = generate(*args, **kwargs)
        seen.seconds += measure.now(device) - start
        seen.completions += completions
        seen.sampled += sum(map(sum, tool_masks)) if tool_masks else sum(map(len, completions))
        return result

    def encode(pixels, weight, *settings):
        seen.encodings += len(pixels) * (weight is patches.weight)
        return torch.conv2d(pixels, weight, *settings)

    trainer._generate = timed
    if patches := next((each for each in trainer.model.modules() if isinstance(each, nn.Conv2d)), None):
        nn.functional.conv2d = encode  # A hook, or another `forward`, would make the features step aside.
    return seen
