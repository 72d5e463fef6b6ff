"""Runs a trial in a process of its own: TRL is patched or not for good, and running out of memory can kill."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from patcher._cli.crashes import cause_of
from patcher._cli.exits import Exit, Stop
from patcher._cli.verifying.job import PATCHED, SURVEY, Job, Outcome

OUT_OF_DISK, OUT_OF_MEMORY = 74, 75
"""A trial's exit codes."""
_KILLED = -9
_LINES_OF_LOG = 25
FLAGS_LEFT_OUT = ("PATCHER_SEQUENCE_PARALLEL", "PATCHER_GENERATION_STEPS")
"""They change what several processes do, or what is sampled, and not what a batch's gradient is."""
_LEFT_OUT = (*FLAGS_LEFT_OUT, "PATCHER_RECORD", "RANK", "LOCAL_RANK", "WORLD_SIZE")


class TrialFailed(Exception):
    """Its message is the cause, with a traceback where one helps. `cause` is one line."""

    def __init__(self, message: str, *, out_of_memory: bool, was_training: bool, cause: str = "") -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory
        self.was_training = was_training
        self.cause = cause


@contextmanager
def trial_folder() -> Iterator[Path]:
    """A scheduler's SIGTERM ends the running trial too, and removes gigabytes of gradients."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="grpo-patcher-") as name:
            yield Path(name)
    finally:
        signal.signal(signal.SIGTERM, before)


def launch(who: str, job: Job, folder: Path) -> Outcome:
    (folder / "job").write_bytes(pickle.dumps(job))
    (folder / "training").unlink(missing_ok=True)
    command = [sys.executable, "-m", "patcher._cli.verifying.trial", who, str(folder)]
    print(f"{who}: importing TRL", file=sys.stderr, flush=True)
    # A trial's standard output is its progress. All that the libraries print goes to the other stream.
    done = subprocess.run(
        command, env=_environment(who, job), stdin=subprocess.DEVNULL, stdout=sys.__stderr__, stderr=subprocess.PIPE
    )
    if done.returncode == OUT_OF_DISK:
        raise Stop(Exit.INCONCLUSIVE, f"the gradients cannot be written to {folder}. Set TMPDIR to a folder with room")
    if done.returncode != 0:
        was_training = (folder / "training").exists()
        # A failure to load is the input's fault, and one line says it. One in training needs its traceback.
        log = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-_LINES_OF_LOG:])
        cause, out_of_memory = cause_of(done), done.returncode in (OUT_OF_MEMORY, _KILLED)
        message = log if was_training and done.returncode > 0 else cause
        raise TrialFailed(message, out_of_memory=out_of_memory, was_training=was_training, cause=cause)
    outcome: Outcome = pickle.loads((folder / "outcome").read_bytes())
    return outcome


def without_patching(variables: Mapping[str, str]) -> dict[str, str]:
    others = {name: value for name, value in variables.items() if not name.startswith("PATCHER_")}
    return others | {"PATCHER_DISABLE": "1"}


def _environment(who: str, job: Job) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _LEFT_OUT}
    if who not in (PATCHED, SURVEY):
        variables = without_patching(variables)
    # With several GPUs in sight, the trainer would wrap the model in DataParallel.
    index = int(job.device.partition(":")[2] or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = str(index) if visible is None else "".join(visible.split(",")[index : index + 1])
    return variables | {"CUDA_VISIBLE_DEVICES": chosen}
