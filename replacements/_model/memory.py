"""How much memory a device has left, and how it says that it has none."""

import functools
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_and_total(device: torch.device, processes: int) -> tuple[int, int]:
    """In bytes. `processes` share the host's memory, and each has an accelerator of its own."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        free, total = backend.mem_get_info(device)
        return free + backend.memory_reserved(device) - backend.memory_allocated(device), total
    import psutil  # accelerate, and so TRL, requires it.

    host = psutil.virtual_memory()
    free = host.available
    limit = _CGROUP / "memory.max"
    if limit.exists() and (allowed := limit.read_text().strip()).isdigit():  # A container is killed at its limit.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int(allowed) - int(used))
    return free // processes, host.total // processes


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator raises torch's own class for it."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@functools.cache
def keep_freed_host_memory() -> None:
    """Spares a CPU run a tenth of its time, in page faults.

    glibc keeps up to twice the largest block freed so far, counting blocks under 32 MB. Our tensors are small, so
    it would hand each layer's temporaries back to the system, and fault them in again for the next. This block is
    never touched, and a `MALLOC_*` setting overrides its effect.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
