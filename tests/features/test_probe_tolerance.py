from contextlib import nullcontext

import pytest
import torch

from replacements._packing.probe import _Probe
from replacements._step_aside import StepAside


@pytest.mark.parametrize(
    ("typical", "worst", "accepted"),
    [(1e-6, 2e-4, True), (1e-6, 2e-3, False), (2e-4, 2e-4, False), (1e-6, float("nan"), False)],
)
def test_in_float32_one_token_may_round_worse_than_the_rest_but_not_be_wrong(typical, worst, accepted):
    probe = object.__new__(_Probe)
    probe._precision = torch.float32
    expected = torch.ones(12, 4, dtype=torch.float64)
    actual = expected + torch.tensor([worst, *[typical] * 11]).unsqueeze(1)
    with nullcontext() if accepted else pytest.raises(StepAside, match="scores a shared row differently"):
        probe._require_close(actual, expected, "shared")
