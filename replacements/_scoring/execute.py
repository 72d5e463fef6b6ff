"""Makes the model calls that the scheduler plans, and puts their scores back into TRL's shape."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from replacements._distributed.agreement import all_reduce_max
from replacements._layouts.attention import KVCache
from replacements._layouts.gather import Gather
from replacements._layouts.prefix_tree import Indices, PrefixTree
from replacements._layouts.towers import each_picture_once
from replacements._model import checkpoints
from replacements._model.memory import keep_freed_host_memory
from replacements._model.patch import ModelPatch
from replacements._scoring import activations, inputs, schedule
from replacements._scoring.deferred import deferred
from replacements._scoring.inputs import ModelInputs
from replacements._scoring.model_call import Outputs, call_model
from replacements._scoring.plan import Plan
from replacements._scoring.request import Batch, Request, Scored
from replacements._scoring.router_loss import router_losses
from replacements._scoring.schedule import Call, Row

_Made = tuple[Call, ModelInputs, Outputs]


def execute(request: Request, plan: Plan, chunks: Sequence[Sequence[Row]]) -> Scored:
    """`chunks` holds all of the plan's rows, in order."""
    if request.batch.input_ids.is_cpu:
        keep_freed_host_memory()
    planned = [schedule.calls(rows, plan.policy, all_reduce_max) for rows in chunks]
    chosen = activations.choose(request, plan, [call for calls in planned for call in calls])
    compiled_before = plan.fused.calls if plan.fused else 0
    # Under batch invariance many calls meet in one backward pass, and a cached prompt needs its graph.
    with checkpoints.non_reentrant(request.inspected.modules) if plan.policy.batch_invariant else nullcontext():
        made = [each for calls in planned for each in _run(request, plan, calls, chosen)]

    trained = {row.number for call, _, _ in made if call.gradient for row in call.rows}
    skipped = sum(not row.trains and row.number not in trained for row in plan.rows)
    sizes = [(call.gradient, given.distinct or given.tensors["input_ids"].numel()) for call, given, _ in made]
    tokens, with_gradient = sum(size for _, size in sizes), sum(size for gradient, size in sizes if gradient)
    work = Counter(tokens=tokens, with_gradient=with_gradient, calls=len(made), skipped=skipped)
    work["idle"] = sum(not row.trains for row in plan.rows)
    work["compiled"] = plan.fused.calls - compiled_before if plan.fused else 0
    work.update(activations.report(plan, chosen, sum(call.gradient for call, _, _ in made)))
    if plan.policy.layout == "shared":
        work["shared"] = max(sum(len(row.tokens) for row in plan.rows) - tokens, 0)
    if not isinstance(request.inspected.head, str):
        work["scored"] = sum(len(given.targets) for _, given, _ in made)
    # A prefill's gradient comes through its cache. DDP also expects one at the output of the call that it saw.
    scoring = [each for each in made if not each[0].prefill or request.needs_backward]
    scores = [(given.destinations, outputs.logprobs, outputs.entropy) for _, given, outputs in scoring]
    destinations = [each[0] for each in scores]
    logprobs, entropy = (_spread(request.batch, destinations, [each[at] for each in scores]) for at in (1, 2))
    is_stocks_batch = plan.why_not_regrouped or plan.keep_padding
    if request.ranks_entropies and not (
        is_stocks_batch or plan.policy.batch_invariant or request.inspected.has_dropout
    ):
        entropy = _tied(entropy, plan.rows)
    if plan.policy.gradient and not request.needs_backward and not logprobs.requires_grad:
        logprobs.requires_grad_()  # The trainer still calls `backward` on its loss.
    losses = _router_losses(request, plan, made) if request.with_router_loss else None
    return Scored(logprobs, entropy, losses, work)


