"""A request's plan, with what depends on the trainer's run: its memory, and whether it repays compiling."""

from contextlib import suppress

from patcher import _announcements, _flags
from replacements._distributed.agreement import agreed
from replacements._model.costs import size_of
from replacements._scoring import features, fusion, real_rows
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._step import retry
from replacements._step.budget import with_activations
from replacements._step.protocol import Trainer
from replacements._step_aside import StepAside, require, step_aside_if
from replacements._trl.state import speaks, state_of

# On a CPU, inductor and the C++ compiler take up to about this much of the same memory as the model.
_COMPILERS_BYTES = 512 * 2**20


def make_plan(trainer: Trainer, request: Request) -> Plan:
    state, engine = state_of(trainer), request.inspected.engine

    def with_ladder(request: Request, plan: Plan) -> Plan:
        can_redo = retry.can_redo(trainer)
        if plan.policy.gradient:
            can_redo = state.merger is not None and state.merger.can_redo_any_call
        return with_activations(trainer, request, plan, state.history.ceiling, can_redo=can_redo)

    def fuse() -> Plan:
        require(_flags.current().compile != "0", "PATCHER_COMPILE=0 is set")
        agreed(engine, lambda: _require_fusion(trainer, request, plan))
        fused = state.fusion.applied_to(request, plan, state.fusion_policy.compilation)
        agreed(engine, lambda: real_rows.require_same_scores(request, fused, with_ladder))
        return fused

    plan = features.make_plan(request, with_ladder)
    if plan.policy.gradient:
        plan = features.decide("fusion", fuse, note=_note) or plan
    else:
        with suppress(StepAside):
            features.require_enabled("fusion")
            plan = fuse()
    return with_ladder(request, plan)


def _require_fusion(trainer: Trainer, request: Request, plan: Plan) -> None:
    state, flags = state_of(trainer), _flags.current()
    policy, device = state.fusion_policy, request.batch.input_ids.device
    require(state.in_lockstep and trainer.model.training, "the call is not one of a training step")
    has_room = flags.compile == "1" or device.type != "cpu" or flags.max_memory >= _COMPILERS_BYTES
    require(has_room, "PATCHER_MAX_MEMORY_MB leaves no room for the compiler")
    fusion.require_possible(request, plan)
    tokens = sum(len(row.tokens) for row in plan.rows)
    policy.count_scoring(tokens / plan.policy.call_cost, size_of(request.inspected.model).layers, plan.policy.gradient)
    step_aside_if(policy.why_not())
    policy.compilation.say = _announcements.say if speaks(trainer) else None


def _note(plan: Plan) -> str:
    return plan.fused.in_words() if plan.fused else ""
