"""What `linear_logprobs` accepts, refuses and costs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from replacements import linear_logprobs
from replacements._ops.head import products
from replacements._ops.head.tiling import tile_shape
from tests.head.cases import full_logit_scores
from tests.support.comparing import relative_error


@pytest.fixture
def given_tensors():
    torch.manual_seed(0)
    return {
        "hidden": torch.randn(3, 5, 8),
        "weight": torch.randn(37, 8),
        "targets": torch.randint(37, (3, 5)),
    }


def test_masked_positions_give_zero_and_no_gradient(given_tensors):
    hidden, weight, targets = given_tensors.values()
    mask = torch.rand(3, 5) < 0.7
    mask[0, 0], mask[1, 1] = False, True
    scored = mask.clone()
    scored[1, 1] = False
    exact_hidden, exact_weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    expected = [value * scored for value in full_logit_scores(exact_hidden, exact_weight, targets)]
    sum(expected).sum().backward()

    hidden[0, 0], targets[0, 0], targets[1, 1] = torch.nan, 10**9, -100
    actual = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), targets, mask=mask, entropy=True)
    sum(actual).sum().backward()
    for ours, theirs in [*zip(actual, expected, strict=True), (hidden.grad, exact_hidden.grad)]:
        assert relative_error(ours, theirs) < 1e-5
        assert (ours[~scored] == 0).all()
    assert relative_error(weight.grad, exact_weight.grad) < 1e-5


@pytest.mark.parametrize("shape", [(0,), (0, 4), (2, 0), (2, 3)])
@pytest.mark.parametrize("trainable", [False, True])
def test_nothing_to_score(shape, trainable):
    hidden, weight = torch.randn(*shape, 8, requires_grad=True), torch.randn(5, 8, requires_grad=trainable)
    scores = linear_logprobs(hidden, weight, torch.full(shape, -100), entropy=True)
    scores.logprobs.sum().backward()
    assert scores.logprobs.shape == scores.entropy.shape == shape
    assert not hidden.grad.any()
    assert not trainable or not weight.grad.any()


def test_one_token_with_no_batch_dimension():
    hidden, weight, target = torch.randn(8), torch.randn(5, 8), torch.tensor(3, dtype=torch.int32)
    scores = linear_logprobs(hidden, weight, target)
    torch.testing.assert_close(scores.logprobs, full_logit_scores(hidden, weight, target.long())[0])
    assert scores.entropy is None


def test_non_contiguous_tensors():
    torch.manual_seed(0)
    bases = [torch.randn(shape, requires_grad=True) for shape in ((16, 5, 3), (8, 37), (74,))]
    targets = torch.randint(37, (5, 3)).T
    results = []
    for function in (linear_logprobs, full_logit_scores):
        logprobs, _ = function(bases[0].permute(2, 1, 0)[..., ::2], bases[1].T, targets, bias=bases[2][::2])
        results.append([logprobs, *torch.autograd.grad(logprobs.sum(), bases)])
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("trainable", [False, True])
def test_backward_twice(given_tensors, trainable):
    hidden = given_tensors["hidden"].requires_grad_()
    given_tensors["weight"].requires_grad_(trainable)
    logprobs = linear_logprobs(**given_tensors).logprobs
    (first,) = torch.autograd.grad(logprobs.sum(), hidden, retain_graph=True)
    (second,) = torch.autograd.grad(2 * logprobs.sum(), hidden)
    assert torch.equal(second, 2 * first)


def test_autocast_takes_mixed_dtypes(given_tensors):
    hidden = given_tensors["hidden"].bfloat16().requires_grad_()
    weight = given_tensors["weight"].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = linear_logprobs(hidden, weight, given_tensors["targets"]).logprobs
        logprobs.sum().backward()
    expected, _ = full_logit_scores(hidden.double(), weight.double(), given_tensors["targets"])
    assert relative_error(logprobs, expected) < 1e-2
    assert (hidden.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": torch.full((3, 5), 37)}, IndexError, "target 37 is out of range for a vocabulary of 37"),
        ({"targets": torch.full((3, 5), -1)}, IndexError, "target -1 is out of range"),
        ({"targets": torch.zeros(3, 5)}, TypeError, "targets must have an integer dtype"),
        ({"targets": [1, 2]}, TypeError, "targets must be a tensor"),
        ({"targets": torch.zeros(5, 3, dtype=torch.long)}, ValueError, r"hidden has the shape \[3, 5, 8\]"),
        ({"weight": torch.zeros(37, 9)}, ValueError, r"weight \[37, 9\]"),
        ({"weight": torch.zeros(8)}, ValueError, "weight must have the shape"),
        ({"weight": torch.zeros(0, 8)}, ValueError, "weight must have the shape"),
        ({"weight": torch.zeros(37, 8, device="meta")}, ValueError, "weight is on the device meta"),
        ({"weight": torch.zeros(37, 8).bfloat16()}, TypeError, "weight has the dtype torch.bfloat16"),
        ({"hidden": torch.zeros(3, 5, 8).double()}, TypeError, "hidden must have the dtype"),
        ({"bias": torch.zeros(36)}, ValueError, r"bias has the shape \[36\]"),
        ({"mask": torch.ones(3)}, ValueError, r"mask has the shape \[3\]"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": -1.0}, ValueError, "temperature must be positive"),
        ({"temperature": float("nan")}, ValueError, "temperature must be finite"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"temperature": 1e-40}, ValueError, "temperature=1e-40 overflow float32"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"logit_scale": float("inf")}, ValueError, "logit_scale must be finite"),
    ],
)
def test_bad_input_names_its_cause(given_tensors, change, error, message):
    with pytest.raises(error, match=message):
        linear_logprobs(**given_tensors | change)


@pytest.mark.parametrize(
    ("trained", "through_entropy", "expected"),
    [
        ((), False, 1),
        (("hidden",), False, 2),
        (("hidden", "weight"), False, 4),
        (("hidden", "weight"), True, 4),
    ],
)
def test_matrix_products_cover_only_the_scored_tokens(monkeypatch, given_tensors, trained, through_entropy, expected):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: False)  # The counter cannot see into oneDNN.
    for name in trained:
        given_tensors[name].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        scores = linear_logprobs(**given_tensors, mask=torch.eye(3, 5), entropy=True)
        if trained:
            (scores.logprobs + scores.entropy if through_entropy else scores.logprobs).sum().backward()
    assert counter.get_total_flops() == expected * 2 * 3 * 8 * 37


class LargestNewTensor(TorchDispatchMode):
    def __init__(self, *known):
        super().__init__()
        self.known = {tensor.untyped_storage().data_ptr() for tensor in known}
        self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in self.known:
                self.bytes = max(self.bytes, storage.nbytes())
        return result


@pytest.mark.parametrize("megabytes", [0.25, 1])
def test_chunk_mb_bounds_the_tile(monkeypatch, megabytes):
    monkeypatch.setenv("PATCHER_CHUNK_MB", str(megabytes))
    hidden, weight = torch.randn(2000, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    with LargestNewTensor(hidden, weight) as largest:
        linear_logprobs(hidden, weight, torch.randint(5000, (2000,))).logprobs.sum().backward()
    assert megabytes / 2 < largest.bytes / 2**20 <= megabytes


@given(st.integers(0, 10**6), st.integers(1, 10**6), st.integers(1, 10**9), st.sampled_from([2048, 16384]))
def test_a_tile_fits_its_budget(tokens, vocabulary, capacity, max_columns):
    rows, columns = tile_shape(tokens, vocabulary, capacity, max_columns)
    assert 1 <= rows <= max(tokens, 1)
    assert 1 <= columns <= min(vocabulary, max_columns)
    assert rows * columns <= capacity
