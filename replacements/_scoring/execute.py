"""Makes the model calls that the scheduler plans, and puts their scores back into TRL's shape."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from replacements._distributed.agreement import largest
from replacements._model import checkpoints
from replacements._model.memory import keep_freed_host_memory
from replacements._packing.attention import KVCache
from replacements._packing.prefix_tree import PrefixTree
from replacements._scoring import inputs, schedule
from replacements._scoring.features import Plan
from replacements._scoring.inputs import ModelInputs
from replacements._scoring.model_call import Outputs, call_model
from replacements._scoring.request import Batch, Request, Scored
from replacements._scoring.router_loss import router_losses
from replacements._scoring.schedule import Call, Row

_Made = tuple[Call, ModelInputs, Outputs]


def execute(request: Request, plan: Plan, chunks: Sequence[Sequence[Row]]) -> Scored:
    """`chunks` holds all of the plan's rows, in order."""
    if request.batch.input_ids.is_cpu:
        keep_freed_host_memory()
    # Under batch invariance many calls meet in one backward pass, and a cached prompt needs its graph.
    with checkpoints.non_reentrant(request.inspected.modules) if plan.policy.batch_invariant else nullcontext():
        made = [each for rows in chunks for each in _run(request, plan, schedule.calls(rows, plan.policy, largest))]

    trained = {row.number for call, _, _ in made if call.gradient for row in call.rows}
    skipped = sum(not row.trains and row.number not in trained for row in plan.rows)
    tokens = sum(given.tensors["input_ids"].numel() for _, given, _ in made)
    work = Counter(tokens=tokens, calls=len(made), skipped=skipped)
    # A prefill's gradient comes through its cache. DDP also expects one at the output of the call that it saw.
    scoring = [each for each in made if not each[0].prefill or request.needs_backward]
    destinations = [given.destinations for _, given, _ in scoring]
    logprobs = _spread(request.batch, destinations, [outputs.logprobs for _, _, outputs in scoring])
    entropy = _spread(request.batch, destinations, [outputs.entropy for _, _, outputs in scoring])
    noisy = request.inspected.has_dropout
    if request.ranks_entropies and not (plan.why_rows_stay or plan.policy.batch_invariant or noisy):
        entropy = _tied(entropy, plan.rows)
    if plan.policy.gradient and not request.needs_backward and not logprobs.requires_grad:
        logprobs.requires_grad_()  # The trainer still calls `backward` on its loss.
    return Scored(logprobs, entropy, _router_losses(request, plan, made) if request.with_router_loss else None, work)


def _run(request: Request, plan: Plan, calls: list[Call]) -> list[_Made]:
    made: list[_Made] = []
    cache: KVCache = {}
    first_to_train = next((call for call in calls if call.gradient), None)
    for call in calls:
        cache = {} if call.prefill else cache
        if not (call.rows or call.prefill):
            given = inputs.stand_in(request)
        elif plan.policy.layout == "padded":
            numbers = [row.number for row in call.rows]
            given = inputs.padded(
                request, numbers, keep_padding=plan.keep_padding, may_avoid_cudnn=plan.may_avoid_cudnn
            )
        else:
            given = inputs.packed(request, call, cache, share=plan.policy.layout == "shared")
        # One call for each backward pass goes through DDP, so ranks with other rows still make the same collectives.
        through_engine = call is first_to_train or request.inspected.engine.joint_backward
        with torch.set_grad_enabled(call.gradient):
            outputs = call_model(request, given, through_engine=through_engine)
        made.append((call, given._replace(scope=nullcontext()), outputs))  # The scope would keep its KV cache.
        if plan.policy.gradient and not call.gradient:
            torch.clear_autocast_cache()  # See `with_gradient`.
    return made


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
    return entropy.take(torch.as_tensor(first[inverse], device=entropy.device)).view_as(entropy)


def _router_losses(request: Request, plan: Plan, made: list[_Made]) -> Tensor:
    """Under a router loss nothing is shared or skipped, so the calls hold each row's tokens once, in order."""
    made = [each for each in made if each[0].rows]
    masks = [given.tensors["attention_mask"] for _, given, _ in made]
    sizes = [0] * len(schedule.split(plan.rows, request.batch.batch_size))
    for (call, _, _), mask in zip(made, masks, strict=True):
        for row in call.rows:
            length = mask.size(1) if plan.policy.layout == "padded" else len(row.tokens)
            sizes[row.number // request.batch.batch_size] += length
    logits = [outputs.router_logits for _, _, outputs in made]
    return router_losses(request.inspected.model, logits, [mask.flatten() for mask in masks], sizes)
