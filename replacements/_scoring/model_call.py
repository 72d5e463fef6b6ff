"""One forward call of the model, which scores chosen positions."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replacements._distributed.ulysses import Split
from replacements._model.head import FusedHead, head_replaced, runs_in_float32, vocabulary_of
from replacements._model.inspected import takes
from replacements._model.own_head import OwnHead
from replacements._model.patch import Forward, ModelPatch
from replacements._model.swap import without_own_router_loss, without_rotary_offsets
from replacements._ops.head.api import IGNORED_TARGET, check_targets, checked_activation
from replacements._ops.head.function import score_tokens
from replacements._ops.selected.api import score_logits
from replacements._scoring.inputs import ModelInputs
from replacements._scoring.own_chunks import score_in_chunks
from replacements._scoring.request import Request
from replacements._scoring.sampling_masks import logprobs_within


class Outputs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    router_logits: tuple[Tensor, ...]


def call_model(request: Request, inputs: ModelInputs, *, through_engine: bool) -> Outputs:
    if inputs.split is not None:
        return _own_slice(request, inputs, inputs.split, through_engine)
    inspected, head = request.inspected, request.inspected.head
    options = {"use_cache": False} | ({"output_router_logits": True} if request.with_router_loss else {})
    forward = partial(inspected.wrapped if through_engine else inspected.model, **inputs.tensors, **options)
    changes = partial(without_rotary_offsets, inspected.modules), partial(without_own_router_loss, inspected.modules)
    with (inputs.patch + ModelPatch(changes=changes)).applied(inspected.modules if torch.is_grad_enabled() else None):
        if isinstance(head, FusedHead):
            scores, router_logits = _fused(request, inputs, forward, head)
        elif isinstance(head, OwnHead):
            scores, router_logits = _own_chunks(request, inputs, forward, head)
        else:
            scores, router_logits = _own_logits(request, inputs, forward)
    return Outputs(scores[0], scores[1], router_logits or ())


def _own_slice(request: Request, whole: ModelInputs, split: Split, through_engine: bool) -> Outputs:
    """Runs this rank's slice, and collects the whole row's outputs from the group."""
    # Each state already has its target, the next token of its row, so a cut separates no pair.
    in_slice = whole.positions + split.total - split.start
    own = ((in_slice >= 0) & (in_slice < split.length)).nonzero().squeeze(1)
    scored = whole.rows[own], in_slice[own] - split.length, whole.targets[own], whole.destinations[own]
    inputs = ModelInputs(split.own_slice(whole.tensors), *scored, whole.patch)
    part = call_model(request, inputs, through_engine=through_engine)
    logprobs, entropy = (split.summed(each.new_zeros(len(in_slice)).index_copy(0, own, each)) for each in part[:2])
    return Outputs(logprobs, entropy, tuple(map(split.joined, part.router_logits)))


def _fused(request: Request, inputs: ModelInputs, forward: Forward, head: FusedHead) -> Any:
    linear, rule = head
    check_targets(inputs.targets, vocabulary_of(linear))
    activation = checked_activation(rule.scale, rule.softcap, request.temperature)
    in_float32, support = runs_in_float32(linear), request.batch.support

    def score(hidden: Tensor) -> tuple[Tensor, Tensor]:
        device = hidden.device
        states = hidden[inputs.rows.to(device), inputs.positions.to(device)]
        states, targets = states.float() if in_float32 else states, inputs.targets.to(device)
        with torch.autocast(device.type, enabled=False) if in_float32 else nullcontext():
            whole = partial(score_tokens, states, linear.weight, linear.bias, targets, activation)
            if support is None or len(targets) == 0:
                return whole(entropy_will_train=request.entropy_will_train)
            # The entropy is still over the whole vocabulary. With the hint, no gradient is prepared for the logprobs.
            _, entropy = whole(entropy_will_train=True)
            candidates = support[inputs.destinations].to(device)
            return logprobs_within(candidates, states, linear, targets, activation), entropy

    with head_replaced(request.inspected.model, linear, score):
        return forward()


def _own_chunks(request: Request, inputs: ModelInputs, forward: Forward, head: OwnHead) -> Any:
    count = len(inputs.targets)

    def score(hidden: Tensor) -> tuple[Tensor, Tensor]:
        states, targets = hidden[inputs.rows.to(hidden.device), inputs.positions.to(hidden.device)], inputs.targets
        if count == 0:  # The head still runs, so that its parameters get their gradient of zero.
            states, targets = hidden[0, -1:], targets.new_zeros(1)
        logprobs, entropy = score_in_chunks(request.inspected.model, head, states, targets, request.temperature)
        return logprobs[:count], entropy[:count]

    with request.inspected.states_given_to(score):
        return forward()


def _own_logits(request: Request, inputs: ModelInputs, forward: Forward) -> Any:
    needed = -int(inputs.positions.min()) if len(inputs.positions) else 1
    output = forward(**{"logits_to_keep": needed} if takes(request.inspected.model, "logits_to_keep") else {})
    logits = output.logits
    rows, positions, chosen = (each.to(logits.device) for each in (inputs.rows, inputs.positions, inputs.targets))
    targets = chosen.new_full(logits.shape[:2], IGNORED_TARGET).index_put_((rows, positions), chosen)
    logprobs, entropy = score_logits(logits, targets, request.temperature)
    return (logprobs[rows, positions], entropy[rows, positions]), getattr(output, "router_logits", None)
