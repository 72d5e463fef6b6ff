"""How many tokens a merged call may have: enough to hide the host's time, and well inside the device's memory."""

import functools
import math

from patcher import _flags
from replacements._distributed.agreement import agreed, all_reduce_max
from replacements._distributed.sharding import whole_shape
from replacements._model.costs import call_cost
from replacements._model.memory import free_memory
from replacements._model.own_head import OwnHead
from replacements._probes.memory import bytes_per_token
from replacements._scoring import pictures, schedule
from replacements._scoring.execute import execute
from replacements._scoring.features import require_enabled
from replacements._scoring.own_chunks import chunk_bytes
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request, Scored
from replacements._scoring.schedule import Budget
from replacements._step.protocol import Trainer
from replacements._step.retry import Ceiling, can_redo
from replacements._step_aside import require, step_aside_if

_ADAM_BYTES = 8
# A call is large enough at this many times its host's cost. On a CPU that cost adds to the arithmetic, and on an
# accelerator the two overlap.
_CPU_SATURATION, _ACCELERATOR_SATURATION = 16, 4
# A head that is not fused holds a chunk's logits, their gradient, and about as much in temporaries.
_COPIES_OF_OWN_LOGITS = 3
# A run that cannot redo a step stays further from the limit.
_MEMORY_SHARE, _MEMORY_SHARE_WITHOUT_REDO = 1 / 2, 1 / 4


def merging_budget(trainer: Trainer, request: Request, plan: Plan) -> Budget:
    """Raises StepAside if the request's micro-batches cannot share a model call."""
    inspected, batch = request.inspected, request.batch
    require_enabled("merging")
    inspected.chunked_head()
    agreed(inspected.engine, lambda: step_aside_if(plan.why_not_regrouped))
    require(request.group is None, "PATCHER_SEQUENCE_PARALLEL is for rows that are too long already")
    if len(plan.rows) <= batch.batch_size:
        return Budget()
    if (tokens := _flags.current().max_tokens) is not None:
        chosen = Budget(tokens)
    else:
        # A tower's memory is not measured, so it gets no more pixels than in one of TRL's own calls.
        pixels = max(sum(row.pixels for row in rows) for rows in schedule.split(plan.rows, batch.batch_size))
        chosen = _for_the_device(trainer, request)._replace(pixels=pixels)
    if not (plan.route and plan.route.on_tree) or plan.policy.batch_invariant:
        return chosen
    return chosen._replace(tokens=min(chosen.tokens, inspected.traits.index_limit - 1))


def merged_without_gradient(request: Request, plan: Plan, budget: Budget, ceiling: Ceiling) -> Scored:
    """A pass without a gradient is given a whole generation batch at once."""
    size, lockstep = request.batch.batch_size, plan.policy.lockstep
    while True:
        micro_batches, limit = schedule.split(plan.rows, size), ceiling.applied(budget)
        chunks = schedule.chunks(micro_batches, plan.policy, limit, all_reduce_max if lockstep else list)
        rows = [plan.rows[each.start * size : each.stop * size] for each, _ in chunks]
        if scored := ceiling.attempt(functools.partial(execute, request, plan, rows), chunks, can_redo=not lockstep):
            scored.work["merged"] = len(micro_batches) - len(chunks)
            return scored


def _for_the_device(trainer: Trainer, request: Request) -> Budget:
    """Raises StepAside if the model's memory cannot be measured."""
    inspected, batch, device = request.inspected, request.batch, request.batch.input_ids.device
    per_token = bytes_per_token(inspected, device, batch.input_ids.size(1)) + pictures.bytes_per_token(batch)
    free = free_memory(device, trainer.accelerator.num_processes)
    free -= _still_to_come(trainer) + isinstance(inspected.head, OwnHead) * _COPIES_OF_OWN_LOGITS * chunk_bytes(device)
    fitting = (_MEMORY_SHARE if can_redo(trainer) else _MEMORY_SHARE_WITHOUT_REDO) * free / per_token
    saturation = call_cost(inspected.model, device) * (
        _CPU_SATURATION if device.type == "cpu" else _ACCELERATOR_SATURATION
    )
    # Powers of two, so that a little more or less free memory changes nothing.
    memory = 2 ** math.floor(math.log2(max(fitting, 1)))
    return Budget(memory, memory, 2 ** round(math.log2(saturation)))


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
