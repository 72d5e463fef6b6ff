"""Values and gradients of every back end that this machine can run."""

import _grpo_kernels
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replacements._ops.backends.compiled import CpuBackend, CudaBackend
from replacements._ops.backends.reference import TorchBackend
from replacements._ops.head import products
from tests.head import cases


class TorchWithHalfTiles(TorchBackend):
    """Takes the route that a GPU takes: tiles stay in the input's dtype."""

    def tile_dtype(self, dtype, device):
        return dtype


BACKENDS = {f"cpu {kernels.name}": (CpuBackend(kernels), "cpu") for kernels in _grpo_kernels.cpu_kernels()}
BACKENDS |= {"torch": (TorchBackend(), "cpu"), "torch, half tiles": (TorchWithHalfTiles(), "cpu")}
if torch.cuda.is_available():
    from replacements._ops.backends.triton_backend import TritonBackend

    BACKENDS["cuda"] = (CudaBackend(_grpo_kernels.cuda_kernels()), "cuda")
    BACKENDS["triton on cuda"] = (TritonBackend(), "cuda")
    BACKENDS["torch on cuda"] = (TorchBackend(), "cuda")

every_backend = pytest.mark.parametrize(("backend", "device"), BACKENDS.values(), ids=BACKENDS)
every_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


@every_backend
@every_dtype
@pytest.mark.parametrize("name", cases.CASES)
def test_matches_float64(backend, device, dtype, name):
    cases.check_case(backend, device, cases.CASES[name], dtype)


@every_backend
@every_dtype
@pytest.mark.parametrize("name", cases.EXTREMES)
def test_extreme_logits(backend, device, dtype, name):
    cases.check_extreme(backend, device, name, dtype)


@every_backend
@every_dtype
def test_nan_stays_visible(backend, device, dtype):
    cases.check_nan_stays_visible(backend, device, dtype)


@every_backend
@settings(max_examples=40)
@given(
    case=st.builds(
        cases.Case,
        tokens=st.integers(0, 20),
        vocabulary=st.integers(1, 200),
        hidden_size=st.integers(1, 20),
        bias=st.just(True),
        options=st.fixed_dictionaries(
            {},
            optional={
                "logit_scale": st.floats(0.1, 2),
                "softcap": st.floats(2, 50),
                "temperature": st.floats(0.5, 2),
            },
        ),
        trained=st.sets(st.sampled_from(["hidden", "weight", "bias"])).map(tuple),
        through=st.sampled_from([("logprobs",), ("logprobs", "entropy")]),
        chunk_mb=st.sampled_from(["", "0.0002", "0.002"]),
        seed=st.integers(0, 99),
    )
)
def test_any_shape_and_options(backend, device, case):
    cases.check_case(backend, device, case, torch.float32)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("name", ["frozen, many tiles", "trainable, many tiles", "vocabulary 1, trainable"])
def test_both_routes_for_cpu_products(monkeypatch, onednn, name):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "onednn_is_faster", lambda: onednn)
    cases.check_case(TorchBackend(), "cpu", cases.CASES[name], torch.float32)


def test_a_widening_product_that_torch_refuses_is_not_used():
    # No CPU has one, just as no GPU before Ampere has one for bfloat16.
    assert not products._has_widening_product(torch.device("cpu"), torch.bfloat16)
