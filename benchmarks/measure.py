"""Clocks, memory meters and tables that the benchmarks share.

This imports `patcher`: a process that is to run stock TRL sets `PATCHER_DISABLE=1` before it imports the trainer.
"""

import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import torch

from patcher._replay.meter import FOR_MEMORY as FOR_MEMORY
from patcher._replay.meter import PeakMemory as PeakMemory
from patcher._replay.meter import now


def in_new_process(function, *args, environment=None):
    with mock.patch.dict(os.environ, environment or {}), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def best_seconds(run, device, repeats):
    times = []
    for _ in range(repeats):
        start = now(device)
        run()
        times.append(now(device) - start)
    return min(times)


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
