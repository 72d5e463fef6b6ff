"""The one line that says what is on."""

import logging

from patcher import _status

_logger = logging.getLogger("patcher")


def log_startup_line() -> None:
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    handler = logging.NullHandler() if _logger.hasHandlers() else logging.StreamHandler()
    _logger.addHandler(handler)  # Only for now: left there, it would double the lines of a later `basicConfig`.
    try:
        _logger.info("%s", _in_one_line(_status.status()))
    finally:
        _logger.removeHandler(handler)


def _in_one_line(status: _status.Status) -> str:
    on = [name for name, feature in status.features.items() if feature.active]
    by_reason: dict[str, list[str]] = {}
    for name, feature in status.features.items():
        if not feature.active:
            by_reason.setdefault(" ".join(feature.reason.split()), []).append(name)
    line = f"grpo-patcher: TRL {status.trl_version}, back end {status.backend or 'none'}."
    line += f" On: {', '.join(on) or 'nothing'}."
    off = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    return " ".join(filter(None, [line, off and f"Off: {off}.", status.note]))
