"""Running out of memory says nothing about a model or a kernel, so no check may remember it as its verdict."""

import torch

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "MemoryAllocation")


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator raises torch's own class for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _SIGNS)
