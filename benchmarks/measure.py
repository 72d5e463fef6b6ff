"""Clocks, memory meters and tables that the benchmarks share.

This imports `patcher`: a process that is to run stock TRL sets `PATCHER_DISABLE=1` before it imports the trainer.
"""

import os
import platform
import re
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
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


class Turn:
    """One process's place among several that run one at a time."""

    def __init__(self, barrier, place, count):
        self._barrier, self._place, self._count = barrier, place, count

    def _wait(self, turns):
        for _ in range(turns):
            self._barrier.wait()

    def __enter__(self):
        self._wait(self._place + 1)

    def give_way(self):
        """Returns once each of the others has had a turn. All must call it equally often."""
        self._wait(self._count)

    def __exit__(self, failure, *ignored):
        if not failure:
            self._wait(self._count - 1 - self._place)


def taking_turns(function, calls, environment=None):
    """`function(*call, turn)` for each call, in a process of its own. The machine's drift then falls on all alike."""
    context, count = get_context("spawn"), len(calls)
    with mock.patch.dict(os.environ, environment or {}), context.Manager() as manager:
        barrier = manager.Barrier(count)
        with ProcessPoolExecutor(count, context) as pool:
            futures = [pool.submit(function, *call, Turn(barrier, at, count)) for at, call in enumerate(calls)]
            if failed := [each for each in wait(futures, return_when=FIRST_EXCEPTION).done if each.exception()]:
                barrier.abort()
                failed[0].result()
            return [each.result() for each in futures]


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
