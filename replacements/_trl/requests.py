"""Turns a call of TRL's logprob method into a request to the scorer."""

from collections.abc import Callable

from torch import nn

from patcher import _flags, _status
from replacements._distributed.agreement import on_every_rank
from replacements._layouts.towers import PictureMemory
from replacements._scoring import extras
from replacements._scoring.plan import Plan
from replacements._scoring.request import Batch, Request
from replacements._scoring.sampling_masks import SAMPLING_MASK, checked_support
from replacements._step.arguments import ROUTER_LOSS, Arguments
from replacements._step.protocol import Inputs, Trainer
from replacements._step_aside import StepAside, require
from replacements._trl import loss_terms, overrides, planning, release, sequence_parallel
from replacements._trl.eligibility import inspect_for
from replacements._trl.state import state_of


def make_request(trainer: Trainer, asked: Arguments, loss_inputs: Inputs | str) -> Request:
    """Raises StepAside if TRL's own scoring has to run.

    `loss_inputs` are those of the loss that the scores are for, or the reason why no row may be skipped.
    """
    state, input_ids, width, optional = state_of(trainer), asked.input_ids, asked.completion_width, asked.optional
    inspected = inspect_for(trainer, asked.model, input_ids.device, optional)
    has_both = on_every_rank(inspected.engine, len(input_ids) > 0 and 0 < width < input_ids.size(1))
    require(has_both, "the batch has no prompts or no completions")
    others = extras.read_extras(inspected, input_ids, optional)
    support = checked_support(inspected, optional.get(SAMPLING_MASK), input_ids, asked.attention_mask, width)
    with_router_loss, invariant = bool(optional.get(ROUTER_LOSS)), _flags.current().batch_invariant
    multiple = 1 if invariant else getattr(trainer, "pad_to_multiple_of", None) or 1
    return Request(
        inspected,
        Batch(input_ids, asked.attention_mask, width, asked.batch_size, others, support, multiple),
        state.pictures or PictureMemory(),
        asked.temperature,
        asked.entropy_will_train,
        with_router_loss,
        idle=_idle_rows(trainer, loss_inputs) if asked.gradient else "no row has a gradient",
        on_idle_gradient=_on_idle_gradient(trainer),
        needs_backward=state.chunk is None or state.chunk.needs_backward,
        why_padding_counts=loss_terms.why_padding_counts(trainer),
        padding_pins_rows=release.loss_counts_padding(trainer),
        # Under batch invariance a row must take the same route in every pass, those without the router's loss too.
        for_router=with_router_loss or (invariant and getattr(trainer, "aux_loss_enabled", False)),
        ranks_entropies=getattr(trainer, "top_entropy_quantile", 1) < 1,
    )


def plan_for_the_loss(trainer: Trainer, model: nn.Module, inputs: Inputs, batch_size: int) -> tuple[Request, Plan]:
    """For the call that TRL's loss would make, if these rows were one batch."""
    optional = {name: inputs.get(name) for name in (*extras.KNOWN, SAMPLING_MASK)}
    optional[ROUTER_LOSS] = getattr(trainer, "aux_loss_enabled", False)
    try:
        request = make_request(trainer, Arguments.of(model, inputs, batch_size, optional), inputs)
        request = request._replace(group=sequence_parallel.group_if_asked_for(trainer))
        return request, planning.make_plan(trainer, request)
    except StepAside:  # The scoring call will meet this reason again, and report it under `head`.
        raise StepAside(_flags.needs("merging")) from None


def inputs_of_the_loss(trainer: Trainer, rows: int) -> Inputs | str:
    """The micro-batch whose loss has asked for the scores, or the reason why there is none."""
    state, is_unknown = state_of(trainer), overrides.unknown_loss(trainer)
    call, chunk = state.loss_call, state.chunk
    if call is not None and call.return_outputs and not is_unknown:
        return "return_outputs hands the scores to the caller"
    inputs = call.inputs if call else None
    if inputs is None and is_unknown:
        inputs = chunk.running if chunk else state.step.inputs if state.step else None
    if inputs is None:
        return "the scores were asked for outside compute_loss"
    return inputs if len(inputs.get("completion_mask", ())) == rows else "the loss scores other rows than its batch's"


def _idle_rows(trainer: Trainer, inputs: Inputs | str) -> list[bool] | str:
    try:
        return inputs if isinstance(inputs, str) else loss_terms.idle_rows(trainer, inputs)
    except StepAside as reason:
        return str(reason)


def _on_idle_gradient(trainer: Trainer) -> Callable[[int], None] | None:
    """None under the loss of a tested release, whose idle rows are certain to get no gradient."""
    whose = overrides.overridden(trainer, *overrides.LOSS_METHODS) or overrides.unknown_loss(trainer)
    history = state_of(trainer).history

    def stop_skipping(rows: int) -> None:
        history.why_not_skipped = f"{whose}, which trains on rows without an advantage"
        history.savings.count(skipped=-rows)
        history.run.retract("skipping")
        _status.report_off(history.why_not_skipped, "skipping")

    return stop_skipping if whose else None
