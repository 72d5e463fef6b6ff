"""The start of the rewritten logprob method: score the batch, or say why TRL has to."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed.ulysses import gathered
from replacements._scoring import schedule
from replacements._scoring.execute import execute
from replacements._scoring.invariance import require_invariance
from replacements._scoring.request import Request, Scored
from replacements._scoring.schedule import Budget
from replacements._step import retry
from replacements._step.arguments import ROUTER_LOSS, Arguments
from replacements._step.budget import merging_budget, without_gradient
from replacements._step.protocol import Inputs, Trainer
from replacements._step_aside import StepAside
from replacements._trl import balancing, planning, release, sequence_parallel
from replacements._trl.requests import inputs_of_the_loss, make_request
from replacements._trl.scores import Scores, as_trl_returns, make_scores
from replacements._trl.scoring_check import require_same_scoring
from replacements._trl.state import state_of


def score(
    trainer: Trainer,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None,
    compute_entropy: bool,
    optional: dict[str, Any],
    *,
    temperature: float,
    autocast: bool,
    entropy_gradient: bool,
) -> Scores | None:
    """What TRL's method returns, or None if its own code has to run.

    `optional` holds the method's other arguments. `autocast` and `entropy_gradient` say whether this release scores
    under the accelerator's autocast, and whether its entropy is differentiable.
    """
    state = state_of(trainer)
    passes, savings = state.passes, state.history.savings
    if state.observed.is_comparing:
        return None
    if passes and passes.replayed is not None:
        return make_scores(trainer, passes.replayed.pop(0), attention_mask, logits_to_keep)
    savings.count(stock_tokens=input_ids.numel(), rows=len(input_ids) * torch.is_grad_enabled())
    size = max(min(batch_size or len(input_ids), len(input_ids)), 1)
    bonus = entropy_gradient and getattr(trainer, "_entropy_bonus_enabled", False)
    settings = _without_defaults(trainer, optional), temperature, bonus, torch.is_grad_enabled()
    asked = Arguments(model, input_ids, attention_mask, logits_to_keep, size, *settings)
    precision = trainer.accelerator.autocast() if autocast else nullcontext()
    with _status.recording(state.history.run), passes.unwatched() if passes else nullcontext(), precision:
        try:
            if release.SCORING in release.release_of(trainer).unknown:
                entropy_gradient = require_same_scoring(trainer, asked, compute_entropy).entropy_gradient
            run = _served(trainer, asked)
        except StepAside as reason:
            balancing.decline(trainer, str(reason))
            _status.leave_to_trl(str(reason))
            savings.count(tokens=input_ids.numel(), with_gradient=input_ids.numel() * asked.gradient)
            savings.count(calls=-(-len(input_ids) // size))
            return None
        scored = run()
    savings.count(**scored.work)
    values = as_trl_returns(scored, optional, compute_entropy, entropy_gradient)
    return make_scores(trainer, values, attention_mask, logits_to_keep)


def _without_defaults(trainer: Trainer, optional: dict[str, Any]) -> dict[str, Any]:
    """An argument that we do not know matters only when it is given a value."""
    defaults = _defaults(trainer._patcher_scoring)
    plain = {name for name, value in optional.items() if name != ROUTER_LOSS and isinstance(value, int | float | str)}
    return {name: value for name, value in optional.items() if name not in plain or value != defaults.get(name)}


@functools.cache
def _defaults(method: Callable[..., Any]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(method).parameters.items()}


def _served(trainer: Trainer, asked: Arguments) -> Callable[[], Scored]:
    """Every decision is made here, so nothing has run if one of them is to step aside."""
    passes = state_of(trainer).passes
    if passes and passes.chunk and passes.chunk.merged is not None:
        if run := passes.chunk.serve(asked, functools.partial(_prepared, trainer, merged=True)):
            return run
        if asked.gradient:
            passes.note("makes model calls of its own")
    return _prepared(trainer, asked, inputs_of_the_loss(trainer, len(asked.input_ids)), merged=False)


def _prepared(trainer: Trainer, asked: Arguments, loss_inputs: Inputs | str, *, merged: bool) -> Callable[[], Scored]:
    state = state_of(trainer)
    if state.chunk and (plan := state.chunk.plan) and asked.gradient:
        request = make_request(trainer, asked, "the plan has found the idle rows")
        return lambda: execute(request, plan, [plan.rows])
    request = make_request(trainer, asked, loss_inputs)
    group = sequence_parallel.group_of_call(trainer, request)
    request = request._replace(group=group)
    if group is not None and state.merger is None:
        # Each rank has a batch of its own, and the group works through them one after another.
        batches = gathered(request.batch, group, asked.input_ids.device)
        runs = [_planned(trainer, asked, request._replace(batch=batch), merged) for batch in batches]
        return lambda: [run() for run in runs][group.rank()]
    return _planned(trainer, asked, request, merged)


def _planned(trainer: Trainer, asked: Arguments, request: Request, merged: bool) -> Callable[[], Scored]:
    state, plan = state_of(trainer), planning.make_plan(trainer, request)
    if merged and state.chunk and state.chunk.hosted_rows is not None:
        # Without rows one filler runs, so that its pictures reach the vision tower.
        plan = plan._replace(rows=plan.rows[: max(state.chunk.hosted_rows, 1)])
    if _flags.current().batch_invariant:
        require_invariance(request, plan)
    if merged or plan.policy.gradient:
        micro_batches = [plan.rows] if merged else schedule.split(plan.rows, request.batch.batch_size)
        return lambda: execute(request, plan, micro_batches)
    budget, ceiling = Budget(tokens=1), state.history.ceiling
    if len(plan.rows) > request.batch.batch_size:
        with suppress(StepAside):
            budget = merging_budget(trainer, request, plan, ceiling, can_redo=retry.can_redo(trainer))
    if state.owes_an_offer and (elsewhere := balancing.shared_out(trainer, asked, request, plan, budget)):
        return elsewhere
    return lambda: without_gradient(request, plan, budget, ceiling)
