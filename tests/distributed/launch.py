"""Runs jobs on real gloo ranks, under a named engine and a time limit.

    runs = launch("fsdp2", {"name": Job(scenario, {"PATCHER_DISABLE": "sharing"})}, patched=True)
    first_rank, second_rank = runs["name"]

One process for each TRL release imports the libraries, and forks the ranks of every launch. It never imports TRL's
trainer, so each rank can be stock or patched.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from tests.distributed import engines
from tests.support.stacks import NEW, ROOT
from tests.support.worker import Worker, environment

_SECONDS_FOR_A_JOB = 60
_LIBRARIES = (
    "datasets",
    "deepspeed",
    "networkx",
    "peft",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
)


@dataclass
class Job:
    scenario: object
    flags: dict = field(default_factory=dict)
    """Environment variables, for this job alone."""
    options: dict = field(default_factory=dict)
    """Added to the engine's own settings: `fsdp_config`, or DeepSpeed's `zero_optimization`."""
    function: object = engines.train
    """Each rank calls `function(scenario, engine)`. It, and whatever the scenario holds, must be importable."""


class RankError(Exception):
    def __init__(self, errors):
        super().__init__("".join(f"\nrank {rank}: {error or 'succeeded'}" for rank, error in enumerate(errors)))
        self.errors = errors
        """Each rank's traceback, or None."""


class Results:
    """`results[name]` lists each rank's result, or raises RankError. One job's failure leaves the others alone."""

    def __init__(self, replies):
        self._replies = replies

    def __getitem__(self, name):
        replies = self._replies[name]
        if not all(succeeded for succeeded, _ in replies):
            raise RankError([None if succeeded else value for succeeded, value in replies])
        return [value for _, value in replies]


def launch(engine, jobs, *, patched, ranks=2, release=NEW):
    """`engine` is a key of `engines.ENGINES`, and `jobs` a dictionary of Job."""
    return Results(_parent(release)(_fork_until_done, engine, jobs, patched, ranks))


@functools.cache
def _parent(release):
    deepspeed = ROOT / ".stacks" / "deepspeed"
    assert deepspeed.exists(), "DeepSpeed is not installed: run `make setup`"
    path = os.pathsep.join([environment(release)["PYTHONPATH"], str(deepspeed)])
    worker = Worker(release, patched=None, PYTHONPATH=path, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    atexit.register(worker.close)
    return worker


def _fork_until_done(engine, jobs, patched, ranks):
    for name in _LIBRARIES:
        importlib.import_module(name)
    assert "trl.trainer.grpo_trainer" not in sys.modules, "a job's module must import TRL inside its functions"
    gc.freeze()  # Or each rank's collections would walk, and so copy, all that was imported.
    replies = {}
    while waiting := {name: job for name, job in jobs.items() if name not in replies}:
        with tempfile.TemporaryDirectory() as folder:
            replies |= _fork(engine, waiting, patched, ranks, Path(folder))
    return replies


def _fork(engine, jobs, patched, count, folder):
    """Gives the replies up to the first job that fails: after that, the ranks are out of step."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    ranks, replies = [], {}
    try:
        for rank, (_, sender) in enumerate(pipes):
            ranks.append(context.Process(target=_rank, args=(engine, jobs, patched, rank, count, folder, sender)))
            ranks[-1].start()
        for _, sender in pipes:
            sender.close()
        for name in jobs:
            deadline = time.monotonic() + _SECONDS_FOR_A_JOB
            replies[name] = [_reply(pipe[0], process, deadline) for pipe, process in zip(pipes, ranks, strict=True)]
            if not all(succeeded for succeeded, _ in replies[name]):
                break
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return replies


def _reply(receiver, process, deadline):
    ready = multiprocessing.connection.wait([receiver, process.sentinel], max(deadline - time.monotonic(), 0))
    if receiver in ready:
        try:
            return pickle.loads(receiver.recv_bytes())
        except EOFError:
            pass
    return False, "it died" if ready else f"it hangs: no result in {_SECONDS_FOR_A_JOB} s"


def _rank(engine, jobs, patched, rank, count, folder, sender):
    import torch

    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ |= {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}
    try:
        # A job's module may have imported `patcher` already.
        with mock.patch.dict(os.environ, {} if patched else {"PATCHER_DISABLE": "1"}):
            if patched:
                importlib.import_module("patcher")
            trainer = importlib.import_module("trl.trainer.grpo_trainer").GRPOTrainer
            if any(getattr(job.scenario, "trainer", None) == "trl.RLOO" for job in jobs.values()):
                importlib.import_module("trl.trainer.rloo_trainer")
        assert hasattr(trainer, "_patcher_stock_methods") == patched
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        for job in jobs.values():
            with mock.patch.dict(os.environ, job.flags), engines.ENGINES[engine](job.options) as running:
                sender.send_bytes(pickle.dumps((True, job.function(job.scenario, running))))
    except Exception:  # noqa: BLE001 (the caller raises it again)
        sender.send_bytes(pickle.dumps((False, traceback.format_exc())))
        os._exit(1)  # At once, so that the others' collectives fail and do not wait.
    torch.distributed.barrier()  # A rank that leaves first would cut the others' last collective short.
