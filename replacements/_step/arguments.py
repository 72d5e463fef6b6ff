"""One call of TRL's logprob method."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._step.protocol import Inputs

ROUTER_LOSS = "compute_aux_loss"


class Arguments(NamedTuple):
    model: nn.Module
    input_ids: Tensor
    attention_mask: Tensor
    completion_width: int
    batch_size: int
    optional: dict[str, Any]
    """The method's other arguments."""
    temperature: float = 1.0
    entropy_will_train: bool = False
    gradient: bool = True

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs, batch_size: int, optional: dict[str, Any]) -> "Arguments":
        """Those that TRL's loss would pass for these rows."""
        ids, mask = (torch.cat([inputs[f"prompt_{it}"], inputs[f"completion_{it}"]], 1) for it in ("ids", "mask"))
        return cls(model, ids, mask, inputs["completion_ids"].size(1), batch_size, optional)

    def as_fields(self) -> Inputs:
        """The inverse of `of`."""
        fields = {name: value for name, value in self.optional.items() if value is not None}
        for name, values in (("ids", self.input_ids), ("mask", self.attention_mask)):
            fields[f"prompt_{name}"], fields[f"completion_{name}"] = values.tensor_split([-self.completion_width], 1)
        return fields

    def for_rows(self, inputs: Inputs) -> "Arguments":
        """The same call, for other rows."""
        given = {name: value for name, value in self.optional.items() if value is not None}
        optional = {name: value if name == ROUTER_LOSS else inputs.get(name) for name, value in given.items()}
        rows = self.of(self.model, inputs, len(self.input_ids), optional)
        return rows._replace(
            temperature=self.temperature, entropy_will_train=self.entropy_will_train, gradient=self.gradient
        )

    def holds(self, other: "Arguments", first_row: int) -> bool:
        """Whether `other` asks for the rows from `first_row` on, from the same model and with the same settings."""
        count, width = other.input_ids.shape
        ours = torch.stack(
            [each[first_row : first_row + count, :width] for each in (self.input_ids, self.attention_mask)]
        )
        same_rows = torch.equal(ours, torch.stack([other.input_ids, other.attention_mask]))
        return same_rows and self._settings() == other._settings()

    def _settings(self) -> tuple[object, ...]:
        given = {name: name != ROUTER_LOSS or value for name, value in self.optional.items() if value is not None}
        prompt_width = self.input_ids.size(1) - self.completion_width
        return self.model, prompt_width, self.batch_size, given, self.temperature, self.gradient
