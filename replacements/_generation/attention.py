"""One token's attention over the static cache, in place of transformers' `sdpa` or flash function.

Given a mask, those copy the cache for each query head or gather its attended tokens, in every layer and step.
"""

from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from replacements._model.origin import package_of
from replacements._model.swap import swapped
from replacements._step_aside import StepAside, require

# Flash kernels apply these, and we do not.
_FLASH_ONLY = ("softcap", "s_aux")


def require_known(name: str) -> None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if name != "eager":
        is_known = name == "sdpa" or ("flash" in name and "paged" not in name)
        is_known = is_known and package_of(ALL_ATTENTION_FUNCTIONS[name]) == "transformers"
        require(is_known, f"the attention {name} takes no mask of ours. Use sdpa")


def over_static_cache(name: str, modules: Container[nn.Module]) -> AbstractContextManager[None]:
    """A model's own eager function stays. So does any other model's: the table is the whole process's."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    if name == "eager":
        return nullcontext()
    theirs, unsupported = functions[name], () if name == "sdpa" else _FLASH_ONLY

    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if module not in modules:
            return theirs(module, *args, **kwargs)
        for argument in unsupported:
            require(kwargs.get(argument) is None, f"flash attention is given {argument}")
        return _grouped(module, *args, **kwargs)

    return swapped("_local_mapping", [(functions, functions._local_mapping | {name: attend})])


def _grouped(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The query heads of a key head stand where tokens would: [rows, key heads, queries of each, head size]."""
    rows, heads, tokens, size = query.shape
    if tokens != 1 or position_bias is not None:
        raise StepAside("the model's attention is not that of one token over its cache")
    key_heads = key.size(1)
    if attention_mask is not None and attention_mask.size(1) > 1:
        attention_mask = attention_mask.reshape(rows, key_heads, heads // key_heads, -1)
    grouped = query.reshape(rows, key_heads, heads // key_heads, size)
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, attention_mask, dropout, scale=scaling)
    return output.reshape(rows, 1, heads, -1), None
