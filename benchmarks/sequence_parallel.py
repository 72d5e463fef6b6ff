"""Long completions at a batch of 1 on two ranks, with and without `PATCHER_SEQUENCE_PARALLEL=2`.

Run as `python -m benchmarks.sequence_parallel`. Both runs are patched, with LoRA and gradient checkpointing.
"""

import argparse
import dataclasses
import tempfile
from unittest import mock

import numpy as np

from benchmarks import measure, offline_model
from benchmarks.ranks import on_ranks
from benchmarks.training_run import OURS, Setting, train
from benchmarks.workloads import LONG_COMPLETIONS, WARM_UP


def train_rank(setting):
    """Memory counts from the first step. Before it, DDP's start copies all the weights, which are no activations."""
    from transformers.trainer_callback import CallbackHandler

    train(OURS, dataclasses.replace(setting, workload=WARM_UP), False)  # Loads the libraries' code and buffers.
    begin, meters = CallbackHandler.on_train_begin, []

    def metering(*args, **kwargs):
        meters.append(measure.PeakMemory("cpu"))
        return begin(*args, **kwargs)

    with mock.patch.object(CallbackHandler, "on_train_begin", metering):
        return dataclasses.replace(train(OURS, setting, False), megabytes=meters[0].megabytes())


def measured(setting, size):
    """The slowest rank's time, the fullest rank's memory, and the update."""
    flag = {"PATCHER_SEQUENCE_PARALLEL": str(size)}
    timed = on_ranks(train_rank, setting, environment=flag)
    metered = on_ranks(train_rank, setting, environment=flag | measure.FOR_MEMORY)
    return max(rank.seconds for rank in timed), max(rank.megabytes for rank in metered), timed[0].update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="2 must divide its attention heads; default: a random Llama of 60M parameters")
    options = parser.parse_args()
    print(f"{measure.hardware('cpu')}, two ranks over gloo with one thread each\n")
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            measure.in_new_process(offline_model.save, folder, "60M", "cpu")
        setting = Setting(LONG_COMPLETIONS, options.model or folder, None, "cpu", "float32", None)
        (seconds, megabytes, update), split = measured(setting, 1), measured(setting, 2)
    measure.print_header("ranks for each sequence", "time", "activation memory on each rank", "update error")
    measure.print_row(1, f"{seconds:.1f} s", f"{megabytes:.0f} MB", "")
    measure.print_row(
        2,
        f"{split[0]:.1f} s ({split[0] / seconds:.2f}×)",
        f"{split[1]:.0f} MB ({split[1] / megabytes:.2f}×)",
        f"{np.linalg.norm(split[2] - update) / np.linalg.norm(update):.0e}",
    )


if __name__ == "__main__":
    main()
