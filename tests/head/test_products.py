"""What the head passes to torch's matrix products, on machines that this one may not be."""

import random
from unittest import mock

import pytest
import torch

from replacements import linear_logprobs
from replacements._ops.head import products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_sees_few_shapes_whatever_the_token_counts(monkeypatch):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    shapes, linear = set(), products._onednn_linear
    monkeypatch.setattr(
        products, "_onednn_linear", lambda *two: shapes.add((two[0].shape, two[1].shape)) or linear(*two)
    )
    weight = torch.randn(2048, 4, requires_grad=True)
    for count in random.Random(0).sample(range(1, 2500), 200):
        linear_logprobs(torch.randn(count, 4), weight, torch.zeros(count, dtype=torch.long)).logprobs.sum().backward()
    assert 0 < len(shapes) <= 2 * 32  # Two products, and tiles of up to 32 times 32 rows.


class OnDevice:
    """A CPU tensor that says it is elsewhere."""

    is_cpu = False

    def __init__(self, values, kind):
        self.dtype, self.device, self.float = values.dtype, torch.device(kind), values.float


def _tf32_is_on():
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def settings_during_a_product(kind, dtype, read):
    seen, ones = [], torch.ones(2, 2, dtype=dtype)
    with (
        mock.patch.object(products, "_has_widening_product", return_value=False),
        mock.patch("torch.addmm", side_effect=lambda *args, **options: seen.append(read())),
    ):
        products.accumulate(torch.zeros(2, 2), OnDevice(ones, kind), ones)
    return *seen, read()


@pytest.mark.parametrize(("dtype", "on"), [(torch.bfloat16, True), (torch.float16, True), (torch.float32, False)])
def test_without_a_widening_product_half_precision_is_multiplied_as_tf32(dtype, on):
    assert settings_during_a_product("cuda", dtype, _tf32_is_on) == (on, False)
    assert torch.get_float32_matmul_precision() == "highest"  # It raises if the two ways to set TF32 were mixed.


def test_and_on_an_xpu():
    with mock.patch.object(torch.backends, "mkldnn", mock.Mock(allow_tf32=False)) as onednn:
        assert settings_during_a_product("xpu", torch.bfloat16, lambda: onednn.allow_tf32) == (True, False)


def test_a_full_gpu_is_not_held_against_the_widening_product():
    full = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
    with mock.patch("torch.addmm", side_effect=full), pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        products._has_widening_product.__wrapped__(torch.device("cpu"), torch.float16)