def _run(request: Request, plan: Plan, calls: list[Call], chosen: activations.Chosen) -> list[_Made]:
    made: list[_Made] = []
    cache: KVCache = {}
    first_to_train = next((call for call in calls if call.gradient), None)
    for call in calls:
        cache = {} if call.prefill else cache
        layers = activations.patch_for(request, plan, call, chosen)
        if not (call.rows or call.prefill):
            given = inputs.stand_in(request)
        elif plan.route and plan.route.on_tree:
            given = inputs.packed(request, call, plan.route, cache, share=plan.policy.layout == "shared")
        else:
            with ModelPatch(forwards=layers.forwards).applied():  # The route wraps the `forward` that it finds.
                given = _on_rows(request, plan, call)
        given = given._replace(patch=layers + given.patch)
        # One call for each backward pass goes through DDP, so ranks with other rows still make the same collectives.
        through_engine = call is first_to_train or request.inspected.engine.joint_backward
        if plan.policy.gradient and not call.gradient and request.on_idle_gradient:
            outputs = _with_deferred_backward(request, given, partial(request.on_idle_gradient, len(call.rows)))
        else:
            with torch.set_grad_enabled(call.gradient):
                outputs = call_model(request, given, through_engine=through_engine)
        # The patch would keep its KV cache, and the tensors a copy of the pictures.
        kept = given._replace(patch=ModelPatch(), tensors={"input_ids": given.tensors["input_ids"]})
        made.append((call, kept, outputs))
        if plan.policy.gradient and not call.gradient:
            torch.clear_autocast_cache()  # See `with_gradient`.
    return made


def _with_deferred_backward(request: Request, given: ModelInputs, on_gradient: Callable[[], None]) -> Outputs:
    with checkpoints.non_reentrant(request.inspected.modules):
        outputs = call_model(request, given, through_engine=False)
    logprobs, entropy = deferred((outputs.logprobs, outputs.entropy), on_gradient)
    return outputs._replace(logprobs=logprobs, entropy=entropy)


def _on_rows(request: Request, plan: Plan, call: Call) -> ModelInputs:
    numbers = [row.number for row in call.rows]
    given = inputs.padded(request, numbers, keep_padding=plan.keep_padding, may_avoid_cudnn=plan.may_avoid_cudnn)
    if plan.route and call.moves:
        given = inputs.on_distinct_tokens(request, call, plan.route, given, share=plan.policy.layout == "shared")
    if "pixel_values" in given.tensors:
        request.pictures.have_trained |= call.gradient
        once = each_picture_once(request.inspected, plan.towers, request.pictures)
        given = given._replace(patch=given.patch + once)
    return given


def _spread(batch: Batch, destinations: list[Tensor], scores: list[Tensor]) -> Tensor:
    """TRL's [batch, completion], with 0 wherever nothing was scored."""
    device, shape = batch.input_ids.device, (len(batch.input_ids), batch.completion_width)
    flat = torch.zeros(shape[0] * shape[1], dtype=torch.float32, device=device)
    if scores:
        flat = flat.index_copy(0, torch.cat(destinations), torch.cat([each.to(device) for each in scores]))
    return flat.view(shape)


def _tied(entropy: Tensor, rows: list[Row]) -> Tensor:
    """Gives positions that follow the same tokens one entropy, as TRL does. Our head's rounding follows the target."""
    paths = PrefixTree([row.tokens for row in rows], share=True).paths
    sources = np.arange(entropy.numel()).reshape(entropy.shape) + sum(len(row.tokens) for row in rows)
    for row in rows:
        sources[row.number, : len(row.targets)] = paths[row.number][row.prompt_length - 1 :][: len(row.targets)]
    _, first, inverse = np.unique(sources, return_index=True, return_inverse=True)
    return Gather(first[inverse].ravel(), entropy.numel(), entropy.device)(entropy.flatten()).view_as(entropy)


def _router_losses(request: Request, plan: Plan, made: list[_Made]) -> Tensor:
    """A shared token counts once for each row that has it."""
    size = request.batch.batch_size
    tokens: list[list[Indices]] = [[np.zeros(0, np.int64)] for _ in schedule.split(plan.rows, size)]
    logits: list[tuple[Tensor, ...]] = []
    for call, given, outputs in made:
        if call.rows and outputs.router_logits:
            start = sum(len(earlier[0]) for earlier in logits)
            logits.append(outputs.router_logits)
            for row, path in zip(call.rows, given.paths[len(logits[-1][0])], strict=True):
                tokens[row.number // size].append(start + path)
    return router_losses(request.inspected.model, logits, [np.concatenate(each) for each in tokens])
