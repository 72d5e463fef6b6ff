"""Clocks, memory meters and tables that the benchmarks share."""

import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import torch

# Makes glibc hand freed blocks back, so that resident size follows live memory. It slows a run by a third,
# so time is measured in another process.
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "262144"}


def in_new_process(function, *args, environment=None):
    with mock.patch.dict(os.environ, environment or {}), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def now(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def best_seconds(run, device, repeats):
    times = []
    for _ in range(repeats):
        start = now(device)
        run()
        times.append(now(device) - start)
    return min(times)


class PeakMemory:
    """The most memory in use since this was made, above what was in use then."""

    def __init__(self, device):
        self.on_gpu = torch.device(device).type == "cuda"
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self.idle = self._peak()

    def _peak(self):
        if self.on_gpu:
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def megabytes(self):
        return (self._peak() - self.idle) / 2**20


def hardware(device):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kind = f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{kind}, {os.cpu_count()} cores, torch {torch.__version__}"


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
