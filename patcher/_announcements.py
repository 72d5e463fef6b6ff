"""What a run says of itself as it goes: what is on, and each later change."""

import logging
import sys

from patcher import _flags
from patcher._status import NOTHING, ONE_PROCESS, TOO_SHORT, Feature, Run, Status

_logger = logging.getLogger("patcher")


class Announcer:
    def __init__(self) -> None:
        self._active: dict[str, bool] = {}
        self._said: set[tuple[str, str | None]] = set()

    def after_step(self, run: Run, note: str, step: int) -> None:
        """A feature that comes and goes with the batch is announced once each way."""
        if not self._active:
            say(_startup_lines(run.status(note)))
        changed = {
            name: feature
            for name, feature in run.latest.items()
            if self._active.get(name, feature.active) != feature.active and _news(name, feature) not in self._said
        }
        self._active = dict.fromkeys(_flags.FEATURES, False) | {name: it.active for name, it in run.latest.items()}
        self._said |= {_news(*each) for each in changed.items()}
        if changed:
            on = ", ".join(name for name, feature in changed.items() if feature.active)
            say(_sentences(f"grpo-patcher: from step {step}", on and f"On: {on}", _off(changed)))


def say(text: str) -> None:
    from tqdm import tqdm  # transformers draws its progress bar with it.

    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.isEnabledFor(logging.INFO):
        return
    handler = logging.NullHandler() if _logger.hasHandlers() else logging.StreamHandler()
    _logger.addHandler(handler)  # Only for now: left there, it would double the lines of a later `basicConfig`.
    try:
        with tqdm.external_write_mode(file=sys.stderr):  # The bar is wiped, and drawn again below.
            # A log file keeps what was wiped. A user's stand-in for the stream may only write.
            if getattr(tqdm, "_instances", None) and not getattr(sys.stderr, "isatty", bool)():
                print(file=sys.stderr)
            _logger.info("%s", text)
    finally:
        _logger.removeHandler(handler)


def _news(name: str, feature: Feature) -> tuple[str, str | None]:
    return name, None if feature.active else feature.reason


def _startup_lines(status: Status) -> str:
    on = ", ".join(name for name, feature in status.features.items() if feature.active)
    release = f"TRL {status.trl_version}{' (untested, so checked as it runs)' * bool(status.note)}"
    # No run compiles in its first step, so that says nothing of this one.
    undecided = {name for name, feature in status.features.items() if feature.reason == TOO_SHORT}
    off = _off({name: feature for name, feature in status.features.items() if name not in undecided})
    first = _sentences(f"grpo-patcher: {release}, back end {status.backend or 'none'}", f"On: {on or NOTHING}")
    return first + f"\n  {_sentences(off)}" * bool(off)


def _off(features: dict[str, Feature]) -> str:
    """Only the first reason is given: features come in the order in which they need each other."""
    off = {name: each.reason for name, each in features.items() if not each.active and each.reason != ONE_PROCESS}
    if not off:
        return ""
    reason = next(iter(off.values()))
    alike = [name for name in off if off[name] in (reason, _flags.needs(name))]
    others = [name for name in off if name not in alike]
    return f"Off: {', '.join(alike)} ({reason})" + f"; {', '.join(others)} (see patcher.status)" * bool(others)


def _sentences(*parts: str) -> str:
    return " ".join(f"{' '.join(part.split())}." for part in parts if part)
