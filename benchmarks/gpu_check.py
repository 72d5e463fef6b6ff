"""Everything that needs a GPU: the tests on the device, compute-sanitizer, and the benchmarks. Needs no network.

Run as `make gpu-check`. With `--rehearse` the same steps run on the CPU, at toy sizes.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from benchmarks import gpu_steps, measure

_STEP = "from benchmarks.gpu_steps import Steps; steps = Steps(rehearse={}); steps._say_which_back_end(); steps.{}()"
_SECONDS = 540  # With the build before it, a step then fits into ten minutes.


def run_step(name, options, report):
    """In a process of its own, since a fault on a GPU ends all later use of it. Returns the outcome."""
    command = [sys.executable, "-u", "-c", _STEP.format(options.rehearse, name)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=gpu_steps.ROOT, start_new_session=True, **output) as step:

        def stop():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)

        timer = threading.Timer(options.seconds, stop)
        timer.start()
        try:
            for line in step.stdout:
                report(line.rstrip("\n"))
            step.wait()
        finally:
            timed_out = not timer.is_alive() or timer.finished.is_set()
            timer.cancel()
            stop()
    if timed_out or step.returncode == -signal.SIGKILL:
        return "FAILED: out of time or memory"
    return {0: "passed", gpu_steps.NOT_RUN: "not run"}.get(step.returncode, "FAILED")


def _options():
    steps = "\n".join(f"  {name:<12}{getattr(gpu_steps.Steps, name).__doc__}" for name in gpu_steps.NAMES)
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"steps:\n{steps}", formatter_class=layout)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all, in the order below")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help=f"the limit for each step (default: {_SECONDS})"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu-check"), help="the folder for summary.md and log.md"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in gpu_steps.NAMES]:
        parser.error(f"there is no step {unknown[0]}. Choose from {', '.join(gpu_steps.NAMES)}")
    # With several in sight, transformers would wrap the model in DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not options.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{options.output} cannot be written: {error.strerror}")
    return options


def main():
    options = _options()
    os.environ |= {"HF_HUB_OFFLINE": "1", "PATCHER_STRICT": "1"}
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the running step ends too.
    hardware = measure.hardware("cpu" if options.rehearse else "cuda")
    chosen, page = options.steps or gpu_steps.NAMES, options.output / "summary.md"
    # Steps that ran in earlier commands, on this hardware, stay in the summary.
    earlier = page.read_text() if page.exists() and page.read_text().startswith(hardware) else ""
    outcomes = {
        name: rest for name, rest in re.findall(r"^\| (\w+) \| (.*) \|$", earlier, re.M) if name in gpu_steps.NAMES
    }
    outcomes |= dict.fromkeys(chosen, "not reached |")

    def summary():
        rows = [f"| {name} | {outcome} |" for name, outcome in outcomes.items()]
        text = "\n".join([hardware, "", "| step | outcome | time |", "| --- | --- | --- |", *rows, ""])
        page.write_text(text)
        return text

    with (options.output / "log.md").open("a") as log:

        def report(line):
            for stream in (sys.stdout, log):
                print(line, file=stream, flush=True)

        for name in chosen:
            outcomes[name], start = "cut short |", time.perf_counter()
            summary()
            report(f"\n## {name}\n")
            outcomes[name] = f"{run_step(name, options, report)} | {time.perf_counter() - start:.0f} s"
            report(f"\n{summary()}")
    sys.exit(any("FAILED" in outcomes[name] for name in chosen))


if __name__ == "__main__":
    main()
