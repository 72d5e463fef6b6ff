"""One forward call of the model, which scores chosen positions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replacements._backends.base import FLOAT_DTYPES
from replacements._head.api import IGNORED_TARGET, check_targets, checked_activation
from replacements._head.function import score_tokens
from replacements._model.head import head_replaced, runs_in_float32
from replacements._model.inspected import FusedHead, Inspected, takes
from replacements._model.own_head import OwnHead
from replacements._model.swap import without_rotary_offsets
from replacements._passes.own_chunks import score_in_chunks
from replacements._passes.sampling_masks import logprobs_within
from replacements._reporting import savings
from replacements._selected.api import score_logits


class Feed(NamedTuple):
    """What the model is given, and where each scored token's state comes from and its score goes."""

    inputs: dict[str, Tensor]
    rows: Tensor
    positions: Tensor
    """Negative: counted from the end, since prompt tuning puts states in front."""
    targets: Tensor
    destinations: Tensor
    """Into the flattened [batch, completion] result."""
    scope: AbstractContextManager[None] = nullcontext()


def feed_without_scores(inputs: dict[str, Tensor], scope: AbstractContextManager[None] | None = None) -> Feed:
    nothing = inputs["input_ids"].new_zeros(0)
    return Feed(inputs, nothing, nothing, nothing, nothing, scope or nullcontext())


class PassResult(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    destinations: Tensor
    attention_mask: Tensor
    router_logits: tuple[Tensor, ...] = ()


_Outputs = tuple[tuple[Tensor, Tensor], Any]


class ModelPass(NamedTuple):
    inspected: Inspected
    temperature: float
    entropy_will_train: bool
    with_router_loss: bool
    support: Tensor | None = None
    """For each destination, the tokens that the sampler could have drawn there."""

    def run(self, feed: Feed, *, reduce_gradients: bool = True) -> PassResult:
        """Only a call whose gradients are to be reduced goes through DDP: every process makes as many of those."""
        savings.ran(feed.inputs["input_ids"])
        wrapped, model, head, modules = self.inspected
        options = {"use_cache": False} | ({"output_router_logits": True} if self.with_router_loss else {})
        through_engine = (reduce_gradients and torch.is_grad_enabled()) or self.inspected.engine.joint_backward
        call = partial(wrapped if through_engine else model, **feed.inputs, **options)
        with feed.scope, without_rotary_offsets(modules):
            if isinstance(head, FusedHead):
                scores, router_logits = self._fused(call, feed, head)
            elif isinstance(head, OwnHead):
                scores, router_logits = self._own_chunks(call, feed, head)
            else:
                scores, router_logits = self._own_logits(call, feed)
        return PassResult(*scores, feed.destinations, feed.inputs["attention_mask"], router_logits or ())

    def _fused(self, call: Callable[[], _Outputs], feed: Feed, head: FusedHead) -> _Outputs:
        linear, rule = head
        check_targets(feed.targets, linear.out_features)
        activation = checked_activation(rule.scale, rule.softcap, self.temperature)
        in_float32 = runs_in_float32(linear)

        def score(hidden: Tensor) -> tuple[Tensor, Tensor]:
            device = hidden.device
            states = hidden[feed.rows.to(device), feed.positions.to(device)]
            states, targets = states.float() if in_float32 else states, feed.targets.to(device)
            with torch.autocast(device.type, enabled=False) if in_float32 else nullcontext():
                whole = partial(score_tokens, states, linear.weight, linear.bias, targets, activation)
                if self.support is None or len(targets) == 0:
                    return whole(entropy_will_train=self.entropy_will_train)
                # The entropy is still over the whole vocabulary. The hint spares a product that only it could need.
                _, entropy = whole(entropy_will_train=True)
                candidates = self.support[feed.destinations].to(device)
                return logprobs_within(candidates, states, linear, targets, activation), entropy

        with head_replaced(self.inspected.model, linear, score):
            return call()

    def _own_chunks(self, call: Callable[[], _Outputs], feed: Feed, head: OwnHead) -> _Outputs:
        count = len(feed.targets)

        def score(hidden: Tensor) -> tuple[Tensor, Tensor]:
            states, targets = hidden[feed.rows.to(hidden.device), feed.positions.to(hidden.device)], feed.targets
            if count == 0:  # The head still runs, so that its parameters get their gradient of zero.
                states, targets = hidden[0, -1:], targets.new_zeros(1)
            logprobs, entropy = score_in_chunks(self.inspected.model, head, states, targets, self.temperature)
            return logprobs[:count], entropy[:count]

        with self.inspected.states_given_to(score):
            return call()

    def _own_logits(self, call: Callable[..., Any], feed: Feed) -> _Outputs:
        needed = -int(feed.positions.min()) if len(feed.positions) else 1
        output = call(**{"logits_to_keep": needed} if takes(self.inspected.model, "logits_to_keep") else {})
        logits = output.logits if output.logits.dtype in FLOAT_DTYPES else output.logits.float()
        rows, positions, chosen = (each.to(logits.device) for each in (feed.rows, feed.positions, feed.targets))
        targets = chosen.new_full(logits.shape[:2], IGNORED_TARGET).index_put_((rows, positions), chosen)
        logprobs, entropy = score_logits(logits, targets, temperature=self.temperature, entropy=True)
        assert entropy is not None
        return (logprobs[rows, positions], entropy[rows, positions]), getattr(output, "router_logits", None)
