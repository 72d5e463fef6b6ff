"""Finds whether token types of 0 are as good as none. GPT-2 embeds them, and PaliGemma lets such tokens look ahead."""

import torch
from torch import Tensor

from replacements._model.inspected import Inspected
from replacements._probes.harness import plain_batch, probing
from replacements._probes.tolerance import BIAS, TOLERANCE, logit_errors
from replacements._step_aside import StepAside


def ignores_zeros(inspected: Inspected, names: tuple[str, ...], device: torch.device) -> bool:
    model = inspected.model

    def logits(types: tuple[str, ...]) -> Tensor:
        # Some models insist on token types only in training. Both calls draw the same dropout.
        with probing(model, device, "the probe of token types", keep_mode=True):
            inputs = plain_batch(model, device, 1, 8)
            zeros = {name: torch.zeros_like(inputs["input_ids"]) for name in types}
            result: Tensor = model(**inputs, **zeros, use_cache=False).logits[0]
            return result

    def probe() -> bool:
        try:
            without = logits(())
        except StepAside:
            return False
        # Equal shapes round alike in any precision.
        return bool(logit_errors(logits(names), without).max() <= BIAS * TOLERANCE[torch.float32].output)

    return inspected.findings.once(("token types", names), probe)
