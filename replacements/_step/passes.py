"""Runs the trainer's loss on chunks of micro-batches.

transformers' own `training_step` runs once for each chunk, with a `compute_loss` that sums the trainer's own over the
chunk's micro-batches. So an engine sees ordinary forward and backward passes, and the loss its usual micro-batches.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from replacements._distributed.engine import engine_of
from replacements._model.random_streams import RandomStreams
from replacements._model.swap import swapped
from replacements._scoring.plan import Plan
from replacements._step import regrouping, retry
from replacements._step.chunk import Returned, RunningChunk
from replacements._step.history import History
from replacements._step.loss_check import watch_loss
from replacements._step.parameter_watch import ParameterWatch
from replacements._step.protocol import Inputs, Trainer
from replacements._step.regrouping import MicroBatch
from replacements._step.rules import Rules, report_not_rearranged
from replacements._step.savings import train_metrics


class Job(NamedTuple):
    """One backward pass."""

    micro_batches: list[MicroBatch]
    merged: Inputs | None = None
    own: bool = True
    """Under sequence parallelism a rank also works on the micro-batches of the others."""
    plan: Plan | None = None
    hosted_rows: int | None = None
    """Set for rows that balancing has brought here. Fillers follow them."""


class Trained(NamedTuple):
    total: Tensor
    """What transformers' `training_step` returned."""
    scale: Tensor | None
    """Set if the total is not the one to log: the factor that `training_step` applies to a loss."""
    losses: list[Tensor]
    returned: list[Returned]


