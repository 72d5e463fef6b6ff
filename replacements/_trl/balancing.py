"""When the ranks may share out their rows: all have to make the same call, and to compute the same from a row."""

from collections.abc import Callable
from typing import Any

from patcher import _flags, _status
from replacements._balancing.hosting import Hosted
from replacements._balancing.offers import HomePlan
from replacements._distributed.agreement import agreed_by_all, all_reduce_max, is_single_process
from replacements._distributed.engine import PLAIN, require_plain_mean
from replacements._model.swap import swapped
from replacements._model.weights import Weights
from replacements._scoring import schedule
from replacements._scoring.features import require_enabled
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request, Scored
from replacements._scoring.schedule import Budget
from replacements._step import balancing
from replacements._step.arguments import Arguments
from replacements._step.budget import ladder_for_balancing
from replacements._step.protocol import Trainer
from replacements._step.rules import Portability
from replacements._step_aside import StepAside, require, why_not
from replacements._trl import loss_terms, overrides, planning
from replacements._trl.bytecode import mentions_of
from replacements._trl.eligibility import require_known_engine
from replacements._trl.release import SCORING
from replacements._trl.requests import make_request
from replacements._trl.state import state_of


def may_balance(trainer: Trainer) -> bool:
    """Every rank asks at the start of a step, and gets the same answer."""

    def check() -> None:
        flags = _flags.current()
        require_enabled("balancing")
        require("head" not in flags.disable, _flags.needs("balancing"))
        require(not flags.required_mode, f"{flags.required_mode} is set")
        require(flags.max_memory > 0, "PATCHER_MAX_MEMORY_MB=0 is set")
        require_known_engine(trainer)

    if reason := _status.ONE_PROCESS if is_single_process() else why_not(lambda: agreed_by_all(check)):
        _status.report_off(reason, "balancing")
    return reason is None


def portability(trainer: Trainer, batch_size: int) -> Portability:
    """Raises StepAside if a row has to train on its own rank."""
    rows = loss_terms.rows_that_stay_together(trainer, batch_size)
    require_plain_mean(trainer.model_wrapped)
    stock = trainer._patcher_stock_methods
    methods = [
        each for name in overrides.LOSS_METHODS if name in stock for each in (stock[name], getattr(trainer, name))
    ]
    names = {name for each in methods for name in mentions_of(getattr(each, "__func__", each)).names}
    values = ((name, vars(owner).get(name)) for owner in (trainer.args, trainer) for name in names)
    return Portability(
        rows, {f"trainer's {name}": repr(it) for name, it in values if isinstance(it, int | float | str)}
    )


def joint_pass(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the logprob method for TRL's old-policy or reference pass. Every rank makes one offer of its rows in here.

    No other call is balanced: under DDP a user's code may score on one rank alone.
    """
    state = state_of(trainer)
    if not (state.step and state.step.may_balance and state.in_micro_step):
        return method(*args, **kwargs)
    with swapped("owes_an_offer", [(state, True)]):
        if reason := why_not(lambda: overrides.require_stock(trainer, *overrides.LOGPROB_METHODS, SCORING)):
            decline(trainer, reason)
        scores = method(*args, **kwargs)
        decline(trainer, "TRL's own scoring runs")
    return scores


def decline(trainer: Trainer, reason: str) -> None:
    """Keeps all ranks' rows at home, if the others are waiting for this one's offer."""

    def describe() -> HomePlan:
        raise StepAside(reason)

    if (state := state_of(trainer)).owes_an_offer:
        state.owes_an_offer = False
        balancing.deal_for(describe, state.history)


def shared_out(
    trainer: Trainer, asked: Arguments, request: Request, plan: Plan, budget: Budget
) -> Callable[[], Scored] | None:
    """For a pass without a gradient. A collective call, which gives None on all ranks if the rows stay at home."""
    history, batch = state_of(trainer).history, asked.as_fields()
    state_of(trainer).owes_an_offer = False

    def describe() -> HomePlan:
        size, limit = request.batch.batch_size, history.ceiling.applied(budget)
        spans = schedule.chunks(
            schedule.split(plan.rows, size), plan.policy, limit, all_reduce_max if plan.policy.lockstep else list
        )
        ladder = ladder_for_balancing(trainer, request, plan, history.ceiling)
        chunks, settings = schedule.rows_of(spans, plan.rows, size), {"temperature": repr(asked.temperature)}
        if asked.model is trainer.ref_model and request.inspected.engine == PLAIN:  # No engine has made them equal.
            settings["reference model"] = repr(Weights(request.inspected).checksums)
        return HomePlan(batch, request, plan, chunks, limit, ladder, settings)

    def run() -> Scored:
        assert deal is not None
        hosted = Hosted(deal, batch, trainer.accelerator.device)
        moved = asked.for_rows(hosted.batch)._replace(batch_size=asked.batch_size)
        request = make_request(trainer, moved, "no row has a gradient")
        scored = balancing.score(request, planning.make_plan(trainer, request), hosted, history.ceiling)
        logprobs, entropy = (each[:, : asked.completion_width] for each in (scored.logprobs, scored.entropy))
        return scored._replace(logprobs=logprobs.contiguous(), entropy=entropy)

    deal = balancing.deal_for(describe, history)
    return run if deal else None
