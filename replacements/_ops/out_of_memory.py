"""Running out of memory says nothing about a model or a kernel, so no check may remember it as its verdict."""

import torch

_SIGNS = (
    *("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "MemoryAllocation", "bad_alloc"),
    "could not execute a primitive",  # These two are all that oneDNN says.
    "could not create a primitive",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator raises torch's own class for it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_unsupported = "primitive descriptor" in str(error)
    return not is_unsupported and any(sign in str(error) for sign in _SIGNS)
