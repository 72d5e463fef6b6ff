"""Padded batches for the logprob method, and the truth about them."""

import torch

from tests.support.comparing import relative_error
from tests.support.models import DEVICE, PAD
from tests.support.training import scored_alone

ROWS = [
    ([5, 6, 7, 8, 9, 10], [11, 12, 13]),
    ([20, 21], [22, 23, 24, 25, 26, 27, 28]),
    ([5, 6, 7, 8, 9, 10], [30]),
    ([5, 6, 7, 8, 9, 10], [31, 32, 33, 34, 35]),
    ([40], []),
]


def padded(rows=ROWS):
    """The logprob method's `input_ids`, `attention_mask` and `logits_to_keep`."""
    before, after = (max(len(row[part]) for row in rows) for part in (0, 1))
    marked = torch.tensor([[-1] * (before - len(p)) + [*p, *c] + [-1] * (after - len(c)) for p, c in rows])
    marked = marked.to(DEVICE)
    return marked.masked_fill(marked < 0, PAD), (marked >= 0).long(), after


def loss_inputs(rows=ROWS):
    ids, mask, width = padded(rows)
    return {
        "prompt_ids": ids[:, :-width],
        "prompt_mask": mask[:, :-width],
        "completion_ids": ids[:, -width:],
        "completion_mask": mask[:, -width:],
        "advantages": torch.arange(len(rows), device=DEVICE) - 1.0,
        "num_items_in_batch": mask[:, -width:].sum(),
    }


def errors_against_rows_alone(trainer, rows=ROWS):
    return errors_against(_rows_alone, trainer, rows)


def _rows_alone(model, rows, temperature):
    alone = [scored_alone(model, prompt, completion, temperature) for prompt, completion in rows]
    return [torch.nn.utils.rnn.pad_sequence(values, batch_first=True) for values in zip(*alone, strict=True)]


def errors_against(oracle, trainer, rows, **extras):
    """The relative errors of the trainer's log-probabilities, entropies and gradient."""
    model = trainer.model.train()
    ids, mask, width = padded(rows)
    upstream = torch.randn(len(rows), width, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def gradient(logprobs):
        model.zero_grad()
        (logprobs * upstream).sum().backward()
        return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}

    logprobs, entropy, *_ = trainer._get_per_token_logps_and_entropies(
        model, ids, mask, width, compute_entropy=True, **extras
    )
    ours = gradient(logprobs)
    truth = oracle(model, rows, trainer.temperature)
    return {
        "logprobs": relative_error(logprobs, truth[0]),
        "entropy": relative_error(entropy, truth[1]),
        "gradient": relative_error(ours, gradient(truth[0])),
    }
