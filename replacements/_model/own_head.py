"""For a head that we cannot fuse: the model's own code after its body, run on a few states at a time.

That code sits in the model's `forward`. So `forward` is called again, with a body that only hands over the states.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from replacements._model.probing import probe_tokens, probing
from replacements._model.swap import swapped
from replacements._step_aside import StepAside

_STATES = "last_hidden_state"
_PROBE_LENGTH = 8
_PROBE_CHUNK = [6, 1, 4]  # Out of order, so that a head which looks at positions or neighbours shows.


class OwnHead(NamedTuple):
    body: nn.Module
    output_type: type
    vocabulary: int
    reason: str
    """Why it is not fused."""

    def logits(self, model: nn.Module, states: Tensor) -> Tensor:
        """[tokens, hidden size] to [tokens, vocabulary]."""
        output = self.output_type(**{_STATES: states.unsqueeze(0)})
        tokens = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
        with swapped("forward", [(self.body, lambda *args, **kwargs: output)]):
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
    forward = body.forward

    def tapped(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        results.append(run(output[_STATES]))
        output[_STATES] = output[_STATES][:, -1:].detach()  # For the rest of this call to work on.
        return output

    def return_results(module: nn.Module, arguments: Any, output: Any) -> Any:
        return results.pop(), getattr(output, "router_logits", None)

    with swapped("forward", [(body, tapped)]), model.register_forward_hook(return_results):
        yield


def find_own_head(model: nn.Module, base: Any, device: torch.device, reason: str) -> OwnHead | None:
    """None unless a token's logits follow from its own state alone. `base` is the model without its adapters."""
    inner = getattr(base, "base_model", base)
    for body in (inner, getattr(inner, "decoder", None), getattr(base, "model", None)):
        if isinstance(body, nn.Module) and body is not base:
            try:
                return _proven(model, body, device, reason)
            except StepAside:
                continue
    return None


def _proven(model: nn.Module, body: nn.Module, device: torch.device, reason: str) -> OwnHead:
    outputs = []
    forward = body.forward

    def noted(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        outputs.append((type(output), output[_STATES].clone()))
        return output

    with probing(model, device, "the probe of its own head"):
        tokens = torch.tensor([probe_tokens(model, _PROBE_LENGTH)], device=device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        with swapped("forward", [(body, noted)]):
            whole = model(**inputs).logits
        if len(outputs) != 1 or outputs[0][1].shape[:-1] != whole.shape[:-1]:
            raise StepAside("the body does not give one state for each token")
        head = OwnHead(body, outputs[0][0], whole.size(-1), reason)
        with body_tapped(model, body, lambda states: (head.logits(model, states[0, _PROBE_CHUNK]),)):
            (chunk,), _ = model(**inputs)
        expected = whole[0, _PROBE_CHUNK].float()
        # Autocast's logits come back as float32, so their digits tell how they were rounded.
        halves = [
            dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(expected.to(dtype).float(), expected)
        ]
        tolerance = 4 * max(torch.finfo(halves[0]).eps if halves else 0.0, 2.0**-12)
        typical = expected.abs().median().item()
        if chunk.shape != expected.shape or not torch.allclose(chunk.float(), expected, tolerance, tolerance * typical):
            raise StepAside("a token's logits depend on more than its state")
    return head
