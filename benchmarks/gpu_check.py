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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import gpu_steps, measure

_STEP = "from benchmarks.gpu_steps import Steps; steps = Steps(rehearse={}); steps.{}()"
_FIRST = "self_check"
_SECONDS = 510  # With the build before it, the command then fits into ten minutes.


def run_step(name, rehearse, seconds, report, running):
    """In a process of its own, since a fault on a GPU ends all later use of it. Returns the outcome.

    `running` gets a function that ends it.
    """
    command = [sys.executable, "-u", "-c", _STEP.format(rehearse, name)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=gpu_steps.ROOT, start_new_session=True, **output) as step:

        def stop():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, stop)
        running.append(stop)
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
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"`all`, or by default: {' '.join(gpu_steps.DEFAULT)}")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help=f"the limit for the whole command (default: {_SECONDS})"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu-check"), help="the folder for summary.md and log.md"
    )
    options = parser.parse_args()
    options.steps = gpu_steps.NAMES if options.steps == ["all"] else options.steps or gpu_steps.DEFAULT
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


def _batches(chosen):
    tests = [name for name in chosen if name not in (_FIRST, *gpu_steps.TIMED)]
    return [[_FIRST], *[tests] * bool(tests), *([name] for name in chosen if name in gpu_steps.TIMED)]


def main():
    options = _options()
    os.environ |= {"HF_HUB_OFFLINE": "1", "PATCHER_STRICT": "1"}
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the running step ends too.
    hardware = measure.hardware("cpu" if options.rehearse else "cuda")
    chosen, page = list(dict.fromkeys([_FIRST, *options.steps])), options.output / "summary.md"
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

    deadline, running, printing = time.perf_counter() + options.seconds, [], threading.Lock()

    def report(*lines):
        with printing, (options.output / "log.md").open("a") as log:
            for stream in (sys.stdout, log):
                print(*lines, sep="\n", file=stream, flush=True)

    def run(name, seconds, *, alone):
        """Steps that run side by side print once they are done."""
        start, lines = time.perf_counter(), []
        say = report if alone else lines.append
        say(f"\n## {name}\n")
        outcome = run_step(name, options.rehearse, seconds, say, running)
        outcomes[name] = f"{outcome} | {time.perf_counter() - start:.0f} s"
        report(*lines, f"\n{name}: {outcome}")

    batches = _batches(chosen)
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2)) as pool:
        try:
            for number, batch in enumerate(batches):
                # What a batch leaves of its share goes to the later ones. The self-check takes next to none.
                seconds = (deadline - time.perf_counter()) / (len(batches) - max(number, 1) or 1)
                outcomes |= dict.fromkeys(batch, "cut short |")
                summary()
                end = time.perf_counter() + seconds
                list(pool.map(lambda name: run(name, end - time.perf_counter(), alone=len(batch) == 1), batch))  # noqa: B023
                if batch == [_FIRST] and "FAILED" in outcomes[_FIRST]:
                    os.environ |= dict.fromkeys(["PATCHER_BACKEND", "GRPO_TEST_BACKEND"], "triton")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for stop in running:
                stop()
    report(f"\n{summary()}")
    sys.exit(any("FAILED" in outcomes[name] for name in chosen))


if __name__ == "__main__":
    main()
