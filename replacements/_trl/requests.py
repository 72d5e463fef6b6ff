"""Turns a call of TRL's logprob method into a request to the scorer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher import _flags
from replacements._distributed.agreement import on_every_rank
from replacements._distributed.sharding import whole_shape
from replacements._packing.towers import PictureMemory
from replacements._scoring import extras
from replacements._scoring.budget import Reserve
from replacements._scoring.request import Batch, Request
from replacements._scoring.samples import Samples
from replacements._scoring.sampling_masks import SAMPLING_MASK, checked_support
from replacements._step_aside import StepAside, why_not
from replacements._trl import loss_terms, release
from replacements._trl.eligibility import ROUTER_LOSS, inspect_for, read_by_its_own_loss
from replacements._trl.loss_terms import why_padding_counts
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.state import state_of

_ADAM_BYTES = 8


class Arguments(NamedTuple):
    model: nn.Module
    input_ids: Tensor
    attention_mask: Tensor
    completion_width: int
    batch_size: int
    optional: dict[str, Any]
    """The method's other arguments."""
    temperature: float = 1.0
    entropy_will_train: bool = False
    gradient: bool = True

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs, batch_size: int, optional: dict[str, Any]) -> "Arguments":
        """Those that TRL's loss would pass for these rows."""
        ids, mask = (torch.cat([inputs[f"prompt_{it}"], inputs[f"completion_{it}"]], 1) for it in ("ids", "mask"))
        return cls(model, ids, mask, inputs["completion_ids"].size(1), batch_size, optional)

    def for_rows(self, inputs: Inputs) -> "Arguments":
        """The same call, for other rows."""
        given = {name: value for name, value in self.optional.items() if value is not None}
        optional = {name: value if name == ROUTER_LOSS else inputs.get(name) for name, value in given.items()}
        rows = self.of(self.model, inputs, len(self.input_ids), optional)
        return rows._replace(
            temperature=self.temperature, entropy_will_train=self.entropy_will_train, gradient=self.gradient
        )

    def holds(self, other: "Arguments", first_row: int) -> bool:
        """Whether `other` asks for the rows from `first_row` on, from the same model and with the same settings."""
        count, width = other.input_ids.shape
        ours = torch.stack(
            [each[first_row : first_row + count, :width] for each in (self.input_ids, self.attention_mask)]
        )
        same_rows = torch.equal(ours, torch.stack([other.input_ids, other.attention_mask]))
        return same_rows and self._settings() == other._settings()

    def _settings(self) -> tuple[object, ...]:
        given = {name: name != ROUTER_LOSS or value for name, value in self.optional.items() if value is not None}
        prompt_width = self.input_ids.size(1) - self.completion_width
        return self.model, prompt_width, self.batch_size, given, self.temperature, self.gradient


def make_request(trainer: Trainer, arguments: Arguments, loss_inputs: Inputs | list[bool] | str) -> Request:
    """Raises StepAside if TRL's own scoring has to run.

    `loss_inputs` are those of the loss that the scores are for, or the reason why other code may see the scores.
    A list names the idle rows outright.
    """
    model, input_ids, attention_mask, width, batch_size, optional, temperature, entropy_will_train, gradient = arguments
    inspected = inspect_for(trainer, model, input_ids.device, optional)
    if not on_every_rank(inspected.engine, len(input_ids) > 0 and 0 < width < input_ids.size(1)):
        raise StepAside("the batch has no prompts or no completions")
    others = extras.read_extras(inspected, input_ids, optional)
    support = checked_support(inspected, optional.get(SAMPLING_MASK), input_ids, attention_mask, width)
    with_router_loss, chunk = bool(optional.get(ROUTER_LOSS)), state_of(trainer).chunk
    # Under batch invariance a row must take the same route in every pass, those without the router's loss too.
    routed = with_router_loss or (_flags.current().batch_invariant and getattr(trainer, "aux_loss_enabled", False))
    multiple = 1 if _flags.current().batch_invariant else getattr(trainer, "pad_to_multiple_of", None) or 1
    return Request(
        inspected,
        Batch(input_ids, attention_mask, width, batch_size, others, support, multiple),
        state_of(trainer).pictures or PictureMemory(),
        temperature,
        entropy_will_train,
        with_router_loss,
        idle=loss_terms.idle_rows(trainer, loss_inputs) if gradient else "no row has a gradient",
        needs_backward=chunk is None or chunk.needs_backward,
        why_padding_counts=why_padding_counts(trainer),
        padding_pins_rows=release.loss_counts_padding(trainer),
        why_batch_stays=read_by_its_own_loss(trainer, inspected),
        for_router=routed,
        ranks_entropies=getattr(trainer, "top_entropy_quantile", 1) < 1,
        samples=None if isinstance(loss_inputs, str | list) else _samples(trainer, loss_inputs, gradient),
    )


def _samples(trainer: Trainer, inputs: Inputs, gradient: bool) -> Samples | None:
    """Those that the last generation saw."""
    if (samples := state_of(trainer).samples) is None:
        return None
    # In evaluation, a ratio to another pass's scores would show the rounding of both.
    compared = not gradient and any(name.endswith("logps") and value is not None for name, value in inputs.items())
    return None if compared or why_not(lambda: loss_terms.require_scores_only_logged(trainer)) else samples


def reserve(trainer: Trainer) -> Reserve:
    """Room for gradients, for optimizer state that does not exist yet, and for a colocated vLLM that is asleep."""
    arguments, ranks = trainer.args, trainer.accelerator.num_processes
    engine = trainer.accelerator.distributed_type.value
    groups = getattr(trainer.optimizer, "param_groups", [])
    trained = [each for group in groups for each in group["params"]]
    if engine == "DEEPSPEED" or not trained:  # DeepSpeed's optimizer holds flat shards.
        trained = [each for each in trainer.model.parameters() if each.requires_grad]
    elements = sum(math.prod(whole_shape(each)) for each in trained)
    # FSDP2 keeps whole gradients while it accumulates them.
    gradients = 4 * elements / (ranks if engine == "DEEPSPEED" else 1)
    state = 0 if getattr(trainer.optimizer, "state", None) else _ADAM_BYTES * elements
    asleep = getattr(trainer, "vllm_mode", "") == "colocate" and getattr(arguments, "vllm_enable_sleep_mode", False)
    share = arguments.vllm_gpu_memory_utilization if asleep and arguments.use_vllm else 0.0
    return Reserve(
        gradients + state / (ranks if engine in ("FSDP", "DEEPSPEED") else 1), share, ranks, can_redo(trainer)
    )


def can_redo(trainer: Trainer) -> bool:
    """Other ranks would be waiting in a collective call, and an engine keeps gradients where we cannot drop them."""
    watch = state_of(trainer).watch
    return trainer.accelerator.distributed_type.value == "NO" and (watch is None or watch.can_run_again)
