"""The random streams of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


class RandomStreams:
    """Where they stand now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._python, self._numpy = device, random.getstate(), np.random.get_state()
        on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        self._torch = [torch.get_rng_state(), *on_device]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        for state in self._torch[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    def moved_in_torch(self) -> bool:
        return not all(map(torch.equal, self._torch, RandomStreams(self._device)._torch))

    def moved_elsewhere(self) -> bool:
        (_, key, position, *_), (_, old_key, old_position, *_) = np.random.get_state(), self._numpy
        return random.getstate() != self._python or position != old_position or not np.array_equal(key, old_key)

    def have_moved(self) -> bool:
        return self.moved_in_torch() or self.moved_elsewhere()


@contextmanager
def forked_random_streams(device: torch.device) -> Iterator[None]:
    streams = RandomStreams(device)
    try:
        yield
    finally:
        streams.restore()


def forked_torch_stream(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
