"""Two runs draw other noise, so they are compared without its effect. Features and speed follow its presence."""

import re
from typing import Any

from torch import nn

VANISHING = 1e-60
"""A rate that is not zero, so that all which it sets off runs, and that is too small to drop or move a value."""
_A_RATE = re.compile("dropout|pdrop|layerdrop|jitter")


def make_harmless(model: nn.Module) -> bool:
    """Whether any had to be switched off altogether.

    An adapter's dropout stays, at a vanishing rate. CUDA's kernel then still drops one value in 30 million, which only
    an adapter's input can bear. Any other rate may sit in a module, in an attribute, or in the config.
    """
    rates: list[tuple[Any, str]] = []
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            if _is_an_adapters(path):
                module.p = VANISHING
            else:
                rates.append((module, "p"))
        for owner in (module, vars(module).get("config")):
            settings = getattr(owner, "__dict__", {}).items()
            rates += [(owner, name) for name, it in settings if isinstance(it, float) and it and _A_RATE.search(name)]
    for owner, name in rates:
        setattr(owner, name, 0.0)
    return bool(rates)


def adapters_dropout(model: nn.Module) -> bool:
    dropouts = (each for path, each in model.named_modules() if _is_an_adapters(path))
    return any(isinstance(each, nn.Dropout) and each.p > 0 for each in dropouts)


def _is_an_adapters(path: str) -> bool:
    """peft keeps them by the adapter's name, as in `q_proj.lora_dropout.default`."""
    return path.rpartition(".")[0].endswith("_dropout")
