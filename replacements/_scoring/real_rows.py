"""Compares a route with the plain model on real rows. Toy rows miss what only a length sets off."""

import math
from collections.abc import Callable

from torch import Tensor

from replacements._distributed.agreement import all_reduce_max
from replacements._layouts.prefix_tree import common_prefix
from replacements._model.precision import noting_precision
from replacements._probes.harness import probing_without_dropout
from replacements._probes.tolerance import GROSS, TOLERANCE, WORST_OVER_TYPICAL, worst_run
from replacements._scoring.execute import execute
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._scoring.schedule import Policy, Row
from replacements._step_aside import require

WithLadder = Callable[[Request, Plan], Plan]
"""Gives a plan its ladder. Where memory is short, the comparison has to run in tiles too."""

_GROWTH = 4  # The comparison is repeated whenever rows get this many times as long as in the first.
_RUN = 16
_COMPANY = 256  # The other row's own tokens. More would make the comparison the run's largest call.


def require_same_scores(request: Request, plan: Plan, with_ladder: WithLadder) -> None:
    """Raises StepAside unless the longest row, beside the one most like it, scores as it does alone and unpadded."""
    inspected, device = request.inspected, request.batch.input_ids.device
    findings, kind = inspected.findings, (plan.route, plan.policy.layout, plan.fused and plan.fused.programs)
    longest = max(plan.whole_rows, key=lambda row: len(row.tokens) * bool(row.targets))
    sizes = [len(longest.tokens) * bool(longest.targets), bool(request.batch.extras.images)]
    length, has_pictures = all_reduce_max(sizes) if findings.engine.joint_forward else sizes
    if not length or has_pictures:  # The tower's probe has a real picture already.
        return
    first_length = findings.once(("first real rows", kind), lambda: length, on_this_rank=True)
    as_probe = Request(inspected._replace(wrapped=inspected.model), request.batch, request.pictures)
    if plan.fused and request.with_router_loss:  # The layers were compiled for that argument.
        as_one = request.batch._replace(batch_size=len(request.batch.input_ids))
        as_probe = as_probe._replace(batch=as_one, with_router_loss=True)

    def scores(plan: Plan, rows: list[Row]) -> Tensor:
        policy = plan.policy._replace(gradient=False, call_cost=0, ranks_per_call=1)
        scored = execute(as_probe, with_ladder(as_probe, plan._replace(rows=rows, policy=policy)), [rows])
        return scored.logprobs[longest.number, : len(longest.targets)]

    def compare() -> None:
        own, others = plan.rows[longest.number], [row for row in plan.rows if row.number != longest.number]
        company = sorted(others, key=lambda row: (-common_prefix(row.tokens, own.tokens), len(row.tokens)))[:1]
        company = [_cut(row, common_prefix(row.tokens, own.tokens) + _COMPANY) for row in company]
        plain = Plan([], Policy("padded", False, 0, lockstep=plan.policy.lockstep))
        with (
            probing_without_dropout(inspected, device, "the first real rows", keep_adapters=plan.fused is not None),
            noting_precision(inspected.model, inspected.modules) as precision,
        ):
            actual, expected = scores(plan, [*company, own]), scores(plain, [longest])
        if len(expected) and expected.isfinite().all():
            errors = (actual - expected).abs() / expected.abs().mean().clamp(min=2)
            limit = min(WORST_OVER_TYPICAL * TOLERANCE[precision()].output, GROSS)
            agrees = worst_run(errors.flip(0), min(len(errors), _RUN)) <= limit
            how = "compiled" if plan.fused else "packed"
            require(agrees, f"the model scores a real row of {len(longest.tokens)} tokens differently when {how}")

    findings.once(("real rows", kind, int(math.log(max(length / first_length, 1), _GROWTH))), compare)


def _cut(row: Row, length: int) -> Row:
    length = max(length, row.prompt_length)
    return row._replace(tokens=row.tokens[:length], targets=row.targets[: length - row.prompt_length + 1])
