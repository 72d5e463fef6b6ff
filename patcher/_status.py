"""What is on, what stepped aside, and why."""

import warnings
from typing import NamedTuple

from patcher import _flags


class Feature(NamedTuple):
    active: bool
    reason: str
    """Why the feature is off. For an active one, a note or nothing."""


class Status(NamedTuple):
    trl_version: str | None
    """None until TRL's trainer has been imported."""
    backend: str | None
    """`cuda`, `cpu`, `triton` or `torch`. None until the head has run."""
    features: dict[str, Feature]
    note: str = ""
    """Says so if TRL is not a tested release."""

    def __str__(self) -> str:
        lines = [f"grpo-patcher: TRL {self.trl_version or 'not imported'}, back end {self.backend or 'none'}"]
        lines += [f"  {self.note}"] if self.note else []
        for name, feature in self.features.items():
            lines.append(f"  {name:<11}{'on' if feature.active else 'off':<4}{feature.reason}".rstrip())
        return "\n".join(lines)


class FallbackWarning(UserWarning):
    """Slower code ran in place of ours. The result is still right."""


class FallbackError(RuntimeError):
    """A fallback that `PATCHER_STRICT`, `PATCHER_BATCH_INVARIANT` or `PATCHER_SEQUENCE_PARALLEL` forbids."""


_trl_version: str | None = None
_note = ""
_backend: str | None = None
_features = dict.fromkeys(_flags.FEATURES, Feature(False, "TRL's GRPOTrainer has not been imported"))
_warned: set[str] = set()

SWITCHED_OFF = "switched off by PATCHER_DISABLE"


def status() -> Status:
    """What grpo-patcher is doing, as of the last scoring call."""
    return Status(_trl_version, _backend, dict(_features), _note)


def report_trl(version: str, reason: str, note: str = "") -> None:
    """The trainer was imported; `reason` stands for every feature until one has run."""
    global _trl_version, _note
    _trl_version, _note = version, note
    report_off(reason, *_flags.FEATURES)


def report_backend(name: str | None) -> None:
    global _backend
    _backend = name


def report_on(name: str, *notes: str) -> None:
    _features[name] = Feature(True, "; ".join(filter(None, notes)))


def report_off(reason: str, *names: str) -> None:
    _features.update(dict.fromkeys(names, Feature(False, reason)))


def broken_promise(reason: str) -> FallbackError:
    return FallbackError(f"{_flags.current().promise} is set, and cannot be honoured: {reason}")


def require_no_promise(reason: str) -> None:
    """TRL's own scoring is about to run, for this reason. Raises if a flag asks for what that cannot give."""
    if _flags.current().promise:
        raise broken_promise(reason)


def leave_to_trl(reason: str) -> None:
    """Says that TRL's own scoring runs. Raises FallbackError if a flag forbids that."""
    report_backend(None)
    report_off("needs the feature head", *filter(_flags.NEEDS.get, _flags.FEATURES))
    report_off(reason, "head")
    require_no_promise(reason)
    if reason != SWITCHED_OFF:
        fall_back(f"TRL's own scoring runs, since {reason}")


def fall_back(message: str) -> None:
    """Says, once, that slower code runs. Under `PATCHER_STRICT` it raises, every time."""
    if _flags.current().strict:
        raise FallbackError(f"PATCHER_STRICT is set, and forbids this fallback: {message}")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"grpo-patcher: {message}", FallbackWarning, stacklevel=2)
