"""The head, entropy included, beside its bare matrix products.

Run as `python -m benchmarks.floor`. Each product's floor is the fastest of torch's routes for it, found in this run.
"""

import argparse
import dataclasses
import functools
import itertools
import os

import torch

from benchmarks import measure
from benchmarks.heads import Problem, ours, step, warm_up

SHAPES = [Problem(), Problem(hidden_size=2304, vocabulary=256_000, softcap=30.0)]
PRODUCTS_OF = {
    "no gradient": ["logits"],
    "frozen": ["logits", "hidden gradient"],
    "trainable": ["logits", "logits", "hidden gradient", "weight gradient"],
}
_CPU_TRIAL_COLUMNS = 8192


def _mm(left, right, out):
    torch.mm(left, right, out=out)


def _onednn(left, right, out):
    torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def product_seconds(product, operator, width, hidden, weight, repeats=1):
    """One product, `width` columns of the vocabulary at a time. Buffers, sums and casts are free."""
    tile = torch.rand(len(hidden) * width, dtype=hidden.dtype, device=hidden.device)
    like_hidden, like_strip = torch.zeros_like(hidden), torch.zeros_like(weight[:width])

    def run():
        for strip in weight.split(width):
            logits = tile[: len(hidden) * len(strip)].view(len(hidden), len(strip))
            operands = {
                "logits": (hidden, strip.T, logits),
                "hidden gradient": (logits, strip, like_hidden),
                "weight gradient": (logits.T, hidden, like_strip[: len(strip)]),
            }
            operator(*operands[product])

    return measure.best_seconds(run, hidden.device, repeats)


def floor_seconds(product, hidden, weight, repeats):
    if not hidden.is_cpu:
        return min(product_seconds(product, _mm, w, hidden, weight, repeats + 1) for w in (8192, 16384, len(weight)))
    # Half-precision inputs may also be multiplied as float32, which most CPUs do faster.
    routes = [(_mm, dtype) for dtype in {hidden.dtype, torch.float32}]
    if torch.backends.mkldnn.is_available():
        native = hidden.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        routes += [(_onednn, dtype) for dtype in {hidden.dtype if native else torch.float32, torch.float32}]

    def trial(operator, dtype, width, columns):
        return product_seconds(product, operator, width, hidden.to(dtype), weight[:columns].to(dtype), repeats=2)

    glimpses = {route: trial(*route, 128, 128) for route in routes}
    hopeful = [route for route in routes if glimpses[route] < 2 * min(glimpses.values())]
    candidates = [(*route, width) for route in hopeful for width in (1024, 2048, _CPU_TRIAL_COLUMNS)]
    operator, dtype, width = min(candidates, key=lambda candidate: trial(*candidate, _CPU_TRIAL_COLUMNS))
    return product_seconds(product, operator, width, hidden.to(dtype), weight.to(dtype), repeats)


def print_header():
    measure.print_header("hidden size", "vocabulary", "soft cap", "dtype", "threads", *PRODUCTS_OF)


def report(problem, repeats):
    """One row: for each mode, our time over the floor's."""
    tensors = problem.tensors()
    floor = functools.cache(lambda product: floor_seconds(product, *tensors[:2], repeats))
    cells = []
    for mode, products in PRODUCTS_OF.items():
        bare = sum(map(floor, products))
        in_mode = dataclasses.replace(problem, mode=mode)
        warm_up(ours, in_mode, *tensors)
        seconds = measure.best_seconds(functools.partial(step, ours, in_mode, *tensors), problem.device, repeats)
        cells.append(f"{seconds / bare:.2f}× ({seconds:.3g} s)")
    threads = torch.get_num_threads() if problem.device == "cpu" else ""
    sizes = (f"{problem.hidden_size:,}", f"{problem.vocabulary:,}")
    measure.print_row(*sizes, "yes" if problem.softcap else "no", problem.dtype, threads, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden-size", type=int, choices=[shape.hidden_size for shape in SHAPES])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, help="default: one, and all")
    parser.add_argument("--repeats", type=int, default=1, help="the best time counts")
    options = parser.parse_args()
    os.environ["PATCHER_STRICT"] = "1"

    print(f"{measure.hardware('cpu')}, {Problem.tokens:,} tokens\n")
    print_header()
    for shape, dtype, threads in itertools.product(
        [shape for shape in SHAPES if options.hidden_size in (None, shape.hidden_size)],
        [options.dtype] if options.dtype else ["float32", "bfloat16"],
        [options.threads] if options.threads else sorted({1, torch.get_num_threads()}),
    ):
        torch.set_num_threads(threads)
        report(dataclasses.replace(shape, dtype=dtype), options.repeats)


if __name__ == "__main__":
    main()
