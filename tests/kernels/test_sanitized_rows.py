"""The source of the kernels on whole rows, under sanitizers, on the cases that every back end runs."""

import pytest
import torch

from tests.selected import cases

every_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("size", cases.VOCABULARIES)
def test_matches_float64(backend, size, dtype):
    cases.check_vocabulary(backend, "cpu", size, dtype)


@every_dtype
@pytest.mark.parametrize(
    "check", [cases.check_temperature_and_entropy, cases.check_extremes, cases.check_nan_stays_visible]
)
def test_special_logits_and_options(backend, check, dtype):
    check(backend, "cpu", dtype)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 3), (torch.bfloat16, 1), (torch.float16, 4)], ids=str)
@pytest.mark.parametrize("size", [128, 129, 4096, 16392])
def test_a_row_has_the_same_bits_in_any_company(backend, size, dtype, offset):
    cases.check_invariance(backend, "cpu", size, dtype, company=3, offset=offset, thread_count=1)


def test_indices_out_of_range_touch_nothing(backend):
    cases.check_indices_out_of_range_touch_nothing(backend, "cpu")
