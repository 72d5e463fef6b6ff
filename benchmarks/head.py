"""The head, forward and backward with entropy, beside TRL 1.20's and full logits.

Run as `python -m benchmarks.head`.
"""

import argparse
import dataclasses
import os

import torch

from benchmarks import measure
from benchmarks.heads import FULL_LOGITS, HEADS, OURS, TRL, Problem, step, warm_up


def seconds(name, problem, repeats):
    tensors = problem.tensors()
    warm_up(HEADS[name], problem, *tensors)
    return measure.best_seconds(lambda: step(HEADS[name], problem, *tensors), problem.device, repeats)


def megabytes_beyond_inputs_and_gradients(name, problem):
    tensors = problem.tensors()
    warm_up(HEADS[name], problem, *tensors)
    peak = measure.PeakMemory(problem.device)
    gradients = step(HEADS[name], problem, *tensors)
    return peak.megabytes() - sum(gradient.nbytes for gradient in gradients) / 2**20


def print_header():
    measure.print_header("head", "tokens", "by", "time", "speed against TRL", "extra memory")


def report(names, problem, repeats):
    times = {name: seconds(name, problem, repeats) for name in names}
    for name, time in times.items():
        meter = (megabytes_beyond_inputs_and_gradients, name, problem)
        on_cpu = problem.device == "cpu"
        memory = measure.in_new_process(*meter, environment=measure.FOR_MEMORY) if on_cpu else meter[0](*meter[1:])
        speed = f"{times[TRL] / time:.2f}×" if TRL in times else ""
        measure.print_row(problem.mode, f"{problem.tokens:,}", name, f"{time:.3g} s", speed, f"{memory:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=Problem.tokens)
    parser.add_argument("--hidden-size", type=int, default=Problem.hidden_size)
    parser.add_argument("--vocabulary", type=int, default=Problem.vocabulary)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default=Problem.dtype)
    parser.add_argument("--device", default=Problem.device)
    parser.add_argument("--repeats", type=int, default=2, help="the best time counts")
    options = vars(parser.parse_args())
    repeats = options.pop("repeats")
    problem = Problem(**options)
    os.environ["PATCHER_STRICT"] = "1"

    print(f"{measure.hardware(problem.device)}, {torch.get_num_threads()} threads, {problem.dtype}\n")
    print_header()
    for mode in ("frozen", "trainable"):
        report([OURS, TRL, FULL_LOGITS], dataclasses.replace(problem, mode=mode), repeats)
    report([OURS], dataclasses.replace(problem, tokens=10 * problem.tokens), 1)


if __name__ == "__main__":
    main()
