"""Runs a function on gloo ranks of this machine: new processes, with one thread each."""

import os
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch

# How long a rank waits in one collective call before it gives up.
_PATIENCE = timedelta(minutes=20)


def on_ranks(function, *args, ranks=2, environment=None):
    """Each rank's `function(*args)`, in order. If one fails, the others are stopped and its error is raised.

    `environment` is there from each process's start. With `use_cpu=True`, a trainer built in a rank runs under DDP.
    """
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, shared | (environment or {})):
        torch.multiprocessing.spawn(_rank, (ranks, Path(folder), function, args), nprocs=ranks)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _rank(rank, ranks, folder, function, args):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), _PATIENCE, ranks, rank)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
    torch.distributed.barrier()  # A rank that leaves first would cut the others' last collective short.
    torch.distributed.destroy_process_group()
