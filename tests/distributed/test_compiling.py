"""Ranks begin to compile in the same step, and none times out while another compiles."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

from tests.distributed import engines
from tests.distributed.launch import Job, launch
from tests.generation.sampling import COMPILED, assert_same_run, parts, reason, sampled
from tests.generation.test_compiled import stopped_after_two_steps
from tests.support.models import EOS

_TIMEOUT = 5
_PLANNED_STEPS = 5000  # Enough to repay compiling with the second rank's 29 decode steps, and not with the first's.


def only_the_second_rank_writes_at_length(trainer):
    stopped_after_two_steps(trainer)
    trainer.generation_config.sequence_bias = [[[EOS], -50.0 if trainer.accelerator.process_index else 50.0]]
    trainer.generation_config.min_new_tokens = 3


def train_with_a_slow_compiler(scenario, engine):
    from replacements._model.inductor import Kernel

    def slowly(*args, build=Kernel.__init__):
        """Both ranks shorten the timeout, which so covers the second step's first collective call."""
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=_TIMEOUT))
        build(*args)
        time.sleep(2 * _TIMEOUT * torch.distributed.get_rank())

    with mock.patch.object(Kernel, "__init__", slowly):
        return engines.train(scenario, engine)


@pytest.mark.parametrize(("engine", "function"), [("ddp", train_with_a_slow_compiler), ("zero2", engines.train)])
def test_ranks_compile_together_on_default_flags(engine, function):
    config = {"max_steps": _PLANNED_STEPS, "max_completion_length": 30}
    scenario = sampled(config, rewards="distinct", customise=only_the_second_rank_writes_at_length)
    jobs = {"long": Job(scenario, function=function)}
    ours, stocks = (launch(engine, jobs, patched=each)["long"] for each in (True, False))
    for patched, stock in zip(ours, stocks, strict=True):
        assert_same_run(patched, stock)
        assert COMPILED in parts(patched), reason(patched)
    assert max(map(len, ours[0].samples[0])) == 4
