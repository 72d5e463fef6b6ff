"""Every `PATCHER_*` environment variable: its meaning, its default and its parser."""

import difflib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

NEEDS = {
    "head": None,
    "native": "head",
    "packing": "head",
    "sharing": "packing",
    "skipping": "head",
    "batching": "head",
    "merging": "head",
    "activations": "head",
    "fusion": "head",
    "balancing": "head",
    "generation": None,
}
"""Each feature, and the one that it needs."""
FEATURES = tuple(NEEDS)
SCORING_FEATURES = tuple(name for name in FEATURES if name != "generation")
ROW_FEATURES = ("packing", "sharing", "skipping", "activations", "fusion")
"""Those that a plan for a call's rows decides."""
BACKENDS = ("auto", "cuda", "cpu", "triton", "torch")

TRUST = "PATCHER_TRUST_HOOKS=1"

_PREFIX = "PATCHER_"
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}
_A_BOOLEAN = "1/0, true/false, yes/no or on/off"
_LARGEST = 10**9
_EVERYTHING = frozenset((*FEATURES, "rewrite"))


class Flags(NamedTuple):
    """One field for each flag, named as the flag is, less its prefix."""

    disable: frozenset[str] = frozenset()
    """True: TRL is left untouched. Or the features to switch off."""
    strict: bool = False
    """Falling back to TRL's scoring, or to the torch back end, raises instead of warning."""
    backend: str = "auto"
    """Which kernels run the head."""
    chunk_mb: float | None = None
    """The most memory that a tile of logits may take. None leaves it to the back end."""
    max_tokens: int | None = None
    """The most tokens that merging may put into one model call. None: chosen for the device."""
    max_memory_mb: float | None = None
    """The most memory that we may spend on speed. 0: use as little as possible. None: chosen from what is free."""
    trust_hooks: bool = False
    """The user's word that their loss, hooks and callbacks do not mind how rows are laid out, or when they train."""
    compile: str = "auto"
    """`auto`: layers are compiled once the run is known to repay it. `1`: from the first step. `0`: never."""
    graphs: bool = False
    """Decode steps are replayed as CUDA graphs."""
    batch_invariant: bool = False
    """A row's log-probabilities do not depend on its batch, bit for bit. If they would, that is an error."""
    sequence_parallel: int = 1
    """The number of ranks that share each sequence."""
    generation_steps: int | None = None
    """TRL 0.16 only: the number of micro-batches to generate at once."""
    record: str | None = None
    """The rollouts file that the run's first generation batches are written to."""

    @property
    def leave_trl_untouched(self) -> bool:
        return self.disable == _EVERYTHING

    @property
    def max_memory(self) -> float:
        """In bytes."""
        return math.inf if self.max_memory_mb is None else self.max_memory_mb * 2**20

    @property
    def required_mode(self) -> str | None:
        """The flag, if one is set, that asks for something which only our scorer gives. Nothing may fall back then."""
        if self.sequence_parallel > 1:
            return f"PATCHER_SEQUENCE_PARALLEL={self.sequence_parallel}"
        return "PATCHER_BATCH_INVARIANT" if self.batch_invariant else None


def needs(feature: str) -> str:
    """The reason for a feature to be off when the one that it needs is."""
    return f"needs the feature {NEEDS[feature]}"


def _boolean(text: str) -> bool:
    if text not in _BOOLEANS:
        raise ValueError(text)
    return _BOOLEANS[text]


def _features(text: str) -> frozenset[str]:
    if text in _BOOLEANS:
        return _EVERYTHING if _BOOLEANS[text] else frozenset()
    names = frozenset(name.strip() for name in text.split(",")) - {""}
    if not names or not names.issubset(FEATURES):
        raise ValueError(text)
    return names


def _backend(text: str) -> str:
    if text not in BACKENDS:
        raise ValueError(text)
    return text


def _auto_or_boolean(text: str) -> str:
    return text if text == "auto" else str(int(_boolean(text)))


def _megabytes(text: str) -> float:
    number = float(text)
    if not 0 < number * 2**20 < math.inf:
        raise ValueError(text)
    return min(number, _LARGEST)  # More than any memory, and still a size that torch takes.


