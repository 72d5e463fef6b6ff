"""`PATCHER_BATCH_INVARIANT`: every operator sees shapes that depend on the row alone.

Even an elementwise operator rounds differently at a tensor's tail, so a row never shares a model call. Its
prompt, less the last token, is one call, whether or not other rows use it too. The rest is another.
"""

import torch

from replacements._backends import choice
from replacements._head import products
from replacements._model import checkpoints
from replacements._model.inspected import once
from replacements._model.swap import probe_tokens, probing, with_gradient
from replacements._packing.attention import chosen_attention
from replacements._packing.record import Record
from replacements._packing.rows import Tokens
from replacements._packing.shelf import Shelf, Upcoming
from replacements._passes.batch import Batch
from replacements._passes.model_pass import Feed, ModelPass, PassResult
from replacements._passes.packed import packed_feed
from replacements._passes.padded import padded_feed
from replacements._scoring.plan import Plan
from replacements._scoring.scorer import Scored, Scorer
from replacements._step_aside import StepAside


class InvariantScorer(Scorer):
    def run(self, batch_size: int) -> Scored:
        # Many calls meet in one backward pass. Reentrant checkpoints would finish a parameter's gradient in each.
        with checkpoints.non_reentrant(self._pass.inspected.modules):
            return super().run(batch_size)

    def _score(self, numbers: list[int], shelf: Shelf | None, upcoming: Upcoming) -> list[PassResult]:
        if self._plan.record_elements is None:
            feeds = [padded_feed(self._batch, [number], keep_padding=False) for number in numbers]
        else:
            feeds = self._completion_feeds(numbers, shelf)
        return [self._pass.run(feed, reduce_gradients=feed is feeds[0]) for feed in feeds]

    def _completion_feeds(self, numbers: list[int], shelf: Shelf | None) -> list[Feed]:
        records = {prompt: self._record(prompt, shelf) for prompt in self._prompts(numbers)}
        inspected, width = self._pass.inspected, self._batch.completion_width
        return [
            packed_feed(inspected, [row], records, width, self._device, share=False, every_token=False)
            for row in self._rows(numbers)
        ]

    def _record(self, prompt: Tokens, shelf: Shelf | None) -> Record | None:
        if len(prompt) == 1:
            return None
        record = shelf.whole_record(prompt, self._fill) if shelf else None
        if record is None:  # It serves this call alone, but with the same shapes.
            record = Record(prompt[:-1], trains=torch.is_grad_enabled(), collects=False)
            self._run_recording(record, None)
        return record


def prove_invariance(model_pass: ModelPass, plan: Plan, device: torch.device) -> None:
    """Raises StepAside unless a row gets the same bits alone without a gradient, and in company with one."""
    backend = choice.backend_for(device)
    if not backend.batch_invariant:
        raise StepAside(f"the {backend.name} back end is not batch invariant")
    inspected = model_pass.inspected
    probe_pass = model_pass._replace(inspected=inspected._replace(wrapped=inspected.model), with_router_loss=False)

    def last_row(ids: torch.Tensor, mask: torch.Tensor, width: int) -> torch.Tensor:
        batch = Batch(ids, mask, width)
        probe_plan = plan._replace(rows=batch.unpadded(), idle=[False] * len(ids), window=None)
        scored = InvariantScorer(probe_pass, batch, probe_plan).run(len(ids))
        return torch.stack([scored.logprobs[-1], scored.entropy[-1]]).detach()[:, :5]

    def prove() -> None:
        # Weights mapped from a file lie anywhere, and a reference model must round as the policy does.
        for parameter in inspected.model.parameters():
            if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
                parameter.data = products.aligned(parameter.data)
        with probing(inspected.model, device, "the probe of batch invariance", keep_mode=True):
            ids = torch.tensor(probe_tokens(inspected.model, 32), device=device).view(2, 16)
            mask = torch.ones_like(ids)
            mask[1, :2] = mask[1, -3:] = 0
            alone = last_row(ids[1:, 2:-3], mask[1:, 2:-3], 5)
            with with_gradient():
                in_company = last_row(ids, mask, 8)
        if not torch.equal(alone, in_company):
            raise StepAside(f"on {device}, the model does not give a row the same bits twice")

    key = (
        "invariance",
        backend.name,
        chosen_attention(inspected.model),
        plan.record_elements,
        inspected.model.training,
    )
    once(inspected.model, key, prove)
