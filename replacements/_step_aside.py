"""How a feature says that it cannot be exact here."""

from collections.abc import Callable


class StepAside(Exception):
    """Its message is the reason, as the status shows it."""


class OwnLogits(StepAside):
    """Our head cannot stand in for the model's, but the model's own logits can still be scored."""


def refuse(reason: str | None) -> None:
    """Raises StepAside if there is a reason."""
    if reason:
        raise StepAside(reason)


def why_not(check: Callable[[], object]) -> str | None:
    """The reason that `check` steps aside for, if it does."""
    try:
        check()
    except StepAside as reason:
        return str(reason)
    return None
