"""The head's accuracy cases, against plain float64 PyTorch. Every back end runs all of them."""

import os
from dataclasses import dataclass, field
from unittest import mock

import torch

from replacements import linear_logprobs
from replacements._ops.backends import choice
from tests.support.comparing import relative_error

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A half-precision tile holds logits of about ±10, rounded to its dtype.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


@dataclass(frozen=True)
class Case:
    tokens: int = 5
    vocabulary: int = 131
    hidden_size: int = 16
    bias: bool = False
    options: dict = field(default_factory=dict)
    trained: tuple = ("hidden",)
    through: tuple = ("logprobs",)
    """The outputs that get a gradient."""
    chunk_mb: str = ""
    seed: int = 0


_ALL = ("hidden", "weight", "bias")
_BOTH = ("logprobs", "entropy")
_CAPPED = {"logit_scale": 1.3, "softcap": 4.0, "temperature": 0.7}
CASES = {
    "no gradient": Case(trained=()),
    "frozen": Case(),
    "frozen, capped": Case(bias=True, options=_CAPPED),
    "frozen, many tiles": Case(bias=True, options=_CAPPED, chunk_mb="0.0003", tokens=9),
    "frozen, through the entropy": Case(through=_BOTH, options={"temperature": 1.5}),
    "trainable": Case(bias=True, trained=_ALL, options={"logit_scale": 0.6}),
    "trainable, many tiles": Case(bias=True, trained=_ALL, through=_BOTH, options=_CAPPED, chunk_mb="0.0003", tokens=9),
    "entropy alone": Case(bias=True, trained=_ALL, through=("entropy",)),
    "bias alone": Case(bias=True, trained=("bias",)),
    "weight alone": Case(trained=("weight",)),
    "negative scale": Case(options={"logit_scale": -0.8}),
    "negative scale, capped": Case(bias=True, trained=_ALL, options={"logit_scale": -0.8, "softcap": 3.0}),
    "zero scale": Case(options={"logit_scale": 0.0}),
    **{f"vocabulary {n}": Case(tokens=3, vocabulary=n, bias=True) for n in (1, 2, 7, 8, 9, 33, 1024, 1025, 4099)},
    **{f"vocabulary {n}, trainable": Case(2, n, bias=True, trained=_ALL) for n in (1, 17, 1032, 16384 + 5)},
    "wider than a tile": Case(tokens=2, vocabulary=2 * 16384 + 3, options=_CAPPED),
}


def full_logit_scores(hidden, weight, targets, *, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    """The definition, in the dtype of its inputs."""
    logits = torch.nn.functional.linear(hidden, weight, bias) * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = (logits / temperature).log_softmax(-1)
    finite = logprobs.masked_fill(logprobs == -torch.inf, 0)
    return logprobs.gather(-1, targets.unsqueeze(-1)).squeeze(-1), -(logprobs.exp() * finite).sum(-1)


def make_tensors(case, dtype):
    generator = torch.Generator().manual_seed(case.seed)
    tensors = {
        "hidden": torch.randn(case.tokens, case.hidden_size, generator=generator),
        "weight": torch.randn(case.vocabulary, case.hidden_size, generator=generator) * 3 / case.hidden_size**0.5,
    }
    if case.bias:
        tensors["bias"] = torch.randn(case.vocabulary, generator=generator)
    targets = torch.randint(case.vocabulary, (case.tokens,), generator=generator)
    targets[:1], targets[1:2] = case.vocabulary - 1, 0
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}, targets


def evaluate(function, case, tensors, targets):
    """The outputs of `function`, and the gradients that `case` asks for under an uneven upstream gradient."""
    leaves = {name: tensor.detach().clone().requires_grad_(name in case.trained) for name, tensor in tensors.items()}
    results = dict(zip(_BOTH, function(targets=targets, **leaves, **case.options), strict=True))
    upstream = torch.randn(len(targets), 2, generator=torch.Generator().manual_seed(1)).to(targets.device)
    if case.trained:
        outputs = [results[name] for name in case.through]
        torch.autograd.backward(outputs, [upstream[:, n].to(output.dtype) for n, output in enumerate(outputs)])
    gradients = {f"gradient of {name}": leaves[name].grad for name in case.trained if name in leaves}
    return {name: value.detach().cpu() for name, value in (results | gradients).items()}


