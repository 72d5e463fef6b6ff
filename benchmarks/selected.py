"""`selected_logprobs` beside `log_softmax` with `gather`, and beside TRL's `selective_log_softmax`.

Run as `python -m benchmarks.selected`.
"""

import argparse
import os

import torch

from benchmarks import measure


def ours(logits, targets, rows=None):
    from replacements import selected_logprobs

    return selected_logprobs(logits, targets, rows=rows)


def plain(logits, targets):
    return logits.log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)


def trl(logits, targets):
    from trl.trainer.utils import selective_log_softmax

    return selective_log_softmax(logits, targets)


SCORERS = {"grpo-patcher": ours, "log_softmax, gather": plain, "TRL": trl}


def tensors(shape, dtype, device):
    torch.manual_seed(0)
    logits = torch.randn(shape, dtype=getattr(torch, dtype), device=device).mul_(3)
    return logits, torch.randint(shape[-1], shape[:-1], device=device)


def megabytes_beyond_inputs(name, shape, dtype, device):
    logits, targets = tensors(shape, dtype, device)
    SCORERS[name](logits[:1, :2], targets[:1, :2])
    peak = measure.PeakMemory(device)
    SCORERS[name](logits, targets)
    return peak.megabytes()


def seconds(scorer, arguments, device, repeats):
    scorer(*arguments)
    return measure.best_seconds(lambda: scorer(*arguments), device, repeats)


def compare(shape, dtype, device, repeats):
    logits, targets = tensors(shape, dtype, device)
    torch.testing.assert_close(
        ours(logits, targets)[0].double(), plain(logits[0].double(), targets[0]), rtol=0, atol=1e-4
    )
    times = {name: seconds(scorer, (logits, targets), device, repeats) for name, scorer in SCORERS.items()}
    for name, time in times.items():
        memory = measure.in_new_process(
            megabytes_beyond_inputs, name, shape, dtype, device, environment=measure.FOR_MEMORY
        )
        measure.print_row(
            dtype, name, f"{1000 * time:.3g} ms", f"{time / times['grpo-patcher']:.2f}×", f"{memory:,.0f} MB"
        )


def choose_rows(shape, dtype, device, repeats):
    logits, targets = tensors(shape, dtype, device)
    shuffled = torch.randperm(targets.numel(), device=device)
    shares = (1, 0.5, 0.25, 0.1)
    times = [seconds(ours, (logits, targets, shuffled[: round(s * len(shuffled))]), device, repeats) for s in shares]
    for share, time in zip(shares, times, strict=True):
        measure.print_row(dtype, f"{share:.0%}", f"{1000 * time:.3g} ms", f"{time / times[0]:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], action="append", help="default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5, help="the best time counts")
    options = parser.parse_args()
    shape = (options.batch, options.length, options.vocabulary)
    dtypes = options.dtype or ["float32", "bfloat16", "float16"]
    os.environ["PATCHER_STRICT"] = "1"

    print(f"{measure.hardware(options.device)}, {torch.get_num_threads()} threads, logits of {list(shape)}\n")
    measure.print_header("logits", "by", "time", "time against ours", "extra memory")
    for dtype in dtypes:
        compare(shape, dtype, options.device, options.repeats)
    print()
    measure.print_header("logits", "rows chosen", "time", "share of the time")
    choose_rows(shape, dtypes[0], options.device, options.repeats)


if __name__ == "__main__":
    main()
