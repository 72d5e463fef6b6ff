"""The start of the rewritten logprob method: score the batch, or say why TRL has to."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed import agreement
from replacements._distributed.ulysses import gathered
from replacements._scoring import features, schedule
from replacements._scoring.execute import execute
from replacements._scoring.features import Plan
from replacements._scoring.invariance import require_invariance
from replacements._scoring.request import Request, Scored
from replacements._step_aside import StepAside
from replacements._trl import loss_terms, savings, sequence_parallel
from replacements._trl.eligibility import ROUTER_LOSS
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.requests import Arguments, make_request, reserve
from replacements._trl.scores import Scores, make_scores
from replacements._trl.state import state_of


def score(
    trainer: Trainer,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None,
    compute_entropy: bool,
    *,
    temperature: float,
    autocast: bool,
    entropy_gradient: bool,
    **optional: Any,
) -> Scores | None:
    """What TRL's method returns, or None if its own code has to run.

    `autocast` and `entropy_gradient` say whether this release scores under the accelerator's autocast, and
    whether its entropy is differentiable. `optional` holds the method's other arguments.
    """
    state = state_of(trainer)
    savings.count(trainer, stock_tokens=input_ids.numel(), rows=len(input_ids) * torch.is_grad_enabled())
    if state.replayed is not None:
        return make_scores(trainer, state.replayed.pop(0), attention_mask, logits_to_keep)
    size = max(min(batch_size or len(input_ids), len(input_ids)), 1)
    bonus = entropy_gradient and getattr(trainer, "_entropy_bonus_enabled", False)
    settings = optional, temperature, bonus, torch.is_grad_enabled()
    asked = Arguments(model, input_ids, attention_mask, logits_to_keep, size, *settings)
    with trainer.accelerator.autocast() if autocast else nullcontext():
        try:
            run = state.chunk and state.chunk.serve(asked, functools.partial(_prepared, trainer, merged=True))
            run = run or _prepared(trainer, asked, loss_terms.inputs_of_trls_loss(trainer), merged=False)
        except StepAside as reason:
            _status.leave_to_trl(str(reason))
            savings.count(trainer, tokens=input_ids.numel(), calls=-(-len(input_ids) // size))
            return None
        logprobs, entropy, router_losses, work = run()
    savings.count(trainer, **work)

    values = [logprobs, (entropy if entropy_gradient else entropy.detach()) if compute_entropy else None]
    if ROUTER_LOSS in optional:
        values.append(None if router_losses is None else router_losses.mean())
    return make_scores(trainer, tuple(values), attention_mask, logits_to_keep)


def _prepared(trainer: Trainer, asked: Arguments, loss_inputs: Inputs | str, *, merged: bool) -> Callable[[], Scored]:
    """Every decision is made here, so nothing has run if one of them is to step aside."""
    request = make_request(trainer, asked, loss_inputs)
    group = sequence_parallel.group_of_call(trainer, request)
    request = request._replace(group=group)
    if group is not None and state_of(trainer).chunk is None:
        # Each rank has a batch of its own, and the group works through them one after another.
        batches = gathered(request.batch, group, asked.input_ids.device)
        runs = [_planned(trainer, request._replace(batch=batch), merged) for batch in batches]
        return lambda: [run() for run in runs][group.rank()]
    return _planned(trainer, request, merged)


def _planned(trainer: Trainer, request: Request, merged: bool) -> Callable[[], Scored]:
    plan = features.make_plan(request)
    if _flags.current().batch_invariant:
        require_invariance(request, plan)
    micro_batches = [plan.rows] if merged else schedule.split(plan.rows, request.batch.batch_size)
    if len(micro_batches) > 1 and not plan.policy.gradient:
        with suppress(StepAside):
            budget = features.merging_budget(request, plan, lambda: reserve(trainer))
            return lambda: _merged(trainer, request, plan, budget)
    return lambda: execute(request, plan, micro_batches)


def _merged(trainer: Trainer, request: Request, plan: Plan, budget: schedule.Budget) -> Scored:
    """A pass without a gradient is given a whole generation batch at once."""
    size, lockstep, ceiling = request.batch.batch_size, plan.policy.lockstep, state_of(trainer).ceiling
    while True:
        largest = agreement.largest if lockstep else list
        chunks = schedule.chunks(schedule.split(plan.rows, size), plan.policy, ceiling.applied(budget), largest)
        rows = [plan.rows[each.start * size : each.stop * size] for each, _ in chunks]
        if scored := ceiling.attempt(functools.partial(execute, request, plan, rows), chunks, can_redo=not lockstep):
            return scored
