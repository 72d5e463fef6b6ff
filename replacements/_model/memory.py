"""How much memory a device has left."""

import functools
from contextlib import suppress
from pathlib import Path

import torch

from replacements._step_aside import StepAside

_CGROUP = Path("/sys/fs/cgroup")


def free_memory(device: torch.device, processes: int = 1) -> int:
    """In bytes. `processes` share the host's memory, and each has an accelerator of its own."""
    if device.type == "cpu":
        return _of_host(processes)
    backend = torch.get_device_module(device)
    if device.type == "mps":  # It shares the host's memory, and may take only a part of it.
        total, used = backend.recommended_max_memory(), backend.current_allocated_memory()
        cached = int(backend.driver_allocated_memory() - used)
        return min(int(total - used), _of_host(processes) + cached)
    if hasattr(backend, "mem_get_info"):
        with suppress(RuntimeError):  # Some of Intel's GPUs cannot tell.
            free, total = backend.mem_get_info(device)
            # `set_per_process_memory_fraction` caps what the allocator may hold.
            share = getattr(backend, "get_per_process_memory_fraction", lambda device: 1)(device)
            usable = min(free + backend.memory_reserved(device), int(share * total))
            return int(usable - backend.memory_allocated(device))
    if not (hasattr(backend, "get_device_properties") and hasattr(backend, "memory_allocated")):
        raise StepAside(f"torch does not tell how much memory {device} has left. Set PATCHER_MAX_TOKENS")
    total = backend.get_device_properties(device).total_memory
    return int(total - backend.memory_allocated(device))


def _of_host(processes: int) -> int:
    import psutil  # accelerate, and so TRL, requires it.

    free: int = psutil.virtual_memory().available
    limit = _CGROUP / "memory.max"
    if limit.exists() and (allowed := limit.read_text().strip()).isdigit():  # A container is killed at its limit.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int(allowed) - int(used))
    free //= processes
    process = psutil.Process()
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:  # `ulimit -v`
        free = min(free, address_space - process.memory_info().vms)
    return free


@functools.cache
def keep_freed_host_memory() -> None:
    """Spares a CPU run a tenth of its time, in page faults.

    glibc keeps up to twice the largest block freed so far, counting blocks under 32 MB. Our tensors are small, so
    it would hand each layer's temporaries back to the system, and fault them in again for the next. This block is
    never touched, and a `MALLOC_*` setting overrides its effect.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
