import _grpo_kernels
import pytest
import torch

from replacements._ops.backends import self_check
from replacements._ops.backends.compiled import CpuBackend

CPU = torch.device("cpu")


class DropsTheBias(CpuBackend):
    def fold(self, tile, sums, direction, gain):
        super().fold(tile._replace(bias=None), sums, direction, gain)


class ForgetsToRescale(CpuBackend):
    def fold(self, tile, sums, direction, gain):
        super().fold(tile, sums, direction.clone(), gain)


class MissesTheTarget(CpuBackend):
    def differentiate(self, tile, gradients):
        super().differentiate(tile._replace(first_column=tile.first_column + 1), gradients)


class SkipsTheTail(CpuBackend):
    def differentiate(self, tile, gradients):
        tail = tile.products[:, -1].clone()
        super().differentiate(tile, gradients)
        tile.products[:, -1] = tail


class ForgetsTheTemperature(CpuBackend):
    def score_rows(self, rows):
        return super().score_rows(rows._replace(scale=1.0))


class MisplacesGradients(CpuBackend):
    def differentiate_rows(self, rows, gradients, into, places):
        super().differentiate_rows(rows, gradients, into, places.sort().values)


class RoundsByAlignment(CpuBackend):
    def score_rows(self, rows):
        scores = super().score_rows(rows)
        return torch.where((rows.starts % 4 == 0).unsqueeze(1), scores, scores.nextafter(2 * scores))


@pytest.mark.parametrize("kernels", _grpo_kernels.cpu_kernels(), ids=lambda kernels: kernels.name)
def test_right_kernels_pass_and_leave_the_random_state_alone(kernels):
    state = torch.get_rng_state()
    assert self_check.disagreement(CpuBackend(kernels), CPU) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "faulty", [DropsTheBias, ForgetsToRescale, MissesTheTarget, SkipsTheTail, ForgetsTheTemperature, MisplacesGradients]
)
def test_wrong_kernels_fail(faulty):
    assert "differ from torch's" in self_check.disagreement(faulty(_grpo_kernels.cpu_kernels()[0]), CPU)


def test_a_claim_of_invariance_is_checked_to_the_bit():
    backend = RoundsByAlignment(_grpo_kernels.cpu_kernels()[0])
    assert "depend on where the row lies" in self_check.disagreement(backend, CPU)
