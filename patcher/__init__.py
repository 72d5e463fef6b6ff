"""Import this before TRL, and `GRPOTrainer` makes the same update in less time and memory.

Nothing here imports torch, TRL or libcst: the work happens when TRL's trainer is imported.
"""

from patcher import _flags, _hook
from patcher._status import FallbackError, FallbackWarning, status

__all__ = ["FallbackError", "FallbackWarning", "status"]

_flags.warn_about_unknown_names()
_flags.current()  # A mistyped value fails here, not minutes into a run.
_hook.install()
