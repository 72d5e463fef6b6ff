"""How a request's rows are to run."""

from collections.abc import Sequence
from typing import NamedTuple

from replacements._fusion.layers import FusedLayers
from replacements._layouts.routes import Route
from replacements._scoring.ladder import Ladder
from replacements._scoring.schedule import Policy, Row


class Plan(NamedTuple):
    rows: list[Row]
    policy: Policy
    route: Route | None = None
    """None if the rows are only padded."""
    keep_padding: bool = False
    """The padding must stay where TRL put it."""
    why_not_regrouped: str | None = None
    """Why rows cannot leave their micro-batch, or be joined by another's."""
    may_avoid_cudnn: bool = False
    """In a padded call. A checkpoint that we cannot reach would recompute with another kernel."""
    towers: tuple[int, ...] = ()
    """Those that get each distinct picture once, by their place in `Modules.all`."""
    whole_rows: Sequence[Row] = ()
    """With all their tokens."""
    ladder: Ladder | None = None
    """None if the layers keep what TRL's would."""
    fused: FusedLayers | None = None
