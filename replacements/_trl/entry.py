"""The start of the rewritten logprob method: score the batch, or say why TRL has to."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed import agreement
from replacements._distributed.ulysses import gathered
from replacements._model.modules import Modules
from replacements._model.swap import as_it_is_now
from replacements._scoring import features, schedule
from replacements._scoring.execute import execute
from replacements._scoring.features import Plan
from replacements._scoring.invariance import require_invariance
from replacements._scoring.request import Request, Scored
from replacements._step_aside import StepAside
from replacements._trl import loss_terms, release, savings, sequence_parallel
from replacements._trl.eligibility import ROUTER_LOSS
from replacements._trl.loss_watch import LossWatch
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.requests import Arguments, make_request, reserve
from replacements._trl.scores import Scores, as_trl_returns, make_scores
from replacements._trl.scoring_check import require_same_scoring
from replacements._trl.state import state_of


class _RowsStay(Exception):
    """The loss has changed the model since its chunk was planned, as with a hook, so that rows cannot be merged."""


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
    if state.checking:
        return None
    savings.count(trainer, stock_tokens=input_ids.numel(), rows=len(input_ids) * torch.is_grad_enabled())
    if state.replayed is not None:
        return make_scores(trainer, state.replayed.pop(0), attention_mask, logits_to_keep)
    size = max(min(batch_size or len(input_ids), len(input_ids)), 1)
    bonus = entropy_gradient and getattr(trainer, "_entropy_bonus_enabled", False)
    settings = _without_defaults(trainer, optional), temperature, bonus, torch.is_grad_enabled()
    asked = Arguments(model, input_ids, attention_mask, logits_to_keep, size, *settings)
    watch = state.watch if state.watch and state.watch.inputs is not None else None
    precision = trainer.accelerator.autocast() if autocast else nullcontext()
    with _status.recording(state.run), watch.paused() if watch else nullcontext(), precision:
        try:
            if release.SCORING in release.release_of(trainer).unknown and not state.made_up:
                entropy_gradient = require_same_scoring(trainer, asked, compute_entropy).entropy_gradient
            run = _served(trainer, asked)
        except StepAside as reason:
            _status.leave_to_trl(str(reason))
            savings.count(trainer, tokens=input_ids.numel(), calls=-(-len(input_ids) // size))
            return None
        scored = run()
        if watch:
            scored = _handed_out(trainer, watch, asked, scored, compute_entropy and entropy_gradient)
    savings.count(trainer, **scored.work)
    values = as_trl_returns(scored, optional, compute_entropy, entropy_gradient)
    return make_scores(trainer, values, attention_mask, logits_to_keep)


def _handed_out(trainer: Trainer, watch: LossWatch, asked: Arguments, scored: Scored, entropy_gradient: bool) -> Scored:
    lacks_padding = release.scores_padding(trainer) and not loss_terms.why_padding_counts(trainer)
    padded = asked.attention_mask[:, -asked.completion_width :] == 0 if lacks_padding else None
    window = state_of(trainer).window
    known = window.modules if window and window.modules and window.modules.all[0] is asked.model else None
    # Only rows without a graph, here or on another rank, are scored again.
    scope: Callable[[], AbstractContextManager[object]] = trainer.accelerator.autocast
    if any(scored.without_graph):
        scope = as_it_is_now(known or Modules(asked.model), asked.input_ids.device)

    def rescore(idle: list[bool]) -> Scored:
        with scope():
            return prepared(trainer, asked, idle, merged=False)()

    return watch.hand_out(scored, padded, rescore, entropy_gradient=entropy_gradient)


def _without_defaults(trainer: Trainer, optional: dict[str, Any]) -> dict[str, Any]:
    """An argument that we do not know matters only when it is given a value."""
    defaults = _defaults(trainer._patcher_scoring)
    plain = {name for name, value in optional.items() if name != ROUTER_LOSS and isinstance(value, int | float | str)}
    return {name: value for name, value in optional.items() if name not in plain or value != defaults.get(name)}


@functools.cache
def _defaults(method: Callable[..., Any]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(method).parameters.items()}


def _served(trainer: Trainer, asked: Arguments) -> Callable[[], Scored]:
    state = state_of(trainer)
    if state.made_up:
        return functools.partial(state.made_up, torch.Size((len(asked.input_ids), asked.completion_width)))
    with suppress(_RowsStay):
        if state.chunk and (run := state.chunk.serve(asked, functools.partial(prepared, trainer, merged=True))):
            return run
    if state.watch and asked.gradient:
        state.watch.note_model_call()
    return prepared(trainer, asked, loss_terms.inputs_of_the_loss(trainer, len(asked.input_ids)), merged=False)


def prepared(
    trainer: Trainer, asked: Arguments, loss_inputs: Inputs | list[bool] | str, *, merged: bool
) -> Callable[[], Scored]:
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
    if (
        merged
        and state_of(trainer).watch
        and not agreement.on_every_rank(request.inspected.engine, not plan.why_rows_stay)
    ):
        state_of(trainer).run.retract(*_flags.ROW_FEATURES)
        raise _RowsStay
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
            scored.work["merged"] = chunks[-1].micro_batches.stop - len(chunks)
            return scored
