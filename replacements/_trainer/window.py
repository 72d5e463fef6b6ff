"""Follows `Trainer.train` through each accumulation window: the micro-steps of one optimizer step."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from replacements._packing.rows import Tokens
from replacements._packing.shelf import Shelf, Upcoming
from replacements._reporting import savings
from replacements._reporting.startup_line import announce


class MicroBatch(NamedTuple):
    inputs: dict[str, Any]
    prompts: list[Tokens]


class Window:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.remaining = 0
        """Micro-steps left, the running one included."""
        self.planned: dict[int, MicroBatch] = {}
        """The micro-batches to come, by their place in TRL's buffer."""
        self.planned_from: object = None
        self.shelf = Shelf()
        self.in_micro_step = False

    def upcoming(self) -> Upcoming:
        if self.trainer.accelerator.sync_gradients:
            return []
        return [set(batch.prompts) for batch in self.planned.values()]

    def reduces_gradients(self) -> bool:
        """Whether this micro-step's backward pass talks to other processes."""
        accelerator = self.trainer.accelerator
        every_step = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        return bool(self.trainer.model_wrapped is not self.trainer.model and (accelerator.sync_gradients or every_step))

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        self.in_micro_step = True
        try:
            if self.reduces_gradients():
                self.shelf.settle()  # Afterwards would be too late for the all-reduce.
            yield
            self.shelf.settle(keep_for=next(iter(self.upcoming()), ()))
        except BaseException:
            self.clear()
            raise
        finally:
            self.in_micro_step = False
            self.remaining -= 1

    def clear(self) -> None:
        self.shelf.discard()
        self.planned = {}


_current: ContextVar[Window | None] = ContextVar("window", default=None)


def running_window(trainer: Any) -> Window | None:
    """The window, if `trainer` is inside a micro-step of its own `train`."""
    window = _window_of(trainer)
    return window if window is not None and window.in_micro_step else None


def _window_of(trainer: Any) -> Window | None:
    window = _current.get()
    return window if window is not None and window.trainer is trainer else None


def track(trainer_class: type) -> None:
    """These methods are mostly inherited from transformers, so they are wrapped here and not rewritten."""
    for name, around in (("train", _train), ("get_batch_samples", _begin), ("training_step", _step)):
        wrap(trainer_class, name, around)


def wrap(trainer_class: Any, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """The method becomes `around(trainer, the call that it would have made)`."""
    own = vars(trainer_class).get(name)

    @functools.wraps(getattr(trainer_class, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = own.__get__(self) if own else getattr(super(trainer_class, self), name)
        return around(self, lambda: inner(*args, **kwargs))

    setattr(trainer_class, name, method)


def _train(trainer: Any, call: Callable[[], Any]) -> Any:
    window = Window(trainer)
    token = _current.set(window)
    try:
        return call()
    finally:
        window.clear()
        _current.reset(token)


def _begin(trainer: Any, call: Callable[[], Any]) -> Any:
    """The trainer fetches one window's batches at a time, so this is its true length, at an epoch's end too."""
    result = call()
    if (window := _window_of(trainer)) is not None:
        window.clear()
        window.remaining = len(result[0])
    return result


def _step(trainer: Any, call: Callable[[], Any]) -> Any:
    if (window := _window_of(trainer)) is None:
        return call()
    with savings.counted(trainer), window.micro_step():
        loss = call()
    announce(trainer)
    return loss
