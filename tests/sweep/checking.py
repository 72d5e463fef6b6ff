"""Scores one family in a patched trainer, against each row alone. It runs in a worker."""

import contextlib
import signal
import tempfile
from typing import NamedTuple

import torch

from benchmarks.operators import Operators
from tests.features.test_models import LONG_ROWS
from tests.support.batches import errors_against, errors_against_rows_alone, padded
from tests.support.comparing import relative_error
from tests.support.models import tokenizer
from tests.support.training import DEFAULTS, Scenario, free_calls, scored_alone
from tests.sweep.shrinking import shrunken_model

TOLERANCE = 1e-4
PADDING_MATTERS = "scores a padded row differently"
_SECONDS = 120
_GROUP = [([3 + 7 * n % 120 for n in range(100)], list(range(10 + row, 18 + 3 * row))) for row in range(8)]


class Outcome(NamedTuple):
    not_built: str | None = None
    """Why transformers or stock TRL cannot run this family tiny."""
    features: dict | None = None
    ours: bool = False
    """Whether our scorer ran."""
    errors: dict | None = None
    flops: float | None = None
    """Our matrix FLOPs for one group, as a share of the model's own on the padded batch."""

    def exact(self):
        return all(error <= TOLERANCE for error in self.errors.values())  # False for NaN.


def check_family(family, eager_and_checkpointed=False):
    import patcher

    with _time_limit(), tempfile.TemporaryDirectory() as folder:
        try:
            trainer = _trainer(family, folder, eager_and_checkpointed)
        except Exception as error:  # noqa: BLE001 (none of our code has run yet, and the table shows the reason)
            return Outcome(not_built=" ".join(f"{type(error).__name__}: {error}".split()))
        with free_calls(Scenario()):
            errors = errors_against_rows_alone(trainer, LONG_ROWS)
            status = patcher.status()
            if not status.features["packing"].active and PADDING_MATTERS in status.features["packing"].reason:
                errors = errors_against(_scored_padded, trainer, LONG_ROWS)
            elif trainer.aux_loss_enabled:
                errors |= router_errors(trainer, LONG_ROWS)
            # A group has the prompts on which forking a mixer's state pays.
            if status.features["sharing"].active:
                on_a_group = errors_against_rows_alone(trainer, _GROUP)
                errors |= {name: max(error, errors[name]) for name, error in on_a_group.items()}
            flops = None if eager_and_checkpointed else _share_of_flops(trainer)
    return Outcome(None, dict(status.features), status.backend is not None, errors, flops)


def router_errors(trainer, rows):
    """Of the router's loss and its gradient, against transformers' function on the logits of each row alone."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model = trainer.model

    def gradient(loss):
        model.zero_grad()
        loss.backward()
        return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}

    ours = trainer._get_per_token_logps_and_entropies(model, *padded(rows), compute_aux_loss=True)[2]
    ids = [torch.tensor([[*prompt, *completion]]) for prompt, completion in rows]
    alone = [model.base_model(each, use_cache=False, output_router_logits=True).router_logits for each in ids]
    if not alone[0]:
        return {"router loss": abs(ours.item())}
    layers = tuple(map(torch.cat, zip(*alone, strict=True)))
    truth = load_balancing_loss_func(layers, layers[0].size(-1), model.config.get_text_config().num_experts_per_tok)
    return {"router loss": max(relative_error(ours, truth), relative_error(gradient(ours), gradient(truth)))}


def _share_of_flops(trainer):
    with Operators() as ours:
        trainer._get_per_token_logps_and_entropies(trainer.model, *padded(_GROUP))[0].sum().backward()
    with Operators() as whole:
        _scored_padded(trainer.model, _GROUP, 1.0)[0].sum().backward()
    return ours.flops / whole.flops


def _scored_padded(model, rows, temperature):
    """For a model whose rows have no score of their own: its own logits on the batch as TRL pads it."""
    ids, mask, width = padded(rows)
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, -width - 1 : -1]
    logprobs = (logits.double() / temperature).log_softmax(2)
    chosen = logprobs.gather(2, ids[:, -width:, None]).squeeze(2)
    return chosen * mask[:, -width:], -(logprobs.exp() * logprobs).sum(2) * mask[:, -width:]


def _trainer(family, folder, eager_and_checkpointed):
    model = shrunken_model(family, "eager" if eager_and_checkpointed else None).train()
    if eager_and_checkpointed and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    logprobs, _ = scored_alone(model, *LONG_ROWS[-1])
    logprobs.sum().backward()
    if not all(torch.isfinite(p.grad).all() for p in model.parameters() if p.grad is not None):
        raise FloatingPointError("the model's own gradient is not finite")
    return trainer_for(model, folder)


def trainer_for(model, folder):
    from accelerate.state import AcceleratorState
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    AcceleratorState._reset_state(reset_partial_state=True)
    config = GRPOConfig(folder, **DEFAULTS, temperature=0.8)
    dataset = Dataset.from_dict({"prompt": ["<5>"]})
    return GRPOTrainer(model, lambda **ignored: None, config, dataset, processing_class=tokenizer())


@contextlib.contextmanager
def _time_limit():
    def stop(*ignored):
        raise TimeoutError(f"it takes over {_SECONDS} s")

    previous = signal.signal(signal.SIGALRM, stop)
    signal.alarm(_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
