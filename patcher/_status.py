"""What is on, what stepped aside, and why: for the process, and for each trainer's run."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from patcher import _flags

SWITCHED_OFF = "switched off by PATCHER_DISABLE"
TOO_SHORT = "the run is not known to be long enough to repay compiling"
ONE_PROCESS = "there is only one process"
NOTHING = "nothing"
_SHORT = 40  # A longer reason is spelled out once.
_NOT_YET = "TRL is patched, and has not needed this yet"


class Feature(NamedTuple):
    active: bool
    reason: str
    """Why the feature is off. For an active one, a note or nothing."""
    saved: str = ""
    """What it has saved in the run so far, in words."""


class Status(NamedTuple):
    trl_version: str | None
    """None until TRL has been imported."""
    backend: str | None
    """`cuda`, `cpu`, `triton` or `torch`. None until the head has run."""
    features: dict[str, Feature]
    note: str = ""
    """Says so if TRL is not a tested release."""

    def __str__(self) -> str:
        lines = [f"grpo-patcher: TRL {self.trl_version or 'not imported'}, back end {self.backend or 'none'}"]
        lines += [f"  {self.note}"] if self.note else []
        if len(distinct := set(self.features.values())) == 1 and not (every := distinct.pop()).active:
            return "\n".join([*lines, f"  Every feature is off: {every.reason}"])
        first_with: dict[str, str] = {}
        for name, feature in self.features.items():
            saved, reason = feature.saved and f"saved {feature.saved}", feature.reason
            if not feature.active and len(reason) > _SHORT and first_with.setdefault(reason, name) != name:
                reason = f"as for {first_with[reason]}"
            words = "; ".join(filter(None, (saved, reason) if feature.active else (reason, saved)))
            lines.append(f"  {name:<12}{'on' if feature.active else 'off':<4}{words}".rstrip())
        return "\n".join(lines)


class FallbackWarning(UserWarning):
    """Slower code ran in place of ours. The result is still right."""


class FallbackError(RuntimeError):
    """A fallback that `PATCHER_STRICT`, `PATCHER_BATCH_INVARIANT` or `PATCHER_SEQUENCE_PARALLEL` forbids."""


class Run:
    """What one trainer's features did. A feature is on in an optimizer step if any call of that step used it."""

    def __init__(self) -> None:
        self.backend: str | None = None
        self.steps = 0
        self.ranks, self.imbalance = 1, 1.0
        self.saved: dict[str, str] = {}
        self.why_nothing: dict[str, str] = {}
        """For a feature that is on, and has saved nothing."""
        self.latest: dict[str, Feature] = {}
        """As of the last step that decided on each."""
        self._running: dict[str, Feature] = {}
        self._steps_on: Counter[str] = Counter()
        self._steps_off: Counter[str] = Counter()
        self._last_refusal: dict[str, str] = {}

    def report(self, name: str, feature: Feature) -> None:
        if not feature.active and feature.reason != _flags.needs(name):
            self._last_refusal[name] = feature.reason
        if feature.active or not (name in self._running and self._running[name].active):
            self._running[name] = feature

    def retract(self, *names: str) -> None:
        """What these features did in this step was thrown away."""
        self._running = {name: feature for name, feature in self._running.items() if name not in names}
        if "head" in names and not self.has_been_on("head"):
            self.backend = None

    def end_step(self) -> None:
        self.steps += 1
        for name, feature in self._running.items():
            (self._steps_on if feature.active else self._steps_off)[name] += 1
        self.latest, self._running = self.latest | self._running, {}

    def begin_step(self) -> None:
        """Calls between steps, such as an evaluation's, must not pass for this step's."""
        self._running = {}

    @property
    def evenness(self) -> str:
        return f"the busiest of {self.ranks} ranks had {self.imbalance:.2f} times the mean work" * (self.ranks > 1)

    def has_been_on(self, name: str) -> bool:
        return self._steps_on[name] > 0

    def status(self, note: str) -> Status:
        features = {name: _with_saving(self._so_far(name), self.saved.get(name)) for name in _flags.FEATURES}
        return Status(_trl_version, self.backend, features, note)

    def _so_far(self, name: str) -> Feature:
        active, reason, _ = self.latest.get(name) or self._running.get(name) or Feature(False, _NOT_YET)
        on, off, history = self._steps_on[name], self._steps_off[name], ""
        if active and (off or name in self._last_refusal):
            when = f"in {off} of {on + off} steps" if off else "in some calls"
            history = f"off {when}: {self._last_refusal.get(name) or _flags.needs(name)}"
        elif on and not active:
            history = f"on in {on} of {on + off} steps"
        evenness = self.evenness if name == "balancing" else ""
        why_nothing = self.why_nothing.get(name) if active else ""
        return Feature(active, "; ".join(filter(None, (why_nothing, reason, history, evenness))))


