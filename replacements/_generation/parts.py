"""The parts of the feature `generation`. Each is proved on its own, and steps aside alone."""

from enum import Enum


class Part(Enum):
    WEIGHTS = "casting once"
    CACHE = "the static cache"
    TRACES = "traced layers"
    COMPILE = "compiled layers"
    PREFILL = "shared prefill"
    PREFIX_CACHING = "prefix caching"
    PICTURES = "shared pictures"
    FINISHED_ROWS = "dropping finished rows"
    TURNS = "the cache between turns"
    GRAPHS = "graphs"


Parts = frozenset[Part]
Reasons = dict[Part, str]
"""Why each of some parts is off."""

KEEP_EVERY_CALL: Parts = frozenset({Part.WEIGHTS})
"""With these alone, each module gets the very calls that it would get without us."""
RUNNER: Parts = frozenset({Part.CACHE, Part.TRACES, Part.COMPILE, Part.GRAPHS})
"""The static cache, and what needs it."""
