"""Import this before TRL, and `GRPOTrainer` makes the same update in less time and memory.

Nothing here imports torch, TRL or libcst: the work happens when TRL's trainer is imported.
"""

from patcher import _entry, _flags, _hook
from patcher._status import FallbackError, FallbackWarning, status

__all__ = ["FallbackError", "FallbackWarning", "status"]

if not _entry.is_command_line():  # It reports bad flags itself, and `doctor` has to run in spite of them.
    _flags.warn_about_unknown_names()
    _flags.current()  # A mistyped value fails here, not minutes into a run.
_hook.install()
