"""Updates on DDP ranks with one thread each: stock TRL, and grpo-patcher without and with balancing.

Run as `python -m benchmarks.ddp`. Each rank has the batch that `benchmarks.training` gives one process.
"""

import argparse
import os
import random
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from benchmarks import measure
from benchmarks.ranks import on_ranks
from benchmarks.tokens import watching_tokens
from benchmarks.training import check_setting_options
from benchmarks.training_run import FAIR, OURS, UNBALANCED, Setting, train
from benchmarks.workloads import BY_NAME, RANKS


@dataclass
class RankResult:
    seconds: float
    work: list[int]
    """Each step's tokens. One with a gradient counts as three."""
    update: np.ndarray


def train_rank(who, setting):
    from transformers import Trainer

    untimed, work = Trainer.train, Counter()

    def counted(trainer, *args, **kwargs):
        def count(embedding, ids):  # A probe runs the embedding in evaluation mode.
            work[trainer.state.global_step] += embedding.training * ids.numel() * (1 + 2 * torch.is_grad_enabled())

        work.clear()
        torch.distributed.barrier()  # Loading the model is not part of it.
        with watching_tokens(trainer.model, count):
            output = untimed(trainer, *args, **kwargs)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert torch.get_num_threads() == 1
        return output

    with mock.patch.object(Trainer, "train", counted):
        result = train(who, setting, False)
    return RankResult(result.seconds, list(work.values()), result.update)


def alternating_steps(setting):
    """The median seconds of a step without balancing, and with it. In one run, since two runs differ by more."""
    from transformers import Trainer, TrainerCallback

    untimed, rng, is_on = Trainer.train, random.Random(0), []

    class Switch(TrainerCallback):
        def on_step_begin(self, *ignored, **also_ignored):
            is_on.append(not is_on[-1] if len(is_on) % 2 else rng.random() < 0.5)
            os.environ["PATCHER_DISABLE"] = "" if is_on[-1] else "balancing"

    def switching(trainer):
        is_on.clear()
        trainer.pop_callback(Switch)
        trainer.add_callback(Switch())
        return untimed(trainer)

    with mock.patch.object(Trainer, "train", switching):
        seconds = np.array(train(OURS, setting, False).step_seconds)
    return np.median(seconds[~np.array(is_on)]), np.median(seconds[is_on])


def print_result(workload, who, ranks, baseline):
    if not all(np.array_equal(rank.update, ranks[0].update) for rank in ranks):
        raise SystemExit(f"{who}: the ranks ended with different weights")
    seconds, baseline_seconds = (max(rank.seconds for rank in each) for each in (ranks, baseline))
    error = np.linalg.norm(ranks[0].update - baseline[0].update) / np.linalg.norm(baseline[0].update)
    work, has_cores = np.array([rank.work for rank in ranks]), len(ranks) <= os.cpu_count()
    measure.print_row(
        workload,
        who,
        *((f"{seconds:.1f} s", f"{baseline_seconds / seconds:.2f}×") if has_cores else ("", "")),
        f"{work.max(0).sum():,}",
        f"{work.max(0).sum() / work.mean(0).sum():.2f}×",
        "" if ranks is baseline else f"{error:.0e}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BY_NAME, help="may be repeated")
    parser.add_argument("--ranks", type=int, default=2, help="with more than there are cores, no time is given")
    parser.add_argument("--rollouts", metavar="FILE", help="recorded groups to use in place of synthetic ones")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, help="optimizer steps, in place of the workload's own")
    parser.add_argument("--overhead", action="store_true", help="only switch balancing on and off between steps")
    options = parser.parse_args()
    check_setting_options(parser, options, needs_old_trl=False)
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")

    print(f"{measure.hardware('cpu')}, float32, {options.ranks} ranks over gloo\n")
    figures = "by", "time", "speed", "busiest rank's work", "against the mean", "update error"
    measure.print_header("workload", *(("a step without balancing", "with") if options.overhead else figures))
    for workload in options.workload or RANKS:
        setting = Setting(workload, options.model, options.rollouts, "cpu", "float32", options.steps, warm_up=True)
        if options.overhead:
            without, with_it = on_ranks(alternating_steps, setting, ranks=options.ranks)[0]
            measure.print_row(workload, f"{without:.3f} s", f"{with_it:.3f} s ({with_it / without - 1:+.1%})")
            continue
        baseline = on_ranks(train_rank, FAIR, setting, ranks=options.ranks)
        print_result(workload, FAIR, baseline, baseline)
        for who in (UNBALANCED, OURS):
            print_result(workload, who, on_ranks(train_rank, who, setting, ranks=options.ranks), baseline)


if __name__ == "__main__":
    main()
