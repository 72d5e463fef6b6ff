"""Gives fla's chunked kernels their rows in few sizes. Triton compiles and tunes them anew for each number of rows.

The filler rows are added at the kernel. That serves every layout, and a mixer's projections do no work for them.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from replacements._layouts.rows import map_arguments, map_tensors
from replacements._model.modules import Modules
from replacements._model.patch import Forward, ModelPatch
from replacements._model.sizes import needs_few_sizes, next_size
from replacements._model.swap import swapped

# What a mixer calls them: as a global of its file, or in older releases of transformers as its own attribute.
_NAMES = ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule", "chunk_kimi_delta_attention", "chunk_kda")
_HUB_FUNCTIONS = "_kernel_funcs"


def rows_in_few_sizes(modules: Modules, device: torch.device, usual_rows: int) -> ModelPatch:
    """`usual_rows` is the size that stock TRL repeats. It gets no filler."""
    if not is_in_use(modules, device):
        return ModelPatch()
    files = {sys.modules.get(kind.__module__) for kind in modules.classes} - {None}
    settings = []
    for name in _NAMES:
        owners = [each for each in (*files, *modules.having(name)) if callable(vars(each).get(name))]
        if filled := [(each, _with_filler_rows(vars(each)[name], usual_rows)) for each in owners]:
            settings.append(functools.partial(swapped, name, filled))
    return ModelPatch(tuple(settings))


def is_in_use(modules: Modules, device: torch.device) -> bool:
    """transformers takes the package whenever it can import it, and the Hub's kernel once that is put into a mixer."""
    if not needs_few_sizes(device):
        return False
    functions = (each for mixer in modules.having(_HUB_FUNCTIONS) for each in vars(mixer)[_HUB_FUNCTIONS].items())
    return "fla.ops" in sys.modules or any("chunk_" in name and "forward" in vars(it) for name, it in functions)


def _with_filler_rows(kernel: Forward, usual_rows: int) -> Forward:
    """A kernel keeps its rows apart, so rows of zeros that are cut off again change no value and no gradient."""

    def run(*args: Any, **kwargs: Any) -> Any:
        rows = len(next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)))
        if rows in (usual_rows, next_size(rows)):
            return kernel(*args, **kwargs)

        def filled(values: Tensor) -> Tensor:
            if values.ndim < 3 or len(values) != rows:  # A gate's parameters have an entry for each head.
                return values
            return torch.nn.functional.pad(values, (0, 0) * (values.ndim - 1) + (0, next_size(rows) - rows))

        args, kwargs = map_arguments(filled, args, kwargs)
        return map_tensors(lambda values: values[:rows], kernel(*args, **kwargs))

    return run
