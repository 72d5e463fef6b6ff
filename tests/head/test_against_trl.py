"""In half precision, our head is at least as close to float64 as TRL's own."""

import pytest
import torch

from tests.head import cases
from tests.head.test_accuracy import every_backend
from tests.support.comparing import relative_error


def trl_head(hidden, weight, targets, *, softcap=None, temperature=1.0):
    from trl.trainer.utils import _ChunkedLogProbFunction

    return _ChunkedLogProbFunction.apply(hidden, weight, None, targets, temperature, 1024, softcap, 1.0, ("entropy",))[
        :2
    ]


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trained", [("hidden",), ("hidden", "weight")], ids=["frozen", "trainable"])
@pytest.mark.parametrize("options", [{}, {"softcap": 8.0, "temperature": 0.7}], ids=["plain", "capped"])
def test_error_is_no_larger(backend, device, dtype, trained, options):
    case = cases.Case(96, 3001, 32, options=options, trained=trained, chunk_mb="0.05")
    tensors, targets = cases.make_tensors(case, dtype)
    truth = cases.in_float64(case, tensors, targets)
    ours = cases.on_backend(backend, device, case, tensors, targets)
    theirs = cases.evaluate(trl_head, case, tensors, targets)
    # With half tiles, both heads round the same logits, and the errors agree to their last digits.
    margin = 1.0 if backend.tile_dtype(dtype, torch.device(device)) == torch.float32 else 1.02
    for name, expected in truth.items():
        assert relative_error(ours[name], expected) <= margin * relative_error(theirs[name], expected), name
