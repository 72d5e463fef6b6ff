"""No depth of a call beneath the trainer makes Python map memory for each call. Page faults count the mappings."""

import resource
import sys

import pytest

from tests.support import training
from tests.support.training import Scenario
from tests.support.worker import NEW

_CALLS, _DEPTHS = 200, 400


def _faults_of_a_loop_at(depth):
    if depth:
        return _faults_of_a_loop_at(depth - 1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(_CALLS):
        _wider_than_its_caller()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def _wider_than_its_caller(a=0, b=0, c=0, d=0, e=0, f=0, g=0, h=0, i=0, j=0):
    """So that the edge of a chunk falls into it at some depth."""


def most_faults_while_scoring(method):
    trainer, faults = training.build_trainer(Scenario({"max_steps": 1})), []

    def sweep(*ignored):
        faults.extend(map(_faults_of_a_loop_at, range(_DEPTHS)))

    trainer.model.get_input_embeddings().register_forward_pre_hook(sweep)
    getattr(trainer, method)()
    return max(faults)


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_no_depth_is_slow(workers, method):
    assert workers(NEW, True)(most_faults_while_scoring, method) < _CALLS / 10
    if sys.version_info[:2] in ((3, 11), (3, 12)):  # Later releases keep a spare chunk.
        assert workers(NEW, False)(most_faults_while_scoring, method) >= _CALLS
