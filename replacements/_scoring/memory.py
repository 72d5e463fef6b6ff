"""What the scorer needs to know of a device's memory."""

import functools

import torch


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # accelerate, and so TRL, requires it.

    return int(psutil.virtual_memory().available)


@functools.cache
def keep_freed_host_memory() -> None:
    """Spares a CPU run a tenth of its time, in page faults.

    glibc keeps up to twice the largest block freed so far, counting blocks under 32 MB. Our tensors are small, so
    it would hand each layer's temporaries back to the system, and fault them in again for the next. This block is
    never touched, and a `MALLOC_*` setting overrides its effect.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
