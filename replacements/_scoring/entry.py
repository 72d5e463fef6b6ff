"""The start of the rewritten logprob method: score the batch, or say why TRL has to."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from patcher import _flags
from replacements._engines.agreement import on_every_rank
from replacements._passes.batch import Batch
from replacements._passes.extras import read_extras
from replacements._passes.model_pass import ModelPass
from replacements._passes.sampling_masks import SAMPLING_MASK, checked_support
from replacements._reporting import savings
from replacements._scoring.eligibility import ROUTER_LOSS, inspect_for
from replacements._scoring.invariant import InvariantScorer, prove_invariance
from replacements._scoring.plan import make_plan
from replacements._scoring.scorer import Scored, Scorer
from replacements._scoring.scores import Scores, make_scores
from replacements._sequence.scorer import split_scoring
from replacements._step_aside import StepAside, leave_to_trl
from replacements._trainer.padded_scores import why_padding_counts


def score(
    trainer: Any,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None,
    compute_entropy: bool,
    *,
    temperature: float,
    autocast: bool,
    entropy_gradient: bool,
    **optional: Any,
) -> Scores | None:
    """What TRL's method returns, or None if its own code has to run.

    `autocast` and `entropy_gradient` say whether this release scores under the accelerator's autocast, and
    whether its entropy is differentiable. `optional` holds the method's other arguments.
    """
    with_router_loss = bool(optional.get(ROUTER_LOSS))
    entropy_will_train = entropy_gradient and getattr(trainer, "_entropy_bonus_enabled", False)
    with trainer.accelerator.autocast() if autocast else nullcontext():
        try:
            inspected = inspect_for(trainer, model, input_ids.device, optional)
            if not on_every_rank(inspected.engine, len(input_ids) > 0 and 0 < logits_to_keep < input_ids.size(1)):
                raise StepAside("the batch has no prompts or no completions")
            batch = Batch(
                input_ids,
                attention_mask,
                logits_to_keep,
                read_extras(inspected, input_ids, optional),
                why_padding_counts(trainer),
            )
            support = checked_support(inspected, optional.get(SAMPLING_MASK), input_ids, attention_mask, logits_to_keep)
            model_pass = ModelPass(inspected, temperature, entropy_will_train, with_router_loss, support)
            run = _prepared(trainer, model_pass, batch, batch_size or len(input_ids))
        except StepAside as reason:
            leave_to_trl(str(reason))
            savings.left_to_trl(input_ids)
            return None
        logprobs, entropy, router_loss = run()

    values = (logprobs, (entropy if entropy_gradient else entropy.detach()) if compute_entropy else None)
    return make_scores((*values, router_loss) if ROUTER_LOSS in optional else values, attention_mask, logits_to_keep)


def _prepared(trainer: Any, model_pass: ModelPass, batch: Batch, batch_size: int) -> Callable[[], Scored]:
    """Every decision is made here, so nothing has run if one of them is to step aside."""
    if _flags.current().sequence_parallel > 1 and (run := split_scoring(trainer, model_pass, batch, batch_size)):
        return run
    plan = make_plan(trainer, model_pass.inspected, batch, with_router_loss=model_pass.with_router_loss)
    if not _flags.current().batch_invariant:
        return lambda: Scorer(model_pass, batch, plan).run(batch_size)
    prove_invariance(model_pass, plan, batch.input_ids.device)
    return lambda: InvariantScorer(model_pass, batch, plan).run(batch_size)
