"""A selective checkpoint that keeps only attention's output, which is small and costly to compute again.

torch's own would see every operator of the layer, at a cost to the host, and allows only one backward pass.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from replacements._model.opaque import intercepted


def keeping_attention(layer: Callable[..., Any]) -> Callable[..., Any]:
    """For one checkpoint. The first call keeps what attention's kernels return, and the next is served that."""
    kernels = _Kernels()

    def attend(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with kernels:
            return function(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with intercepted(attend):
                return layer(*args, **kwargs)
        finally:
            kernels.is_first_call = False

    return run


class _Kernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_first_call = True
        self._outputs: defaultdict[Hashable, deque[Any]] = defaultdict(deque)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, function._schema
        if schema.is_mutable or not ("attention" in schema.name or "attn" in schema.name):
            return function(*args, **kwargs)
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        # Without a gradient a kernel may be told to leave out what its backward pass needs.
        outputs = self._outputs[function, repr(tree_map_only(Tensor, Tensor.size, given))]
        if outputs and not self.is_first_call:
            return outputs.popleft()
        result = function(*args, **kwargs)
        if self.is_first_call and not given.get("dropout_p"):  # Its draws must move the random stream again.
            outputs.append(tree_map_only(Tensor, torch.detach, result))
        return result
