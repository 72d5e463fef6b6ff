"""The memory that speed may take: for the tokens of a merged call first, and then for what its layers keep."""

import functools
import math

from patcher import _flags, _status
from replacements._distributed.agreement import agreed, all_reduce_max
from replacements._distributed.sharding import whole_shape
from replacements._layouts.towers import ENCODINGS_SHARE
from replacements._model import checkpoints
from replacements._model.costs import call_cost
from replacements._model.memory import free_memory
from replacements._model.modules import Modules
from replacements._model.own_head import OwnHead
from replacements._probes.memory import Footprint, footprint_of
from replacements._scoring import pictures, schedule
from replacements._scoring.execute import execute
from replacements._scoring.features import require_enabled
from replacements._scoring.ladder import Ladder, Rung, rungs
from replacements._scoring.own_chunks import chunk_bytes
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request, Scored
from replacements._scoring.schedule import Budget
from replacements._step.protocol import Trainer
from replacements._step.retry import Ceiling
from replacements._step_aside import StepAside, require, step_aside_if

_ADAM_BYTES = 8
# A call is large enough at this many times its host's cost. On a CPU that cost adds to the arithmetic, and on an
# accelerator the two overlap.
_CPU_SATURATION, _ACCELERATOR_SATURATION = 16, 4
# A head that is not fused holds a chunk's logits, their gradient, and about as much in temporaries.
_COPIES_OF_OWN_LOGITS = 3
# A run that cannot redo a step stays further from the limit.
_MEMORY_SHARE, _MEMORY_SHARE_WITHOUT_REDO = 1 / 2, 1 / 4
_FULL = 0.9  # The most of the free memory that PATCHER_MAX_MEMORY_MB can give.
_SMALLEST_TILE, _LARGEST_TILE = 512, 4096
_HAVE_OWN_MEMORY = ("cuda", "xpu")  # Only there does offloading free any.


def with_activations(trainer: Trainer, request: Request, plan: Plan, ceiling: Ceiling, *, can_redo: bool) -> Plan:
    """The plan with its ladder, unless the feature steps aside."""
    inspected, batch = request.inspected, request.batch

    def ladder() -> Ladder:
        is_checkpointed = checkpoints.kind(inspected.modules) != checkpoints.NONE
        require(is_checkpointed or not plan.policy.gradient, "gradient checkpointing is off")
        checkpoints.require_known(inspected.modules)
        inspected.chunked_head()
        step_aside_if(inspected.traits.why_stock_layout)
        by_hand = _option_set_by_hand(trainer, inspected.modules) if plan.policy.gradient else None
        found = _ladder(trainer, request, plan, ceiling, can_redo=can_redo)
        usable = _rungs(request, plan, found.footprint, may_keep=plan.policy.gradient and not by_hand)
        return found._replace(rungs=usable, note=f"{by_hand} is set" if by_hand else "")

    # Only tiles could help a pass without a gradient.
    is_small = batch.batch_size * batch.input_ids.size(1) <= _SMALLEST_TILE
    if is_small and not (plan.policy.gradient or plan.policy.lockstep or request.group):
        return plan
    try:
        require_enabled("activations")
        return plan._replace(ladder=agreed(inspected.engine, ladder))  # The call that chooses a rung reports it.
    except StepAside as reason:
        _status.report_off(str(reason), *["activations"] * plan.policy.gradient)
        return plan


def _option_set_by_hand(trainer: Trainer, modules: Modules) -> str | None:
    """TRL switches checkpointing off and on around its other passes, and the model then forgets some options."""
    options = getattr(trainer.args, "activation_checkpointing_kwargs", None) or {}
    in_config = (
        "every_n_layers" if options.get("every_n_layers", 1) > 1 else "offload" if options.get("offload") else None
    )
    return in_config or checkpoints.option_set_by_hand(modules)


def _rungs(request: Request, plan: Plan, footprint: Footprint, *, may_keep: bool) -> tuple[Rung, ...]:
    modules, device = request.inspected.modules, request.batch.input_ids.device
    if checkpoints.kind(modules) == checkpoints.REENTRANT:
        # It cuts a router's logits from their gradient, and stock's update is the one to match. One inside a kept layer
        # would run the backward pass of what it shares with that layer.
        may_keep &= not (request.with_router_loss or checkpoints.are_nested(modules))
    is_ours = plan.route is not None and plan.route.on_tree and request.inspected.attention != "eager"
    may_tile = not (
        plan.keep_padding or plan.policy.batch_invariant or request.with_router_loss or checkpoints.has_policy(modules)
    )
    # Large enough to hide the host's time.
    tile = min(max(2 ** math.ceil(math.log2(max(plan.policy.call_cost, 1))), _SMALLEST_TILE), _LARGEST_TILE)
    return rungs(
        footprint.layers if may_keep else 0,
        keeps_attention=may_keep and is_ours,
        tile=tile if may_tile else None,
        offloads=plan.policy.gradient and device.type in _HAVE_OWN_MEMORY,
    )


