"""The cases for whole rows of logits, against plain float64 PyTorch. Every back end runs all of them."""

from contextlib import contextmanager
from unittest import mock

import torch

from replacements import selected_logprobs
from replacements._ops.backends import choice
from replacements._ops.backends.base import Rows
from replacements._ops.selected.api import score_logits

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
VOCABULARIES = (1, 2, 31, 32, 33, 127, 128, 129, 255, 256, 257, 1024, 4095, 4096, 4097, 4099, 8192, 151_936)


@contextmanager
def running_on(backend):
    with mock.patch.object(choice, "backend_for", return_value=backend) as asked:
        yield
    assert asked.called


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits(tensor):
    return tensor.detach().cpu().view(torch.int32).tolist()


def definition(logits, targets, temperature=1.0):
    logprobs = (logits / temperature).log_softmax(-1)
    finite = logprobs.masked_fill(logprobs == -torch.inf, 0)
    return logprobs.gather(-1, targets.unsqueeze(-1)).squeeze(-1), -(logprobs.exp() * finite).sum(-1)


def assert_gradient_close(actual, expected):
    """Row by row, to the rounding of the gradient's own dtype."""
    precision = torch.finfo(actual.dtype)
    floor = 1e-5 * expected.abs().amax(-1, keepdim=True) + max(precision.smallest_normal * precision.eps, 1e-20)
    assert ((actual.cpu() - expected).abs() <= max(precision.eps, 2e-5) * expected.abs() + floor).all()


def check(backend, device, logits, targets, temperature=None):
    """`selected_logprobs`, or with a temperature `score_logits` and its entropy: values and gradients."""
    ours, exact = logits.to(device).detach().requires_grad_(), logits.double().requires_grad_()
    with running_on(backend):
        if temperature is None:
            actual = [selected_logprobs(ours, targets.to(device))]
        else:
            actual = score_logits(ours, targets.to(device), temperature)
    expected = definition(exact, targets, temperature or 1.0)[: len(actual)]
    for value, wanted in zip(actual, expected, strict=True):
        assert value.dtype == torch.float32
        torch.testing.assert_close(value.cpu().double(), wanted, rtol=2e-6, atol=2e-6)
    upstream = normal(*targets.shape, len(actual), seed=1)
    torch.autograd.backward(list(actual), upstream.to(device).unbind(-1))
    torch.autograd.backward(expected, upstream.double().unbind(-1))
    assert ours.grad.dtype == logits.dtype
    assert_gradient_close(ours.grad, exact.grad)
    return actual


def check_vocabulary(backend, device, size, dtype):
    rows = {
        "all equal": (torch.full((size,), 3.0), 0),
        "all -80": (torch.full((size,), -80.0), size - 1),
        "a ramp": (torch.linspace(-80, 80, size), size // 2),
        "alternately ±80": (80.0 - 160.0 * (torch.arange(size) % 2), size - 1),
        "random": (3 * normal(size), size // 3),
    }
    logits, targets = zip(*rows.values(), strict=True)
    check(backend, device, torch.stack(logits).to(dtype), torch.tensor(targets))


def check_temperature_and_entropy(backend, device, dtype):
    for size, temperature in ((77, 0.7), (4104, 1.6)):
        check(backend, device, (3 * normal(3, size)).to(dtype), torch.tensor([0, 40, size - 1]), temperature)


def check_extremes(backend, device, dtype):
    size = 2100
    logits = normal(5, size)
    logits[0, 0] = 25.0
    logits[1, : size - 3] = -torch.inf
    logits[2, 1:] = -torch.inf
    logits[3, 7] = -torch.inf
    logits[4, : size - 3] = torch.finfo(dtype).min
    logits, targets = logits.to(dtype), torch.tensor([0, size - 1, 0, 7, size - 1])
    logprobs, _ = check(backend, device, logits, targets, temperature=0.9)
    near_zero = definition(logits.double(), targets, 0.9)[0][0]
    assert abs(logprobs[0].item() / near_zero - 1) < 1e-4


def check_nan_stays_visible(backend, device, dtype):
    logits = normal(6, 131)
    logits[1, 130], logits[2, 4], logits[3, 9], logits[4] = torch.nan, torch.nan, torch.inf, -torch.inf
    logits = logits.to(device, dtype).requires_grad_()
    with running_on(backend):
        logprobs = selected_logprobs(logits, torch.full((6,), 4, device=device))
    logprobs.sum().backward()
    assert logprobs.isnan().tolist() == logits.grad.isnan().any(1).tolist() == [False, True, True, True, True, False]


def check_invariance(backend, device, size, dtype, company, offset, thread_count, seed=0):
    """Each row of a batch, which lies `offset` elements into its buffer, against that row alone."""
    logits = (4 * normal(company, size, seed=seed)).to(device, dtype)
    targets = (normal(company, seed=seed).abs() * 1e6).long().remainder(size).to(device)
    shifted = logits.new_empty(offset + logits.numel())[offset:].view_as(logits).copy_(logits)
    rows = torch.arange(company, device=device).flip(0)[::2]
    with running_on(backend):
        with threads(1):
            alone = [score_logits(row.clone(), target) for row, target in zip(logits, targets, strict=True)]
        logprobs, entropy = map(torch.stack, zip(*alone, strict=True))
        with threads(thread_count):
            together = score_logits(shifted, targets)
            assert tuple(map(bits, together)) == (bits(logprobs), bits(entropy))
            assert bits(selected_logprobs(shifted, targets, rows=rows)[rows]) == bits(logprobs[rows])


def check_indices_out_of_range_touch_nothing(backend, device):
    """For the compiled kernels, which must be safe even if Python's checks are passed by."""
    starts, targets = torch.tensor([[-1, 6, 2**62, 0, 0, 5, 5], [0, 0, 0, -1, 5, 0, 0]], device=device)
    rows = Rows(torch.zeros(10, device=device), starts, targets, 5, 1.0)
    assert backend.score_rows(rows).isnan().all(1).tolist() == [True] * 5 + [False] * 2
    into = torch.zeros(5, 5, device=device)
    places = torch.tensor([0, 1, 2, 3, 4, -1, 5], device=device)
    backend.differentiate_rows(rows, torch.ones(7, 5, device=device), into, places)
    assert not into.any()