def _megabytes_or_zero(text: str) -> float:
    return _megabytes(text) if float(text) else 0


def _positive_integer(text: str) -> int:
    if not (text.isascii() and text.isdigit()) or int(text) < 1:
        raise ValueError(text)
    return int(text)


def _count(text: str) -> int:
    if _positive_integer(text) > _LARGEST:
        raise ValueError(text)
    return int(text)


def _path(text: str) -> str:
    if text.lower() in _BOOLEANS:  # It was taken for a switch.
        raise ValueError(text)
    return os.path.expanduser(text)


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "PATCHER_DISABLE": (_features, f"{_A_BOOLEAN}, or a comma list of {', '.join(FEATURES)}"),
    "PATCHER_STRICT": (_boolean, _A_BOOLEAN),
    "PATCHER_BACKEND": (_backend, f"one of {', '.join(BACKENDS)}"),
    "PATCHER_CHUNK_MB": (_megabytes, "a positive number of megabytes, up to 1e300"),
    "PATCHER_MAX_TOKENS": (_positive_integer, "a whole number of tokens, from 1"),
    "PATCHER_MAX_MEMORY_MB": (_megabytes_or_zero, "a number of megabytes, from 0 to 1e300"),
    "PATCHER_TRUST_HOOKS": (_boolean, _A_BOOLEAN),
    "PATCHER_COMPILE": (_auto_or_boolean, f"auto, {_A_BOOLEAN}"),
    "PATCHER_GRAPHS": (_boolean, _A_BOOLEAN),
    "PATCHER_BATCH_INVARIANT": (_boolean, _A_BOOLEAN),
    "PATCHER_SEQUENCE_PARALLEL": (_count, "a whole number of ranks, from 1 to a billion"),
    "PATCHER_GENERATION_STEPS": (_count, "a whole number of micro-batches, from 1 to a billion"),
    "PATCHER_RECORD": (_path, "the path of a file to write, such as rollouts.jsonl"),
}


_held: Flags | None = None


def current() -> Flags:
    """The flags as the environment has them now. Raises ValueError for a value that makes no sense."""
    return _held or _parse(tuple(os.environ.get(name, "") for name in _PARSERS))


@contextmanager
def held() -> Iterator[None]:
    """The environment is read once for all that runs in here. A micro-step asks fifty times."""
    global _held
    outer, _held = _held, current()
    try:
        yield
    finally:
        _held = outer


@functools.lru_cache(maxsize=1)
def _parse(texts: tuple[str, ...]) -> Flags:
    values = {}
    for (name, (parse, accepted)), text in zip(_PARSERS.items(), texts, strict=True):
        if not text.strip():
            continue
        try:
            values[name.removeprefix(_PREFIX).lower()] = parse(text.strip() if parse is _path else text.strip().lower())
        except ValueError:
            raise ValueError(f"{name}={text!r:.80} is not understood. It accepts {accepted}.") from None
    flags = Flags(**values)
    if flags.required_mode and "head" in flags.disable:
        raise ValueError(f"{flags.required_mode} needs our scorer, which PATCHER_DISABLE switches off.")
    if flags.sequence_parallel > 1 and "packing" in flags.disable:
        raise ValueError(f"{flags.required_mode} needs packing, which PATCHER_DISABLE switches off.")
    if flags.sequence_parallel > 1 and flags.batch_invariant:
        raise ValueError(
            f"{flags.required_mode} and PATCHER_BATCH_INVARIANT exclude each other: slices follow the batch."
        )
    return flags


def warn_about_unknown_names() -> None:
    for name in os.environ:
        if name.startswith(_PREFIX) and name not in _PARSERS:
            # The prefix would make any two names look alike.
            near = difflib.get_close_matches(name.removeprefix(_PREFIX).lower(), Flags._fields, n=1, cutoff=0.7)
            hint = f"Did you mean {_PREFIX}{near[0].upper()}?" if near else "`grpo-patcher doctor` lists them."
            warnings.warn(f"{name} is not a grpo-patcher flag. {hint}", stacklevel=2)
