"""The tile kernels' source, under sanitizers, on the cases that every back end runs."""

from unittest import mock

import pytest
import torch

from replacements._ops.backends import self_check
from replacements._ops.backends.base import Activation, Tile
from tests.head import cases
from tests.kernels.sanitized import KernelFault

every_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("name", cases.CASES)
def test_matches_float64(backend, dtype, name):
    cases.check_case(backend, "cpu", cases.CASES[name], dtype)


@every_dtype
@pytest.mark.parametrize("name", cases.EXTREMES)
def test_extreme_logits(backend, dtype, name):
    cases.check_extreme(backend, "cpu", name, dtype)


@every_dtype
def test_nan_stays_visible(backend, dtype):
    cases.check_nan_stays_visible(backend, "cpu", dtype)


def test_passes_the_self_check(backend):
    assert self_check.disagreement(backend, torch.device("cpu")) is None


@pytest.mark.parametrize("hidden_size", [127, 128, 260, 901])
def test_a_direction_longer_than_a_block_is_rescaled_whole(backend, hidden_size):
    case = cases.Case(tokens=4, vocabulary=300, hidden_size=hidden_size, chunk_mb="0.001")
    cases.check_case(backend, "cpu", case, torch.float32)


def test_the_cases_reach_full_blocks_of_half_precision(emulated):
    with mock.patch.object(emulated, "differentiate", wraps=emulated.differentiate) as differentiate:
        cases.check_case(emulated, "cpu", cases.CASES["vocabulary 16389, trainable"], torch.bfloat16)
    products = differentiate.call_args_list[0].args[0].products
    assert (products.dtype, products.size(1)) == (torch.bfloat16, emulated.max_columns)


def test_a_tile_wider_than_a_block_holds_is_refused(emulated):
    products = torch.zeros(1, emulated.max_columns + 1)
    tile = Tile(products, None, torch.tensor([0]), 0, Activation.of(1.0, None, 1.0))
    with pytest.raises(KernelFault, match="the tile is too wide"):
        emulated.differentiate(tile, torch.zeros(1, 5))
