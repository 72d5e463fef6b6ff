"""Keeps the number of rows to few sizes, for kernels that are compiled or recorded for each."""

import torch


def needs_few_sizes(device: torch.device) -> bool:
    """On an accelerator fla's Triton kernels are compiled anew for each number of rows."""
    return device.type != "cpu"


def next_size(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
