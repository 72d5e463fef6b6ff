"""The memory that `verify` and the benchmarks print."""

from unittest import mock

import pytest

from patcher._replay.meter import PeakMemory


@pytest.mark.parametrize(("growth", "printed"), [(-4096, "0"), (3 * 2**20, "3")])
def test_a_peak_is_never_below_the_start(growth, printed):
    readings = mock.Mock(side_effect=[2**30, 2**30 + growth])
    with mock.patch.multiple(PeakMemory, _reset=lambda _: True, _peak=readings):
        assert f"{PeakMemory('cpu').megabytes():.0f}" == printed
