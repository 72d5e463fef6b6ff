"""What `import patcher` adds to importing TRL's trainer, with a warm cache.

Run as `python -m benchmarks.startup`. The libraries that the trainer needs are imported before the clock starts:
they take seconds, and their noise would hide the difference.
"""

import os
import statistics
import subprocess
import sys

_PROGRAM = """
import importlib, sys, time
import trl.trainer.grpo_trainer
del sys.modules["trl.trainer.grpo_trainer"]
start = time.perf_counter()
for name in sys.argv[1:]:
    importlib.import_module(name)
print(1000 * (time.perf_counter() - start))
"""


def milliseconds(*modules):
    command = [sys.executable, "-c", _PROGRAM, *modules, "trl.trainer.grpo_trainer"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    times = [float(subprocess.check_output(command, env=environment)) for _ in range(4)]
    return statistics.median(times[1:])  # The first run warms the caches.


if __name__ == "__main__":
    stock, patched = milliseconds(), milliseconds("patcher")
    print(f"stock {stock:.1f} ms, patched {patched:.1f} ms: {patched - stock:.1f} ms more")
