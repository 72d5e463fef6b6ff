"""Two real processes over gloo, whose batches differ in lengths, groups and skipped rows."""

import os
import pickle
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.features.test_training import ONE_AT_A_TIME, assert_parity
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support import training
from tests.support.training import Scenario
from tests.support.worker import environment

SCENARIOS = {
    "batch 1, checkpoints": Scenario(ONE_AT_A_TIME | NON_REENTRANT, prompts=12),
    "one rank has nothing to train": Scenario({"per_device_train_batch_size": 2, "max_steps": 4}, lora={}),
    "batch invariant": Scenario(REENTRANT | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
    "no accumulation": Scenario({"gradient_accumulation_steps": 1, "max_steps": 4, "num_iterations": 2}),
}


def require_ddp(trainer):
    from transformers import TrainerCallback

    class Check(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)

    trainer.add_callback(Check())


def train_all(path):
    runs = {}
    for name, scenario in SCENARIOS.items():
        scenario.customise = require_ddp
        with mock.patch.dict(os.environ, PATCHER_BATCH_INVARIANT=str(name == "batch invariant")):
            runs[name] = training.train(scenario)
    with open(path, "wb") as file:
        pickle.dump(runs, file)


def on_two_ranks(folder, prelude):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    code = f"{prelude}import sys; from {__name__} import train_all; train_all(sys.argv[1])"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, folder / rank], env=environment(RANK=rank, LOCAL_RANK=rank, **world)
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [on_two_ranks(tmp_path_factory.mktemp("ranks"), prelude) for prelude in ("import patcher; ", "")]


@pytest.mark.parametrize("name", SCENARIOS)
def test_same_update_on_both_ranks(runs, name):
    (first, second), (stock, _) = runs
    assert_parity(first[name], stock[name])
    assert first[name].tokens_with_gradient != second[name].tokens_with_gradient
    assert all(torch.equal(change, second[name].update[key]) for key, change in first[name].update.items())
