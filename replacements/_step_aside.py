"""How a feature says that it cannot be exact here."""

from collections.abc import Callable

from patcher import _flags


class StepAside(Exception):
    """Its message is the reason, as the status shows it."""


class OwnLogits(StepAside):
    """Our head cannot stand in for the model's, but the model's own logits can still be scored."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise StepAside(reason)


def step_aside_if(reason: str | None) -> None:
    if reason:
        raise StepAside(reason)


def why_not(check: Callable[[], object]) -> str | None:
    """The reason that `check` steps aside for, if it does."""
    try:
        check()
    except StepAside as reason:
        return str(reason)
    return None


def unless_trusted(unknown_code: str | None, assumption: str) -> str | None:
    """The reason to step aside for code that we do not know, unless the user has vouched for the `assumption`."""
    if not unknown_code or _flags.current().trust_hooks:
        return None
    return f"{unknown_code}. If {assumption}, set {_flags.TRUST}"
