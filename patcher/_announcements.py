"""What a run says of itself: what is on, each later change, and at its end what was saved."""

import logging

from patcher import _flags
from patcher._status import NOTHING, ONE_PROCESS, Feature, Run, Status

_logger = logging.getLogger("patcher")


class Announcer:
    def __init__(self) -> None:
        self._active: dict[str, bool] = {}
        self._said: set[tuple[str, str | None]] = set()

    def after_step(self, run: Run, note: str, step: int) -> None:
        """A feature that comes and goes with the batch is announced once each way."""
        if not self._active:
            say(_startup_line(run.status(note)))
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


def summary(run: Run) -> str:
    features, steps = run.status("").features.items(), run.steps
    saved = "; ".join(f"{name}, {it.saved}" for name, it in features if it.saved not in ("", NOTHING))
    idle = ", ".join(name for name, it in features if it.saved == NOTHING)
    off = ", ".join(name for name, it in features if not it.active and it.reason != ONE_PROCESS)
    start = f"grpo-patcher: after {steps:,} step{'s' * (steps != 1)}"
    return _sentences(
        start,
        f"Saved: {saved or NOTHING}",
        idle and f"On, and saved nothing: {idle}",
        off and f"Off: {off}",
        run.evenness.capitalize(),
    )


def say(line: str) -> None:
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    handler = logging.NullHandler() if _logger.hasHandlers() else logging.StreamHandler()
    _logger.addHandler(handler)  # Only for now: left there, it would double the lines of a later `basicConfig`.
    try:
        _logger.info("%s", " ".join(line.split()))
    finally:
        _logger.removeHandler(handler)


def _news(name: str, feature: Feature) -> tuple[str, str | None]:
    return name, None if feature.active else feature.reason


def _startup_line(status: Status) -> str:
    on = {name: feature for name, feature in status.features.items() if feature.active}
    idle = ", ".join(name for name, feature in on.items() if feature.saved == NOTHING)
    notes = _by_reason({name: feature for name, feature in on.items() if feature.reason})
    return _sentences(
        f"grpo-patcher: TRL {status.trl_version}, back end {status.backend or 'none'}",
        f"On: {', '.join(on) or NOTHING}",
        idle and f"Saving nothing so far: {idle}",
        notes and f"Notes: {notes}",
        _off(status.features),
        status.note,
    )


def _off(features: dict[str, Feature]) -> str:
    off = _by_reason(
        {name: feature for name, feature in features.items() if not feature.active and feature.reason != ONE_PROCESS}
    )
    return off and f"Off: {off}"


def _by_reason(features: dict[str, Feature]) -> str:
    names: dict[str, list[str]] = {}
    for name, feature in features.items():
        names.setdefault(feature.reason, []).append(name)
    return "; ".join(f"{', '.join(each)} ({reason})" for reason, each in names.items())


def _sentences(*parts: str) -> str:
    return " ".join(f"{part}." for part in parts if part)
