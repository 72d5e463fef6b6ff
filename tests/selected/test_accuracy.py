"""Values, gradients and invariance on every back end that this machine can run."""

import _grpo_kernels
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replacements._ops.backends import invariant_math
from replacements._ops.backends.base import Rows
from replacements._ops.backends.compiled import CpuBackend, CudaBackend
from replacements._ops.backends.reference import TorchBackend
from tests.selected import cases

CPU_VARIANTS = {f"cpu {kernels.name}": CpuBackend(kernels) for kernels in _grpo_kernels.cpu_kernels()}
BACKENDS = {name: (backend, "cpu") for name, backend in (CPU_VARIANTS | {"torch": TorchBackend()}).items()}
if torch.cuda.is_available():
    from replacements._ops.backends.triton_backend import TritonBackend

    BACKENDS["cuda"] = (CudaBackend(_grpo_kernels.cuda_kernels()), "cuda")
    BACKENDS["triton on cuda"] = (TritonBackend(), "cuda")
    BACKENDS["torch on cuda"] = (TorchBackend(), "cuda")

every_backend = pytest.mark.parametrize(("backend", "device"), BACKENDS.values(), ids=BACKENDS)
every_cpu_variant = pytest.mark.parametrize("backend", CPU_VARIANTS.values(), ids=CPU_VARIANTS)
every_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
every_half = pytest.mark.parametrize("dtype", cases.DTYPES[1:], ids=str)


@every_backend
@every_dtype
@pytest.mark.parametrize("size", cases.VOCABULARIES)
def test_matches_float64(backend, device, size, dtype):
    cases.check_vocabulary(backend, device, size, dtype)


@every_backend
@every_dtype
@pytest.mark.parametrize(
    "check", [cases.check_temperature_and_entropy, cases.check_extremes, cases.check_nan_stays_visible]
)
def test_special_logits_and_options(backend, device, check, dtype):
    check(backend, device, dtype)


@every_backend
@settings(max_examples=40)
@given(
    size=st.integers(1, 300) | st.sampled_from(cases.VOCABULARIES[:-1]),
    dtype=st.sampled_from(cases.DTYPES),
    company=st.integers(1, 40),
    offset=st.integers(0, 17),
    thread_count=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_a_row_has_the_same_bits_in_any_company(backend, device, size, dtype, company, offset, thread_count, seed):
    cases.check_invariance(backend, device, size, dtype, company, offset, thread_count, seed)


@every_backend
@pytest.mark.parametrize("size", [50_257, 151_936])
def test_a_row_that_threads_could_share_has_the_same_bits(backend, device, size):
    cases.check_invariance(backend, device, size, torch.float32, company=12, offset=1, thread_count=3)


def test_with_torchs_own_sum_it_would_not(monkeypatch):
    monkeypatch.setattr(invariant_math, "sum_rows_", lambda values: values.sum(1, keepdim=True))
    with pytest.raises(AssertionError):
        cases.check_invariance(TorchBackend(), "cpu", 151_936, torch.float32, company=12, offset=1, thread_count=3)


def test_the_invariant_functions_are_as_accurate_as_float32():
    gaps, excesses = torch.linspace(-87, 0, 100_003), torch.logspace(-30, 9, 100_003)
    torch.testing.assert_close(invariant_math.exp(gaps).double(), gaps.double().exp(), rtol=2e-7, atol=0)
    torch.testing.assert_close(invariant_math.log1p(excesses).double(), excesses.double().log1p(), rtol=4e-7, atol=0)


@every_cpu_variant
@every_half
def test_every_half_precision_value_is_read_exactly(backend, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    scores = backend.score_rows(Rows(values, torch.arange(2**16), torch.zeros(2**16, dtype=torch.long), 1, 1.0))
    finite = values.isfinite()
    assert torch.equal(scores[finite, 2], values[finite].float())
    assert scores[~finite, 0].isnan().all()


@every_cpu_variant
@every_half
def test_a_gradient_is_rounded_as_torch_rounds(backend, dtype):
    """Every value, the ties between neighbours, and what lies just beside those."""
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    ties = torch.cat([exact[:-1] / 2 + exact[1:] / 2, torch.tensor([65520.0, 1e5, torch.finfo(torch.float32).max])])
    values = torch.cat([exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    zeros, into = torch.zeros(len(values), dtype=torch.long), torch.empty(len(values), 1, dtype=dtype)
    gradients = torch.nn.functional.pad(values.unsqueeze(1), (4, 0))
    backend.differentiate_rows(
        Rows(into.new_zeros(1), zeros, zeros, 1, 1.0), gradients, into, torch.arange(len(values))
    )
    torch.testing.assert_close(into[:, 0], values.to(dtype), rtol=0, atol=0, equal_nan=True)
