"""The extension checks every argument itself, so that no caller can make it read out of bounds."""

import _grpo_kernels
import pytest
import torch


def fold(kernels, **changes):
    arguments = {
        "tile": torch.zeros(3, 5),
        "bias": torch.zeros(5),
        "targets": torch.zeros(3, dtype=torch.long),
        "first_column": 0,
        "activation": (1.0, 1.0, False),
        "sums": torch.zeros(3, 4),
        "direction": torch.zeros(3, 2),
        "gain": 1.0,
        "where": 1,
    } | changes
    kernels.fold(**arguments)
    return arguments["sums"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tile", torch.zeros(15)),
        ("tile", torch.zeros(5, 3).T),
        ("tile", torch.zeros(3, 5).half()),
        ("bias", torch.zeros(4)),
        ("bias", torch.zeros(1).expand(5)),
        ("targets", torch.zeros(2, dtype=torch.long)),
        ("targets", torch.zeros(3, dtype=torch.int32)),
        ("first_column", -1),
        ("sums", torch.zeros(3, 3)),
        ("direction", torch.zeros(2, 2)),
        ("direction", torch.zeros(6)),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        fold(_grpo_kernels.cpu_kernels()[0], **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data", torch.zeros(3, 5)),
        ("data", torch.zeros(30)[::2]),
        ("data", torch.zeros(15).double()),
        ("starts", torch.zeros(3, dtype=torch.int32)),
        ("targets", torch.zeros(2, dtype=torch.long)),
        ("vocabulary", 0),
        ("gradients", torch.zeros(3, 4)),
        ("into", torch.zeros(3, 4)),
        ("into", torch.zeros(3, 5).half()),
        ("places", torch.arange(2)),
    ],
)
def test_a_wrong_argument_for_whole_rows_is_named(name, value):
    indices = dict.fromkeys(("starts", "targets", "places"), torch.arange(3))
    arrays = {"data": torch.zeros(15), "gradients": torch.zeros(3, 5), "into": torch.zeros(3, 5)}
    with pytest.raises(ValueError, match=f"^{name} "):
        _grpo_kernels.cpu_kernels()[0].differentiate_rows(
            **indices | arrays | {"vocabulary": 5, "scale": 1.0, "where": 1, name: value}
        )


def test_a_target_is_never_an_index():
    sums = fold(_grpo_kernels.cpu_kernels()[0], targets=torch.tensor([-(2**63), 5, 2**63 - 1]), first_column=0)
    assert sums[:, 1].tolist() == [5, 5, 5]


@pytest.mark.skipif(_grpo_kernels.cuda_kernels() is None, reason="built without nvcc")
def test_the_cuda_kernels_refuse_host_memory():
    with pytest.raises(ValueError, match="tile must be on a CUDA device"):
        fold(_grpo_kernels.cuda_kernels())
