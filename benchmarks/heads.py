"""The heads that the benchmarks compare, and the work that they are given."""

import os
from dataclasses import dataclass
from unittest import mock

import torch


@dataclass(frozen=True)
class Problem:
    tokens: int = 1024
    hidden_size: int = 896
    vocabulary: int = 151_936
    softcap: float | None = None
    mode: str = "frozen"
    """`no gradient`, `frozen` or `trainable`."""
    dtype: str = "float32"
    device: str = "cpu"

    def tensors(self):
        torch.manual_seed(0)
        options = {"dtype": getattr(torch, self.dtype), "device": self.device}
        hidden = torch.randn(self.tokens, self.hidden_size, **options)
        weight = torch.randn(self.vocabulary, self.hidden_size, **options).mul_(3 / self.hidden_size**0.5)
        return hidden, weight, torch.randint(self.vocabulary, (self.tokens,), device=self.device)


def ours(hidden, weight, targets, softcap):
    from replacements import linear_logprobs

    return linear_logprobs(hidden, weight, targets, softcap=softcap, entropy=True)


def ours_with_triton(*problem):
    with mock.patch.dict(os.environ, PATCHER_BACKEND="triton"):
        return ours(*problem)


def trl_fused(hidden, weight, targets, softcap):
    """As `GRPOTrainer` calls it in TRL 1.20."""
    from trl.trainer import utils

    chunk = utils._CHUNKED_LOGPROB_CHUNK_SIZE
    outputs = ("log_probs", "entropy")
    return utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, chunk, softcap, 1.0, outputs)[:2]


def full_logits(hidden, weight, targets, softcap):
    logits = (hidden @ weight.T).float()
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = logits.log_softmax(1)
    with torch.no_grad():
        entropy = torch.cat([-(part.exp() * part).sum(1) for part in logprobs.split(128)])
    return logprobs.gather(1, targets.unsqueeze(1)).squeeze(1), entropy


def liger(hidden, weight, targets, softcap):
    """Only the sum of the log-probabilities, and no entropy: less than GRPO needs."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return -liger_fused_linear_cross_entropy(hidden, weight, targets, reduction="sum", softcap=softcap), None


OURS, TRL, FULL_LOGITS, LIGER = "grpo-patcher", "TRL 1.20", "full logits", "Liger Kernel"
OURS_WITH_TRITON = "grpo-patcher, with Triton"
HEADS = {OURS: ours, OURS_WITH_TRITON: ours_with_triton, TRL: trl_fused, FULL_LOGITS: full_logits, LIGER: liger}


def step(head, problem, hidden, weight, targets):
    """Forward, and backward unless the mode has no gradient. Returns the gradients."""
    trained = {"no gradient": 0, "frozen": 1, "trainable": 2}[problem.mode]
    leaves = [tensor.detach().requires_grad_(index < trained) for index, tensor in enumerate((hidden, weight))]
    logprobs, _ = head(*leaves, targets, problem.softcap)
    return torch.autograd.grad(logprobs.sum(), leaves[:trained]) if trained else ()


def warm_up(head, problem, hidden, weight, targets):
    """Loads code and starts threads. A GPU also picks its kernels by shape, so it gets the whole problem."""
    if hidden.is_cpu:
        hidden, weight, targets = hidden[:64], weight[:64], targets[:64] % 64
    step(head, problem, hidden, weight, targets)
