"""A clock and a memory meter that know about devices."""

import math
import re
import time
from pathlib import Path

import torch

# Makes glibc hand freed blocks back, so that resident size follows live memory. It slows a run by a third,
# so time is measured in another process.
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "262144"}


def now(device: str | torch.device) -> float:
    if (kind := torch.device(device).type) != "cpu":
        getattr(torch, kind).synchronize()
    return time.perf_counter()


class PeakMemory:
    """The most memory in use since this was made, above what was in use then. NaN where the system keeps no peak."""

    def __init__(self, device: str | torch.device) -> None:
        self._device = torch.device(device)
        self._idle = self._peak() if self._reset() else math.nan

    def megabytes(self) -> float:
        # Linux's counters are approximate, so a peak can read a little below the start.
        return math.nan if math.isnan(self._idle) else max(self._peak() - self._idle, 0) / 2**20

    def _reset(self) -> bool:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            return True
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return False
        return self._device.type == "cpu"

    def _peak(self) -> float:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
