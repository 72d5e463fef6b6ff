"""Under any other derivative than a first one in reverse mode, both operators are right or raise a clear error."""

import pytest
import torch
from torch.autograd import forward_ad, functional

from replacements import linear_logprobs, selected_logprobs

_GENERATOR = torch.Generator().manual_seed(0)
_HIDDEN, _WEIGHT = torch.randn(5, 8, generator=_GENERATOR), torch.randn(30, 8, generator=_GENERATOR)
_TARGETS = torch.randint(30, (5,), generator=_GENERATOR)


def plain(hidden, weight):
    return (hidden @ weight.T).log_softmax(1).gather(1, _TARGETS[:, None]).squeeze(1)


OPERATORS = {
    "linear": lambda hidden, weight: linear_logprobs(hidden, weight, _TARGETS).logprobs,
    "selected": lambda hidden, weight: selected_logprobs(hidden @ weight.T, _TARGETS),
}
INPUTS = {
    "hidden": lambda operator: (lambda x: operator(x.tanh(), _WEIGHT.to(x)), _HIDDEN),
    "weight": lambda operator: (lambda x: operator(_HIDDEN.to(x), x.tanh()), _WEIGHT),
}
every_case = pytest.mark.parametrize(("operator", "of"), [(a, b) for a in OPERATORS for b in INPUTS])


def gradient_with_a_graph(function, x):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)[0]


def penalty_by_backward(function, x):
    gradient_with_a_graph(function, x).square().sum().backward()


def penalty_by_grad(function, x):
    torch.autograd.grad(gradient_with_a_graph(function, x).square().sum(), x)


def dual_numbers(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


REFUSED = {
    "a penalty by backward": (penalty_by_backward, "no second derivative"),
    "a penalty by grad": (penalty_by_grad, "no second derivative"),
    "hessian": (lambda f, x: functional.hessian(lambda x: f(x).sum(), x), "no second derivative"),
    "hvp": (lambda f, x: functional.hvp(lambda x: f(x).sum(), x, x), "no second derivative"),
    "jvp by two backward passes": (lambda f, x: functional.jvp(f, x, x), "no second derivative"),
    "dual numbers": (dual_numbers, "no forward-mode derivative"),
    "a vectorized jacobian": (lambda f, x: functional.jacobian(f, x, vectorize=True), "vmap"),
    "func.grad": (lambda f, x: torch.func.grad(lambda x: f(x).sum())(x), "torch.func"),
    "func.jacrev": (lambda f, x: torch.func.jacrev(f)(x), "torch.func"),
    "func.jvp": (lambda f, x: torch.func.jvp(f, (x,), (x,)), "torch.func"),
    "func.vmap": (lambda f, x: torch.func.vmap(f)(torch.stack([x, x])), "torch.func"),
    "func.functionalize": (lambda f, x: torch.func.functionalize(f)(x), "torch.func"),
}


@every_case
@pytest.mark.parametrize("use", REFUSED)
def test_what_cannot_be_given_is_a_clear_error(operator, of, use):
    (function, x), (apply, message) = INPUTS[of](OPERATORS[operator]), REFUSED[use]
    with pytest.raises(RuntimeError, match=f"grpo-patcher's operators .*{message}"):
        apply(function, x.clone())


@every_case
@pytest.mark.parametrize("use", [gradient_with_a_graph, functional.jacobian], ids=["create_graph", "jacobian"])
def test_first_derivatives_are_right(operator, of, use):
    (function, x), (exact, _) = INPUTS[of](OPERATORS[operator]), INPUTS[of](plain)
    torch.testing.assert_close(use(function, x.clone()).double(), use(exact, x.double()), rtol=1e-4, atol=1e-5)
