"""A fault in our own code is never taken for a probe's answer about the model."""

from unittest import mock

import pytest

from tests.support import training
from tests.support.comparing import assert_same_update
from tests.support.stacks import NEW
from tests.support.training import Scenario
from tests.support.worker import WorkerError


def train_with_a_fault_in_our_attention(fault):
    from replacements._layouts import attention

    planted = eval(f"lambda mask, layer, query, *others: {fault}", vars(attention))
    with mock.patch.object(attention, "_over_the_tree", planted):
        return training.train(Scenario())


FAULTS = {"[][0]": "IndexError", "query.view(7, 7)": "RuntimeError", "nn.functional.pad(query, (1,))": "RuntimeError"}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_raised_under_the_strict_flag(workers, fault):
    with pytest.raises(WorkerError, match=f"\n{FAULTS[fault]}: [^\n]*\n$"):
        workers(NEW, True)(train_with_a_fault_in_our_attention, fault, flags={"PATCHER_STRICT": "1"})


def test_otherwise_it_is_reported_as_ours_and_the_run_goes_on(workers):
    patched = workers(NEW, True)(train_with_a_fault_in_our_attention, "[][0]")
    assert_same_update(patched, workers(NEW, False)(training.train, Scenario()))
    ours = "grpo-patcher's own code failed on packed rows, in replacements._layouts.attention"
    assert ours in patched.status.features["packing"].reason
    assert [ours in each and "IndexError" in each for each in patched.warnings] == [True]
    assert "the model fails" not in str(patched.status)
