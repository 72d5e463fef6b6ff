"""Whether a batch's padding may move, or has to stay where TRL put it."""

import torch

from replacements._engines.agreement import agreed
from replacements._model import traits
from replacements._model.inspected import Inspected, once
from replacements._packing.attention import chosen_attention
from replacements._packing.probe import prove_padding
from replacements._step_aside import StepAside


def why_padding_stays(inspected: Inspected, width: int, device: torch.device) -> str | None:
    def check_traits() -> None:
        if reason := traits.depends_on_padding(inspected.modules, width):
            raise StepAside(reason)

    try:
        agreed(inspected.engine, check_traits)
        once(inspected.model, ("padding", chosen_attention(inspected.model)), lambda: prove_padding(inspected, device))
    except StepAside as failure:
        return str(failure)
    return None
