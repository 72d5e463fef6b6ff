"""How many whole rows of logits to copy at a time."""

import torch

from patcher import _flags

# A CPU's chunk stays in its cache. An accelerator's is large enough to hide the launches.
_CPU_CHUNK_MB = 1
_ACCELERATOR_CHUNK_MB = 32


def row_chunks(count: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Each holds at least one row."""
    megabytes = _flags.current().chunk_mb or (_CPU_CHUNK_MB if device.type == "cpu" else _ACCELERATOR_CHUNK_MB)
    step = max(1, int(megabytes * 2**20) // (torch.float32.itemsize * vocabulary))
    return [slice(start, start + step) for start in range(0, count, step)]
