"""How a feature says that it cannot be exact here."""

from patcher import _flags, _status


class StepAside(Exception):
    """Its message is the reason, as the status shows it."""


class OwnLogits(StepAside):
    """Our head cannot stand in for the model's, but the model's own logits can still be scored."""


def leave_to_trl(reason: str) -> None:
    """Says that TRL's own scoring runs. Raises FallbackError if a flag forbids that."""
    _status.report_backend(None)
    _status.report_off("needs the feature head", *_flags.FEATURES)
    _status.report_off(reason, "head")
    _status.require_no_promise(reason)
    if reason != _status.SWITCHED_OFF:
        _status.fall_back(f"TRL's own scoring runs, since {reason}")
