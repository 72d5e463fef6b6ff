"""`rows`, `out`, layouts, memory and errors, on the compiled and the torch back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

import patcher
from replacements import selected_logprobs
from replacements._ops.selected.api import score_logits
from tests.selected import cases
from tests.selected.cases import bits, definition, normal
from tests.support.worker import run_python

LOGITS = 3 * normal(2, 3, 37)
TARGETS = torch.tensor([[0, 36, 5], [7, 7, 20]])


@pytest.fixture(params=["cpu", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("PATCHER_BACKEND", request.param)
    yield
    assert patcher.status().backend == request.param


on_both = pytest.mark.usefixtures("backend")


@on_both
@settings(max_examples=30)
@given(rows=st.lists(st.integers(0, 5), max_size=9))
def test_rows_in_any_order_with_repeats_count_once(rows):
    rows = torch.tensor(rows, dtype=torch.int32)
    chosen = torch.isin(torch.arange(6), rows).view(2, 3)
    ours, exact = LOGITS.clone().requires_grad_(), LOGITS.double().requires_grad_()
    actual, whole = selected_logprobs(ours, TARGETS, rows=rows), selected_logprobs(LOGITS, TARGETS)
    assert bits(actual) == bits(torch.where(chosen, whole, 0))
    actual.backward(normal(3, 2).T)
    (definition(exact, TARGETS)[0] * chosen).backward(normal(3, 2).T.double())
    cases.assert_gradient_close(ours.grad, exact.grad)
    out = selected_logprobs(LOGITS, TARGETS, rows=rows, out=torch.full((2, 3), 9.0))
    assert bits(out) == bits(torch.where(chosen, whole, 9))


@on_both
@pytest.mark.parametrize("dtype", [*cases.DTYPES, torch.float64], ids=str)
def test_out_gets_the_result_in_its_own_dtype_and_strides(dtype):
    buffer = torch.full((3, 4), 9.0, dtype=dtype)
    out = buffer[:, ::2].T
    assert selected_logprobs(LOGITS.clone().requires_grad_(), TARGETS, out=out) is out
    assert torch.equal(out, selected_logprobs(LOGITS, TARGETS).to(dtype))
    assert not out.requires_grad
    assert (buffer[:, 1::2] == 9).all()


@on_both
def test_what_is_ignored_gives_zero_and_is_never_read():
    logits, targets = LOGITS.clone(), TARGETS.clone()
    logits[0, :2] = torch.nan
    targets[0, 0], targets[0, 1] = -100, 999
    scored = torch.arange(6).view(2, 3) > 1
    expected = torch.where(scored, selected_logprobs(LOGITS, TARGETS), 0)
    rows = torch.tensor([0, 2, 3, 4, 5])
    logprobs, entropy = score_logits(logits.requires_grad_(), targets.where(targets != 999, -100))
    for actual in (selected_logprobs(logits, targets, rows=rows), logprobs):
        assert torch.equal(actual, expected)
        assert torch.equal((torch.autograd.grad(actual.sum(), logits)[0] != 0).any(-1), scored)
    assert torch.equal(entropy != 0, scored)
    assert selected_logprobs(logits, targets, rows=rows, out=torch.ones(2, 3))[0, :2].tolist() == [0, 1]


LAYOUTS = {
    "shifted by a token": lambda whole: whole[:, 1:],
    "a sliced vocabulary": lambda whole: whole[..., 3:30],
    "every other column": lambda whole: whole[..., ::2],
    "batch and time swapped": lambda whole: whole.transpose(0, 1),
    "the vocabulary first": lambda whole: whole.permute(1, 2, 0),
    "expanded": lambda whole: whole[:1].expand(5, -1, -1),
    "one row": lambda whole: whole[1, 2],
    "no rows": lambda whole: whole[:, :0],
}


@on_both
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(monkeypatch, layout):
    monkeypatch.setenv("PATCHER_CHUNK_MB", "0.0003")
    whole = 3 * normal(3, 4, 37)
    logits, exact = layout(whole.clone()).requires_grad_(), layout(whole).double().requires_grad_()
    targets = torch.arange(logits.shape[:-1].numel()).remainder(logits.size(-1)).view(logits.shape[:-1])
    actual, expected = selected_logprobs(logits, targets), definition(exact, targets)[0]
    torch.testing.assert_close(actual, expected.float())
    assert bits(actual) == bits(selected_logprobs(logits.contiguous(), targets.to(torch.uint8)))
    assert bits(actual) == bits(selected_logprobs(logits, targets, out=torch.empty(targets.shape)))
    (actual.sum() + expected.sum()).backward()
    cases.assert_gradient_close(logits.grad, exact.grad)
    assert torch.equal(logits, layout(whole))


@on_both
def test_backward_twice_through_the_entropy_alone():
    ours, exact = LOGITS.clone().requires_grad_(), LOGITS.double().requires_grad_()
    entropy = score_logits(ours, TARGETS, temperature=0.5)[1].sum()
    first, second = (torch.autograd.grad(entropy, ours, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    cases.assert_gradient_close(first, torch.autograd.grad(definition(exact, TARGETS, 0.5)[1].sum(), exact)[0])


@on_both
def test_autocast_changes_no_bit():
    with torch.autocast("cpu", torch.bfloat16):
        inside = selected_logprobs(LOGITS, TARGETS)
    assert bits(inside) == bits(selected_logprobs(LOGITS, TARGETS))


@on_both
@pytest.mark.parametrize("layout", ["shifted by a token", "every other column"])
def test_nothing_near_the_size_of_the_logits_is_allocated(layout):
    logits = LAYOUTS[layout](torch.zeros(4, 65, 2**16, dtype=torch.bfloat16, requires_grad=True))
    with profile(profile_memory=True) as profiler:
        score_logits(logits, torch.zeros(logits.shape[:-1], dtype=torch.long), temperature=0.7)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < logits.numel() * logits.itemsize / 4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out": torch.zeros(6)}, ValueError, r"out has the shape \[6\], but logits \[2, 3, 37\] call for \[2, 3\]"),
        ({"out": torch.zeros(2, 3).long()}, TypeError, "out must have the dtype .* not torch.int64"),
        ({"out": torch.zeros(2, 3, requires_grad=True)}, ValueError, "out must not require a gradient"),
        ({"out": torch.zeros(2, 3, device="meta")}, ValueError, "out is on the device meta"),
        ({"targets": TARGETS.float()}, TypeError, "targets must have an integer dtype, not torch.float32"),
        ({"targets": TARGETS.bool()}, TypeError, "targets must have an integer dtype, not torch.bool"),
        ({"targets": TARGETS.T}, ValueError, r"targets has the shape \[3, 2\]"),
        ({"targets": TARGETS + 1}, IndexError, "target 37 is out of range for a vocabulary of 37"),
        ({"targets": TARGETS - 1}, IndexError, "target -1 is out of range"),
        ({"rows": torch.tensor([0, 6])}, IndexError, "row 6 is out of range for a batch of 6 rows"),
        ({"rows": torch.tensor([-1])}, IndexError, "row -1 is out of range"),
        ({"rows": torch.tensor([True])}, TypeError, "rows must have an integer dtype, not torch.bool"),
        ({"rows": torch.tensor([[0]])}, ValueError, "rows must have one dimension"),
        ({"rows": [0]}, TypeError, "rows must be a tensor, not list"),
        ({"logits": LOGITS.double()}, TypeError, "logits must have the dtype .* not torch.float64"),
        ({"logits": LOGITS[..., :0]}, ValueError, r"logits must have the shape \[..., vocabulary > 0\]"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(changes, error, message):
    out = torch.zeros(2, 3)
    with pytest.raises(error, match=message):
        selected_logprobs(**{"logits": LOGITS, "targets": TARGETS, "out": out} | changes)
    assert not out.any()


@pytest.mark.parametrize("temperature", [0, float("nan"), "1"])
def test_a_wrong_temperature_is_named(temperature):
    with pytest.raises((TypeError, ValueError), match=r"^temperature "):
        score_logits(LOGITS, TARGETS, temperature)


@pytest.mark.slow
def test_the_benchmark_runs():
    arguments = ["--length=5", "--vocabulary=300", "--dtype=bfloat16", "--repeats=1"]
    result = run_python(
        "import sys; from benchmarks import measure, selected\n"
        "measure.in_new_process = lambda function, *args, environment: function(*args)\n"
        f"sys.argv += {arguments}; selected.main()"
    )
    assert result.stdout.count("| bfloat16 |") == 7, result.stderr
