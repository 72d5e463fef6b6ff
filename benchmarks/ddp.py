"""The workload `rollouts` on two DDP ranks with one thread each, patched beside stock TRL.

Run as `python -m benchmarks.ddp --rollouts FILE`. Each rank has the batch that `benchmarks.training` gives one process.
"""

import argparse
import time
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from benchmarks import measure
from benchmarks.ranks import on_ranks
from benchmarks.training import check_setting_options
from benchmarks.training_run import FAIR, OURS, Setting, train


@dataclass
class RankResult:
    seconds: float
    waiting: float
    """The seconds in which the rank's one computing thread did not run."""
    tokens: int
    update: np.ndarray


def train_rank(who, setting):
    from transformers import Trainer

    untimed, clocks = Trainer.train, []

    def timed(trainer, *args, **kwargs):
        torch.distributed.barrier()  # Loading the model is not part of it.
        start, busy = time.perf_counter(), time.thread_time()
        output = untimed(trainer, *args, **kwargs)
        seconds = time.perf_counter() - start
        clocks.extend([seconds, max(seconds - (time.thread_time() - busy), 0)])
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert torch.get_num_threads() == 1
        return output

    with mock.patch.object(Trainer, "train", timed):
        result = train(who, setting, False)
    return RankResult(*clocks, result.tokens, result.update)


def print_result(who, ranks, baseline):
    if not all(np.array_equal(rank.update, ranks[0].update) for rank in ranks):
        raise SystemExit(f"{who}: the ranks ended with different weights")
    seconds, baseline_seconds = (max(rank.seconds for rank in each) for each in (ranks, baseline))
    error = np.linalg.norm(ranks[0].update - baseline[0].update) / np.linalg.norm(baseline[0].update)
    measure.print_row(
        who,
        f"{seconds:.1f} s",
        f"{baseline_seconds / seconds:.2f}×",
        " and ".join(f"{rank.tokens:,}" for rank in ranks),
        " and ".join(f"{rank.waiting:.1f} s ({rank.waiting / rank.seconds:.0%})" for rank in ranks),
        "" if ranks is baseline else f"{error:.0e}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", metavar="FILE", help="recorded groups to use in place of synthetic ones")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, help="optimizer steps, in place of the workload's own")
    options = parser.parse_args()
    check_setting_options(parser, options, needs_old_trl=False)
    setting = Setting("rollouts", options.model, options.rollouts, "cpu", "float32", options.steps)

    print(f"{measure.hardware('cpu')}, {options.model}, float32, 2 ranks over gloo\n")
    measure.print_header("by", "time", "speed", "tokens run by each rank", "time each rank waited", "update error")
    baseline = on_ranks(train_rank, FAIR, setting)
    print_result(FAIR, baseline, baseline)
    print_result(OURS, on_ranks(train_rank, OURS, setting), baseline)


if __name__ == "__main__":
    main()
