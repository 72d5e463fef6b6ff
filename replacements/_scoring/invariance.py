"""The probe behind `PATCHER_BATCH_INVARIANT`. The calls that give invariance are a policy of the scheduler."""

import torch
from torch import Tensor

from replacements._ops.backends import choice
from replacements._ops.head import products
from replacements._probes.harness import probe_tokens, probing, with_gradient
from replacements._scoring.execute import execute
from replacements._scoring.plan import Plan
from replacements._scoring.request import Batch, Request
from replacements._scoring.schedule import Row
from replacements._step_aside import StepAside


def require_invariance(request: Request, plan: Plan) -> None:
    """Raises StepAside unless a row gets the same bits alone without a gradient, and in company with one."""
    model, device = request.inspected.model, request.batch.input_ids.device
    backend = choice.backend_for(device)

    def last_row(ids: Tensor, mask: Tensor, width: int) -> Tensor:
        sequences = [tuple(row[keep != 0].tolist()) for row, keep in zip(ids, mask, strict=True)]
        prompts = mask[:, :-width].sum(1).tolist()
        rows = [Row(at, each[:-1], prompts[at], each[prompts[at] :]) for at, each in enumerate(sequences)]
        probe = Request(request.inspected._replace(wrapped=model), Batch(ids, mask, width, len(ids)), request.pictures)
        policy = plan.policy._replace(gradient=torch.is_grad_enabled())
        scored = execute(probe, plan._replace(rows=rows, policy=policy), [rows])
        return torch.stack([scored.logprobs[-1], scored.entropy[-1]]).detach()[:, :5]

    def prove() -> None:
        # Weights mapped from a file lie anywhere, and a reference model must round as the policy does.
        for parameter in model.parameters():
            if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
                parameter.data = products.aligned(parameter.data)
        with probing(model, device, "the probe of batch invariance", keep_mode=True):
            ids = torch.tensor(probe_tokens(model, 32), device=device).view(2, 16)
            mask = torch.ones_like(ids)
            mask[1, :2] = mask[1, -3:] = 0
            alone = last_row(ids[1:, 2:-3], mask[1:, 2:-3], 5)
            with with_gradient():
                in_company = last_row(ids, mask, 8)
        if not torch.equal(alone, in_company):
            raise StepAside(f"on {device}, the model does not give a row the same bits twice")

    request.inspected.findings.once(("invariance", backend.name, plan.policy.layout), prove)