_trl_version: str | None = None
_note = ""
_backend: str | None = None
_features = dict.fromkeys(_flags.FEATURES, Feature(False, "TRL's GRPOTrainer has not been imported"))
_warned: set[str] = set()
_recording: Run | None = None
_last_run = Run()
untouched: dict[str, str] = {}
"""For each module of a trainer that we would patch, why we did not."""


def status(trainer: object = None) -> Status:
    """What grpo-patcher has done in `trainer`'s run so far. Without one: what it did in the last scoring call."""
    if trainer is None:
        features = {name: _with_saving(each, _last_run.saved.get(name)) for name, each in _features.items()}
        return Status(_version(), _backend, features, _note)
    if release := getattr(trainer, "_patcher_release", None):
        state = vars(trainer).get("_patcher_state")
        return (state.history.run if state else Run()).status(release.note)
    classes = type(trainer).__mro__
    if not any(each.__name__.endswith("Trainer") for each in classes):
        raise TypeError(f"patcher.status takes a trainer, and was given {trainer!r:.80}")
    reasons = (untouched[each.__module__] for each in classes if each.__module__ in untouched)
    return Status(_version(), None, dict.fromkeys(_flags.FEATURES, Feature(False, next(reasons, not_ours(trainer)))))


def _version() -> str | None:
    return _trl_version or getattr(sys.modules.get("trl"), "__version__", None)


def not_ours(trainer: object) -> str:
    return f"{type(trainer).__name__} is not patched: only TRL's GRPOTrainer, RLOOTrainer and their subclasses are"


def _with_saving(decision: Feature, saved: str | None) -> Feature:
    return decision._replace(saved=saved or (NOTHING if saved is not None and decision.active else ""))


@contextmanager
def recording(run: Run) -> Iterator[None]:
    """What is reported in here belongs to that trainer."""
    global _recording, _last_run
    outer, _recording, _last_run = _recording, run, run
    try:
        yield
    finally:
        _recording = outer


def report_trl(version: str, reason: str = _NOT_YET, note: str = "") -> None:
    """The trainer was imported; `reason` stands for every feature until one has run."""
    global _trl_version, _note
    _trl_version, _note = version, note
    _features.update(dict.fromkeys(_flags.FEATURES, Feature(False, reason)))


def report_backend(name: str | None) -> None:
    global _backend
    _backend = name
    if _recording and name:
        _recording.backend = name


def report_on(name: str, *notes: str) -> None:
    _report(name, Feature(True, "; ".join(filter(None, notes))))


def report_off(reason: str, *names: str) -> None:
    for name in names:
        _report(name, Feature(False, reason))


def _report(name: str, feature: Feature) -> None:
    _features[name] = feature
    if _recording:
        _recording.report(name, feature)


def mode_error(reason: str) -> FallbackError:
    return FallbackError(f"{_flags.current().required_mode} is set, and cannot be honoured: {reason}")


def require_no_mode(reason: str) -> None:
    """TRL's own scoring is about to run, for this reason. Raises if a flag asks for what that cannot give."""
    if _flags.current().required_mode:
        raise mode_error(reason)


def leave_to_trl(reason: str) -> None:
    """Says that TRL's own scoring runs. Raises FallbackError if a flag forbids that."""
    report_backend(None)
    # Each feature names the user's code, and the flag that brings it back.
    report_off(
        reason if _flags.TRUST in reason else _flags.needs("merging"), *filter(_flags.NEEDS.get, _flags.FEATURES)
    )
    report_off(reason, "head")
    require_no_mode(reason)
    if reason != SWITCHED_OFF:
        fall_back(f"TRL's own scoring runs, since {reason}")


def fall_back(message: str) -> None:
    """Says, once, that slower code runs. Under `PATCHER_STRICT` it raises, every time."""
    if _flags.current().strict:
        raise FallbackError(f"PATCHER_STRICT is set, and forbids this fallback: {message}")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"grpo-patcher: {message}", FallbackWarning, stacklevel=2)
