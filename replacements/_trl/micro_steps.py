"""Stands for transformers' `training_step`, and decides whether its micro-batch may wait for later ones."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _flags, _status
from replacements._distributed.agreement import agreed_by_all, is_single_process
from replacements._distributed.sharding import have_gradient_hooks
from replacements._model.modules import Modules
from replacements._model.swap import swapped
from replacements._probes.inspector import require_known_code
from replacements._step.parameter_watch import ParameterWatch
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import as_in_micro_step
from replacements._step.rules import Rules, report_not_rearranged
from replacements._step.step import Step
from replacements._step_aside import StepAside, require, step_aside_if, unless_trusted, why_not
from replacements._trl import balancing, loss_terms, overrides, release, requests, sequence_parallel
from replacements._trl.bytecode import mentions_of
from replacements._trl.overrides import LOOP_METHODS, is_defined_in, overridden, why_untested
from replacements._trl.state import state_of

# Reading these of a parameter shows nothing that a backward pass changes.
_DESCRIPTIONS = {"device", "dtype", "ndim", "numel", "requires_grad", "shape", "size", "__hash__"}
_OUTSIDE = "the micro-step ran outside the trainer's own loop"
_BLIND_TO_GRADIENTS = "that uses no gradient, and nothing that the loss returns or logs"


def micro_step(
    trainer: Trainer, training_step: Callable[..., Tensor], /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """A micro-step that waits gives a loss of zero, and the last the sum."""
    state = state_of(trainer)
    if (step := state.step) is None or step.remaining < 1:
        report_not_rearranged(_OUTSIDE)
        _status.report_off(_OUTSIDE, "balancing")
        step = Step(trainer, state.history, 1)
        step.may_wait = False
    run = functools.partial(training_step, model, inputs, *args, **kwargs)
    with swapped("step", [(state, step)]), step.watch.paused() if step.watch else nullcontext():
        if step.may_wait is None:
            step.may_balance = balancing.may_balance(trainer)
            step.may_wait = _may_wait(trainer, model, step)
        if step.may_wait or _flags.current().sequence_parallel > 1:
            items = args[0] if args else kwargs.get("num_items_in_batch")
            loss = _wait_or_train(trainer, step, model, inputs, _rules(trainer, step, model, run, items))
        else:
            loss = _train_at_once(trainer, step, run)
    step.is_under_way = not trainer.accelerator.sync_gradients
    return loss


def _train_at_once(trainer: Trainer, step: Step, run: Callable[[], Tensor]) -> Tensor:
    """As stock TRL does. We only note the micro-batch, whose advantages tell which rows should be idle."""
    prepare = trainer._prepare_inputs

    def noting(inputs: Any) -> Inputs:
        step.inputs = prepare(inputs)
        return step.inputs

    with swapped("_prepare_inputs", [(trainer, noting)]), swapped("inputs", [(step, None)]):
        return run()


def _wait_or_train(trainer: Trainer, step: Step, model: nn.Module, inputs: Any, rules: Rules) -> Tensor:
    if not step.is_waiting:  # As `training_step` begins, since generation has to see it.
        if not state_of(trainer).inspector.is_training(model):
            model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
    step_before = trainer._step
    prepared = trainer._prepare_inputs(inputs)
    step.add(prepared, rules, step_before)
    if step.may_wait and step.remaining > 1 and _next_micro_step_continues(trainer, prepared):
        return torch.zeros((), device=trainer.args.device)
    return step.train()


def _rules(trainer: Trainer, step: Step, model: nn.Module, run: Callable[[], Tensor], items: Any) -> Rules:
    plan = functools.partial(requests.plan_for_the_loss, trainer, model)
    grouping = functools.partial(loss_terms.require_free_grouping, trainer)
    unknown, group = overrides.unknown_loss(trainer), sequence_parallel.group_if_asked_for(trainer)
    unobserved = functools.partial(_require_unobserved_gradients, trainer)
    portability = functools.partial(balancing.portability, trainer) if step.may_balance else None
    return Rules(model, run, items, plan, grouping, unobserved, portability, unknown, group)


def _next_micro_step_continues(trainer: Trainer, prepared: Inputs) -> bool:
    """Whether it is sure to come, before the optimizer steps, and to be served from the same generation batch."""
    if trainer.accelerator.sync_gradients or trainer.control.should_epoch_stop or trainer.control.should_training_stop:
        return False
    last = (trainer._buffered_inputs or [prepared])[-release.micro_batch_stride(trainer) :]
    return trainer.model.training and not any(prepared is each for each in last)


def _may_wait(trainer: Trainer, model: nn.Module, step: Step) -> bool:
    def check() -> None:
        require("head" not in disabled, _flags.needs("merging"))
        needs_only_scores = "that leaves the model and its gradients alone"
        step_aside_if(unless_trusted(overrides.users_loss(trainer), needs_only_scores))
        step_aside_if(unless_trusted(overridden(trainer, *LOOP_METHODS), _BLIND_TO_GRADIENTS))
        step_aside_if(state.history.why_not_merged)
        _require_known_loop(trainer)
        if step.remaining > 1:
            structure = state.inspector.structure_of(model)
            require_known_code(structure)
            _require_unobserved_gradients(trainer, structure.modules)

    disabled, state = _flags.current().disable, state_of(trainer)
    is_of_use = step.may_balance or not disabled >= {"batching", "merging"}
    if reason := why_not(lambda: agreed_by_all(check)) if is_of_use else _status.SWITCHED_OFF:
        report_not_rearranged(reason)
        _status.report_off(reason, *["balancing"] * step.may_balance)
    return reason is None


def _require_known_loop(trainer: Trainer) -> None:
    if untested := why_untested(trainer, *LOOP_METHODS):
        has_buffer = hasattr(trainer, "_step") and isinstance(getattr(trainer, "_buffered_inputs", 0), list | None)
        require(has_buffer, f"{untested}, which does not buffer micro-batches in a way that we know")
    if untested := why_untested(trainer, "training_step"):
        if shared := _written_by_the_loss(trainer):
            raise StepAside(f"{untested}, which reads the loss's {min(shared)}")
        # It may look at gradients on one rank only.
        has_run = state_of(trainer).history.run.steps
        require(is_single_process() or has_run, f"{untested}, which is watched for a step first")
    if release.release_of(trainer).within("<0.17"):
        raise StepAside("TRL 0.16 generates in every micro-step, and its loss is a mean over each micro-batch")


def _require_unobserved_gradients(trainer: Trainer, modules: Modules) -> None:
    """Raises StepAside if anything could see a gradient before the optimizer step has all of it."""
    accelerator = trainer.accelerator
    require(not have_gradient_hooks(modules.trained_parameters), loss_terms.GRADIENT_HOOKS)
    require(is_defined_in(accelerator.backward, "accelerate.accelerator"), "the accelerator's backward was replaced")
    for callback in trainer.callback_handler.callbacks:
        if not is_defined_in(callback.on_substep_end, "transformers.trainer_callback"):
            step_aside_if(unless_trusted(f"{type(callback).__name__} runs between micro-steps", _BLIND_TO_GRADIENTS))
    require(not getattr(trainer.model_wrapped, "static_graph", False), "DDP's static graph expects every backward pass")
    # Older releases of accelerate do not tell DeepSpeed when to step, so it steps after so many backward passes.
    if (engine := getattr(accelerator, "deepspeed_engine_wrapped", None)) is not None:
        is_told = "sync_gradients" in inspect.signature(engine.backward).parameters
        require(is_told, "this accelerate lets DeepSpeed count the micro-steps")


def _written_by_the_loss(trainer: Trainer) -> set[str]:
    """The attributes and metrics that TRL's `training_step` mentions, and that a waiting loss has not yet written."""
    stock = trainer._patcher_stock_methods
    step = mentions_of(stock["training_step"])
    losses = [mentions_of(stock[name]) for name in ("compute_loss", "_compute_loss") if name in stock]
    shared = {name for loss in losses for name in step.names & loss.stored | step.strings & loss.strings}
    return shared - {"train", "eval"}


def around_micro_step(trainer: Trainer, step: Step, training_step: Callable[[], Tensor]) -> Tensor:
    """Runs TRL's own `training_step`, which reaches `micro_step`. An untested one may do more than that."""
    history, untested = state_of(trainer).history, why_untested(trainer, "training_step")
    if not untested:
        return training_step()

    def catch_up(ends_step: bool) -> None:
        with as_in_micro_step(trainer, {}, ends_step), torch.enable_grad():
            step.catch_up()

    def before_use(name: str) -> None:
        if name not in _DESCRIPTIONS and step.is_under_way and (step.may_wait or not history.why_not_merged):
            catch_up(ends_step=False)
            step.may_wait = False
            history.why_not_merged = f"{untested}, which touches gradients or weights between micro-steps"
            history.run.retract("batching", "merging")
            report_not_rearranged(history.why_not_merged)

    with ParameterWatch(before_use) as watch, swapped("watch", [(step, watch)]):
        loss = training_step()
    if trainer.accelerator.sync_gradients:  # It may have passed over the last micro-step.
        catch_up(ends_step=True)
    if step.may_wait is None:
        report_not_rearranged(f"{untested}, which does not hand on to transformers' in a way that we know")
    return loss
