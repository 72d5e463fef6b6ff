"""What the rewritten TRL calls at run time. The names in `__all__` are public; the rest is private."""

from replacements._ops.head.api import linear_logprobs
from replacements._ops.selected.api import selected_logprobs

__all__ = ["linear_logprobs", "selected_logprobs"]
