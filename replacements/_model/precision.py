"""The coarsest floating-point format that a model computes in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from replacements._model.modules import Modules

_FINEST_FIRST = (torch.float32, torch.float16, torch.bfloat16)


def autocast_on(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def precision_of(modules: Modules, activations: Tensor) -> torch.dtype:
    """Call it from inside the model's forward pass, with a tensor from there."""
    kind, dtypes = activations.device.type, {torch.float32, activations.dtype}
    for module in modules.all:
        own = {each.dtype for each in module._parameters.values() if each is not None}
        dtypes |= own
        # A quantized layer casts to a dtype of its own, whatever comes in. One that names none rounds its inputs too.
        if isinstance(compute_dtype := vars(module).get("compute_dtype"), torch.dtype):
            dtypes.add(compute_dtype)
        elif any(each.itemsize == 1 for each in own) or "qweight" in module._buffers:
            dtypes.add(torch.bfloat16)
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    if kind != "cpu" and _float32_is_reduced():
        dtypes.add(torch.float16)  # TF32 has as many digits.
    return max(dtypes.intersection(_FINEST_FIRST), key=_FINEST_FIRST.index)


@contextmanager
def noting_precision(model: Any, modules: Modules) -> Iterator[Callable[[], torch.dtype]]:
    """Gives a function that tells the precision of a call that was made in here."""
    found: list[torch.dtype] = []

    def note(module: nn.Module, arguments: Any, embeddings: Tensor) -> None:
        found[:] = found or [precision_of(modules, embeddings)]  # Only in here is the engine's autocast on.

    with model.get_input_embeddings().register_forward_hook(note):
        yield lambda: found[0] if found else precision_of(modules, torch.empty(0))


def _float32_is_reduced() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