def in_float64(case, tensors, targets):
    return evaluate(full_logit_scores, case, {name: value.double() for name, value in tensors.items()}, targets)


def on_backend(backend, device, case, tensors, targets):
    with (
        mock.patch.object(choice, "backend_for", return_value=backend),
        mock.patch.object(backend, "fold", wraps=backend.fold) as fold,
        mock.patch.dict(os.environ, PATCHER_CHUNK_MB=case.chunk_mb),
    ):
        moved = {name: tensor.to(device) for name, tensor in tensors.items()}
        results = evaluate(lambda **given: linear_logprobs(**given, entropy=True), case, moved, targets.to(device))
    assert fold.called or len(targets) == 0
    return results


def check_case(backend, device, case, dtype):
    tensors, targets = make_tensors(case, dtype)
    actual = on_backend(backend, device, case, tensors, targets)
    for name, expected in in_float64(case, tensors, targets).items():
        assert actual[name].dtype == (dtype if "gradient" in name else torch.float32), name
        assert actual[name].shape == expected.shape, name
        error = (actual[name] - expected).norm().item()
        assert error <= TOLERANCE[dtype] * expected.norm().item() + 1e-6, f"{name}: {error} of {expected.norm()}"


def _near_certain(size):
    logits = torch.linspace(-1, 1, size)
    logits[0] = 25.0
    return logits


# Each gives a row of logits. The targets are its first, second and last columns.
EXTREMES = {
    "all equal": lambda size: torch.full((size,), 3.0),
    "all -80": lambda size: torch.full((size,), -80.0),
    "alternately ±80": lambda size: 80.0 - 160.0 * (torch.arange(size) % 2),
    "a rising ramp": lambda size: torch.linspace(-80, 80, size),
    "a falling ramp": lambda size: torch.linspace(80, -80, size),
    "p near 1": _near_certain,
    "mostly -inf": lambda size: torch.where((torch.arange(size) + 1) % size < 3, 1.0, -torch.inf),
    "a target of -inf": lambda size: torch.where(torch.arange(size) == 1, -torch.inf, 1.0),
    "only one finite": lambda size: torch.where(torch.arange(size) == 0, 1.0, -torch.inf),
}


def check_extreme(backend, device, name, dtype):
    """The logits come in by the bias alone, so that no dtype rounds them on the way."""
    for trained, through in ((("hidden",), ("logprobs",)), (_ALL, _BOTH)):
        case = Case(tokens=3, vocabulary=301, trained=trained, through=through, chunk_mb="0.001")
        tensors, _ = make_tensors(case, dtype)
        tensors |= {"hidden": tensors["hidden"] * 0, "bias": EXTREMES[name](case.vocabulary).to(dtype)}
        targets = torch.tensor([0, 1, case.vocabulary - 1])
        actual, expected = (
            on_backend(backend, device, case, tensors, targets),
            in_float64(case, tensors, targets),
        )
        for output in _BOTH:
            torch.testing.assert_close(actual[output].double(), expected[output], rtol=1e-5, atol=1e-6)
        for gradient in expected.keys() - _BOTH:
            assert relative_error(actual[gradient], expected[gradient]) <= TOLERANCE[dtype], gradient
        if name == "p near 1" and dtype != torch.float16:  # 1 - p is 5e-9, which float16 cannot hold.
            for output in ("logprobs", "gradient of hidden"):
                assert relative_error(actual[output][0], expected[output][0]) <= TOLERANCE[dtype], output


def check_nan_stays_visible(backend, device, dtype):
    for options in ({}, _CAPPED):
        case = Case(tokens=3, options=options, chunk_mb="0.0003")
        tensors, targets = make_tensors(case, dtype)
        tensors["hidden"][1, 0] = torch.nan
        for value in on_backend(backend, device, case, tensors, targets).values():
            assert value.reshape(3, -1).isnan().any(1).tolist() == [False, True, False]
        tensors, targets = make_tensors(case, dtype)
        tensors["weight"][5, 0] = torch.nan
        assert on_backend(backend, device, case, tensors, targets)["logprobs"].isnan().all()
