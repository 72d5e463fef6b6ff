"""How much memory a device has left."""

import functools
from contextlib import suppress
from pathlib import Path

import torch

from replacements._step_aside import StepAside

_CGROUP = Path("/sys/fs/cgroup")


def free_and_total(device: torch.device, processes: int) -> tuple[int, int]:
    """In bytes. `processes` share the host's memory, and each has an accelerator of its own."""
    if device.type == "cpu":
        return _of_host(processes)
    backend = torch.get_device_module(device)
    if device.type == "mps":  # It shares the host's memory, and may take only a part of it.
        total, used = backend.recommended_max_memory(), backend.current_allocated_memory()
        cached = backend.driver_allocated_memory() - used
        return min(total - used, _of_host(processes)[0] + cached), total
    if hasattr(backend, "mem_get_info"):
        with suppress(RuntimeError):  # Some of Intel's GPUs cannot tell.
            free, total = backend.mem_get_info(device)
            return free + backend.memory_reserved(device) - backend.memory_allocated(device), total
    if not (hasattr(backend, "get_device_properties") and hasattr(backend, "memory_allocated")):
        raise StepAside(f"torch does not tell how much memory {device} has left. Set PATCHER_MAX_TOKENS")
    total = backend.get_device_properties(device).total_memory
    return total - backend.memory_allocated(device), total


def _of_host(processes: int) -> tuple[int, int]:
    import psutil  # accelerate, and so TRL, requires it.

    host = psutil.virtual_memory()
    free = host.available
    limit = _CGROUP / "memory.max"
    if limit.exists() and (allowed := limit.read_text().strip()).isdigit():  # A container is killed at its limit.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int(allowed) - int(used))
    return free // processes, host.total // processes


@functools.cache
def keep_freed_host_memory() -> None:
    """Spares a CPU run a tenth of its time, in page faults.

    glibc keeps up to twice the largest block freed so far, counting blocks under 32 MB. Our tensors are small, so
    it would hand each layer's temporaries back to the system, and fault them in again for the next. This block is
    never touched, and a `MALLOC_*` setting overrides its effect.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
