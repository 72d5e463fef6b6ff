"""For a head that we cannot fuse: the model's own code after its body, run on a few states at a time.

That code sits in the model's `forward`. So `forward` is called again, with a body that only hands over the states.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._model.patch import Forward, ModelPatch, around

STATES = "last_hidden_state"


class OwnHead(NamedTuple):
    body: nn.Module
    output_type: type
    vocabulary: int
    reason: str
    """Why it is not fused."""

    def logits(self, model: nn.Module, states: Tensor) -> Tensor:
        """[tokens, hidden size] to [tokens, vocabulary]."""
        output = self.output_type(**{STATES: states.unsqueeze(0)})
        tokens = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
        with ModelPatch(forwards={self.body: lambda *args, **kwargs: output}).applied():
            # Not `model(...)`: the hooks of this model call have already run.
            logits: Tensor = model.forward(input_ids=tokens, use_cache=False).logits
        return logits.squeeze(0)

    def modules(self, model: nn.Module) -> list[nn.Module]:
        """Those outside the body."""
        return [module for _, module in model.named_modules(memo={self.body})]


@contextmanager
def body_tapped(model: nn.Module, body: nn.Module, run: Callable[[Tensor], tuple[Tensor, ...]]) -> Iterator[None]:
    """As `head_replaced`: in here `model(...)` returns `(run(the body's states), router logits or None)`."""
    results: list[tuple[Tensor, ...]] = []

    def tapped(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        results.append(run(output[STATES]))
        output[STATES] = output[STATES][:, -1:].detach()  # For the rest of this call to work on.
        return output

    def return_results(module: nn.Module, arguments: Any, output: Any) -> Any:
        return results.pop(), getattr(output, "router_logits", None)

    with around({body: tapped}).applied(), model.register_forward_hook(return_results):
        yield