def merging_budget(trainer: Trainer, request: Request, plan: Plan, ceiling: Ceiling, *, can_redo: bool) -> Budget:
    """Raises StepAside if the request's micro-batches cannot share a model call."""
    inspected, batch, flags = request.inspected, request.batch, _flags.current()
    require_enabled("merging")
    require(flags.max_memory > 0, "PATCHER_MAX_MEMORY_MB=0 is set")
    inspected.chunked_head()
    agreed(inspected.engine, lambda: step_aside_if(plan.why_not_regrouped))
    require(request.group is None, "PATCHER_SEQUENCE_PARALLEL is for rows that are too long already")
    if len(plan.rows) <= batch.batch_size:
        return Budget()
    chosen = Budget(flags.max_tokens or math.inf)
    if flags.max_tokens is None or flags.max_memory_mb is not None:
        ladder = plan.ladder or _ladder(trainer, request, plan, ceiling, can_redo=can_redo)
        # A tower's memory is not measured, so it gets no more pixels than in one of TRL's own calls.
        pixels = max(sum(row.pixels for row in rows) for rows in schedule.split(plan.rows, batch.batch_size))
        memory = _power_of_two(ladder.most_tokens(Rung()))
        saturation = math.inf if flags.max_tokens else _saturation(request, plan, ladder)
        chosen = Budget(min(chosen.tokens, memory), memory, saturation, pixels)
    if not (plan.route and plan.route.on_tree) or plan.policy.batch_invariant:
        return chosen
    return chosen._replace(tokens=min(chosen.tokens, inspected.traits.index_limit - 1))


def without_gradient(request: Request, plan: Plan, budget: Budget, ceiling: Ceiling) -> Scored:
    """Such a pass is given a whole generation batch at once."""
    size, lockstep = request.batch.batch_size, plan.policy.lockstep
    while True:
        micro_batches, limit = schedule.split(plan.rows, size), ceiling.applied(budget)
        chunks = schedule.chunks(micro_batches, plan.policy, limit, all_reduce_max if lockstep else list)
        rows = schedule.rows_of(chunks, plan.rows, size)
        run, can_redo = functools.partial(execute, request, plan, rows), not (lockstep or request.group)
        if scored := ceiling.attempt(run, chunks, can_redo=can_redo):
            scored.work["merged"] = len(micro_batches) - len(chunks)
            return scored


def ladder_for_balancing(trainer: Trainer, request: Request, plan: Plan, ceiling: Ceiling) -> Ladder:
    """Raises StepAside if it cannot be told what fits."""
    request.inspected.chunked_head()
    agreed(request.inspected.engine, lambda: step_aside_if(plan.why_not_regrouped))
    return plan.ladder or _ladder(trainer, request, plan, ceiling, can_redo=False)


def _saturation(request: Request, plan: Plan, ladder: Ladder) -> float:
    """The tokens from which a larger call saves too little of the host's time."""
    device = request.batch.input_ids.device
    lengths = [len(row.tokens) for row in plan.rows]
    host = call_cost(request.inspected.model, device, sum(each**2 for each in lengths) / max(sum(lengths), 1))
    worthwhile = host * (_CPU_SATURATION if device.type == "cpu" else _ACCELERATOR_SATURATION)
    # Once the arithmetic sets the pace, memory buys more as kept layers.
    kept = ladder.most_tokens(ladder.rungs[0]) if ladder.rungs[0].spends else math.inf
    return min(2 ** round(math.log2(worthwhile)), _power_of_two(max(kept, 2 * host)))


def _ladder(trainer: Trainer, request: Request, plan: Plan, ceiling: Ceiling, *, can_redo: bool) -> Ladder:
    """With the user's own checkpointing as its only rung. Raises StepAside if memory cannot be measured."""
    inspected, batch, device = request.inspected, request.batch, request.batch.input_ids.device
    footprint = footprint_of(inspected, device, batch.input_ids.size(1), has_rows=plan.policy.has_rows)
    footprint = footprint._replace(others=pictures.bytes_per_token(batch))
    free = free_memory(device, trainer.accelerator.num_processes)
    spare = free - _still_to_come(trainer)
    spare -= isinstance(inspected.head, OwnHead) * _COPIES_OF_OWN_LOGITS * chunk_bytes(device)
    if plan.policy.gradient and not inspected.engine.joint_backward:  # An engine has its buffers already.
        free -= sum(each.nbytes for each in inspected.modules.trained_parameters if each.grad is None)
    allowance = _flags.current().max_memory * (1 - ENCODINGS_SHARE * bool(batch.extras.images))
    if allowance < math.inf:
        largest = max(schedule.memory_of(rows, plan.policy) for rows in schedule.split(plan.rows, batch.batch_size))
        return Ladder(footprint, (Rung(),), _FULL * spare, free, ceiling.limits, allowance, largest)
    share = _MEMORY_SHARE if can_redo else _MEMORY_SHARE_WITHOUT_REDO
    return Ladder(footprint, (Rung(),), share * spare, free, ceiling.limits)


def _power_of_two(tokens: float) -> float:
    """Rounded down, so that a little more or less free memory changes nothing."""
    return tokens if math.isinf(tokens) else float(2 ** math.floor(math.log2(max(tokens, 1))))


def _still_to_come(trainer: Trainer) -> int:
    """The bytes of gradients, and of optimizer state that does not exist yet.

    A colocated vLLM needs none: awake it holds its memory, and asleep it takes that back only after we have let go.
    """
    ranks, engine = trainer.accelerator.num_processes, trainer.accelerator.distributed_type.value
    trained = [each for group in getattr(trainer.optimizer, "param_groups", []) for each in group["params"]]
    if engine == "DEEPSPEED" or not trained:  # DeepSpeed's optimizer holds flat shards.
        trained = [each for each in trainer.model.parameters() if each.requires_grad]
    elements = sum(math.prod(whole_shape(each)) for each in trained)
    # FSDP2 keeps whole gradients while it accumulates them.
    gradients = 4 * elements / (ranks if engine == "DEEPSPEED" else 1)
    state = 0 if getattr(trainer.optimizer, "state", None) else _ADAM_BYTES * elements
    return int(gradients + state / (ranks if engine in ("FSDP", "DEEPSPEED") else 1))
