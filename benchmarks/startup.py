"""What `import patcher` adds to importing TRL's trainer, with a warm cache, and to the first use of a trainer.

Run as `python -m benchmarks.startup`. The libraries that the trainer needs are imported before the clock starts:
they take seconds, and their noise would hide the difference.
"""

import os
import statistics
import subprocess
import sys

_PROGRAM = """
import sys, time
import trl.trainer.grpo_trainer
del sys.modules["trl.trainer.grpo_trainer"]
{}
start = time.perf_counter()
{}
print(1000 * (time.perf_counter() - start))
"""
_STOCK = "import trl.trainer.grpo_trainer"
_PATCHED = f"import patcher; {_STOCK}"


def milliseconds(statement, before=""):
    command = [sys.executable, "-c", _PROGRAM.format(before, statement)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    times = [float(subprocess.check_output(command, env=environment)) for _ in range(4)]
    return statistics.median(times[1:])  # The first run warms the caches.


if __name__ == "__main__":
    stock, patched = milliseconds(_STOCK), milliseconds(_PATCHED)
    print(f"import: stock {stock:.1f} ms, patched {patched:.1f} ms: {patched - stock:.1f} ms more")
    print(f"first use of a trainer: {milliseconds('from replacements._trl import train', _PATCHED):.1f} ms more")
