import subprocess
import sys

from benchmarks import offline_model
from tests.support.worker import environment


def test_the_ddp_benchmark_compares_both_runs(tmp_path):
    offline_model.save(tmp_path, "tiny", "cpu")
    command = [sys.executable, "-m", "benchmarks.ddp", "--model", tmp_path, "--steps", "1"]
    finished = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=280)
    assert finished.returncode == 0, finished.stderr
    stock, patched = ([cell.strip() for cell in line.split("|")[1:-1]] for line in finished.stdout.splitlines()[-2:])
    assert (stock[0], patched[0]) == ("TRL", "grpo-patcher")
    theirs, ours = ([int(count.replace(",", "")) for count in row[3].split(" and ")] for row in (stock, patched))
    assert all(0 < fewer < more for fewer, more in zip(ours, theirs, strict=True))
    assert 0 < float(patched[5]) < 1e-4