class Passes:
    def __init__(
        self,
        trainer: Trainer,
        history: History,
        rules: Rules,
        waiting: list[MicroBatch],
        parameters: Callable[[], list[nn.Parameter]],
    ) -> None:
        self._trainer, self._history, self._rules, self._parameters = trainer, history, rules, parameters
        self.waiting = waiting
        self._watch: ParameterWatch | None = None
        self.is_merged = False
        self.chunk: RunningChunk | None = None
        self.replayed: Returned | None = None
        """What the logprob method is to return, call by call, in place of running the model."""

    def unwatched(self) -> AbstractContextManager[None]:
        """For our scorer, inside a loss that is being watched."""
        return self._watch.paused() if self._watch else nullcontext()

    def note(self, deed: str) -> None:
        """The loss does something that merging cannot serve."""
        if self._rules.unknown_loss and not self._history.why_not_merged:
            self._history.why_not_merged = f"{self._rules.unknown_loss}, which {deed}"
            self._history.run.retract("batching", "merging")
            report_not_rearranged(self._history.why_not_merged)

    def train(self, job: Job, *, is_last: bool) -> Trained:
        ends_step = is_last and self._trainer.accelerator.sync_gradients
        with nullcontext() if is_last else self._accumulating():
            return self._backward_pass(job, ends_step)

    @torch.no_grad()
    def score(self, job: Job) -> list[Returned]:
        """For rows that get no gradient. Only the loss knows how it asks for their scores."""
        trainer, chunk = self._trainer, RunningChunk(job.merged, False, hosted_rows=job.hosted_rows)
        with swapped("chunk", [(self, chunk)]), trainer.compute_loss_context_manager():
            for each in job.micro_batches:
                with regrouping.as_in_micro_step(trainer, each.attributes, False):
                    self._loss(self._rules.model, chunk, each.inputs, self._options)
        return chunk.returned

    def replay(self, returned: list[Returned], order: list[int] | None, snapshot: retry.Snapshot) -> list[Tensor]:
        """Runs TRL's loss again, on its own micro-batches and the scores that they got. No model runs.

        Most of its metrics are means of micro-batch means, so those of the regrouped micro-batches are thrown away.
        """
        trainer, losses = self._trainer, []
        metrics, streams = train_metrics(trainer), RandomStreams(trainer.accelerator.device)
        logged = {name: list(values) for name, values in metrics.items()}
        snapshot.restore()
        restored, ends_step = {name: len(it) for name, it in metrics.items()}, trainer.accelerator.sync_gradients
        for each, scores in zip(self.waiting, regrouping.in_trls_order(returned, order, self.waiting), strict=True):
            is_last = ends_step and each is self.waiting[-1]
            with swapped("replayed", [(self, scores)]), regrouping.as_in_micro_step(trainer, each.attributes, is_last):
                losses.append(trainer.compute_loss(self._rules.model, each.inputs, **self._options))
        # What the loss has not logged again came from elsewhere, such as a hook in the model.
        metrics.update({name: it for name, it in logged.items() if len(metrics.get(name, ())) == restored.get(name, 0)})
        streams.restore()
        return losses

    def to_log(self, losses: list[Tensor], scale: Tensor) -> Tensor:
        """What stock's micro-steps would have added to the logged loss."""
        factor, *values = torch.stack([each.float().reshape(()) for each in (scale, *losses)]).tolist()
        scaled, trainer = [factor * each for each in values], self._trainer
        is_filtered = trainer.args.logging_nan_inf_filter
        return torch.full_like(
            scale, self._history.logged_loss.increase_by(trainer, scaled) if is_filtered else sum(scaled)
        )

    @property
    def _options(self) -> dict[str, Any]:
        return {"num_items_in_batch": self._rules.num_items_in_batch}

    def _backward_pass(self, job: Job, ends_step: bool) -> Trained:
        trainer, model = self._trainer, self._rules.model
        # The optimizer tells a gradient of zero from none, and other ranks would wait for this one.
        needs_backward = model is not trainer.model or engine_of(model).joint_backward
        needs_backward = needs_backward or (ends_step and all(each.grad is None for each in self._parameters()))
        plan = job.plan and job.plan._replace(policy=job.plan.policy._replace(needs_backward=needs_backward))
        chunk, losses = RunningChunk(job.merged, needs_backward, plan, job.hosted_rows), list[Tensor]()
        is_logged = job.hosted_rows is None

        def summed_loss(model: nn.Module, _: object, **options: Any) -> Tensor:
            nonlocal is_logged
            stand_ins.close()
            for each in job.micro_batches:
                is_last = ends_step and each is job.micro_batches[-1]
                with regrouping.as_in_micro_step(trainer, each.attributes, is_last):
                    losses.append(self._loss(model, chunk, each.inputs, options))
            total = sum(losses[1:], losses[0])
            if job.hosted_rows == 0:  # A router's loss would count the filler.
                total = total * 0
            if is_logged and len(self.waiting) > 1 and trainer.args.logging_nan_inf_filter:
                is_logged = bool(total.isfinite())
            if not is_logged:  # With the value 1 and the same gradient, it comes back as the factor on a loss.
                total = total.clone()
                total.detach().fill_(1)
            return total

        with ExitStack() as stand_ins, swapped("chunk", [(self, chunk)]):
            # The micro-steps have prepared the inputs, and put the model into training mode.
            stand_ins.enter_context(swapped("train", [(model, lambda: None)]))
            stand_ins.enter_context(swapped("_prepare_inputs", [(trainer, lambda inputs: inputs)]))
            stand_ins.enter_context(swapped("compute_loss", [(trainer, summed_loss)]))
            with regrouping.as_in_micro_step(trainer, {}, ends_step):
                total = self._rules.training_step()
        return Trained(total, None if is_logged else total, [each.detach() for each in losses], chunk.returned)

    def _loss(self, model: nn.Module, chunk: RunningChunk, inputs: Inputs, options: dict[str, Any]) -> Tensor:
        if self._rules.unknown_loss is None:
            chunk.begin(inputs)
            return self._trainer.compute_loss(model, inputs, **options)
        # Micro-batches are views of one tensor, and share its version counter. With a counter of its own, an edit in
        # place to one does not make autograd refuse the graph of another.
        inputs.update({name: it.data for name, it in inputs.items() if regrouping.is_plain_rows(it)})
        chunk.begin(inputs)
        with watch_loss(self.note, is_merged=self.is_merged) as watch, swapped("_watch", [(self, watch)]):
            return self._trainer.compute_loss(model, inputs, **options)

    def _accumulating(self) -> AbstractContextManager[None]:
        """Holds back the reduction of gradients, where the trainer's loop would for an earlier micro-step."""
        accelerator, model = self._trainer.accelerator, self._rules.model
        every_pass = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or len(self.waiting) == 1
        # Under DDP we hold back regardless: reducing early saves no memory there, and changes no gradient.
        hold = not (every_pass or self._trainer.is_deepspeed_enabled) or isinstance(model, DistributedDataParallel)
        return accelerator.no_sync(model) if hold and accelerator.sync_gradients else nullcontext()
