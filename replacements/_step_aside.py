"""How a feature says that it cannot be exact here."""


class StepAside(Exception):
    """Its message is the reason, as the status shows it."""


class OwnLogits(StepAside):
    """Our head cannot stand in for the model's, but the model's own logits can still be scored."""
