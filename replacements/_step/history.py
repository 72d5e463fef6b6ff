"""What outlives an optimizer step."""

from dataclasses import dataclass, field

from patcher._status import Run
from replacements._step.clock import Clock
from replacements._step.logged_loss import LoggedLoss
from replacements._step.retry import Ceiling
from replacements._step.savings import Savings


@dataclass
class History:
    run: Run = field(default_factory=Run)
    savings: Savings = field(default_factory=Savings)
    clock: Clock = field(default_factory=Clock)
    ceiling: Ceiling = field(default_factory=Ceiling)
    logged_loss: LoggedLoss = field(default_factory=LoggedLoss)
    why_not_skipped: str | None = None
    why_not_merged: str | None = None
    """These two are what code that we do not know was seen to do. They hold for the rest of the trainer's life."""
