"""Runs test code in another process: stock TRL or patched, on any release.

A worker lives for the whole test run, since importing TRL takes seconds.
"""

import gc
import importlib
import os
import pickle
import select
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

from tests.support.cleanup import leaving_nothing
from tests.support.stacks import NEW, OLD, ROOT, folders_of

RELEASES = (NEW, OLD)
# An editable install has a finder of its own, which would win over a package that hides ours.
WITHOUT_EDITABLE = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]"
_TIME_LIMIT = 600
TRUSTED = {"PATCHER_TRUST_HOOKS": "1"}
default_flags = {}
"""Every call gets these too. The fixture `trusted` sets them."""


def environment(release=NEW, **variables):
    """This process's environment with no flags but `variables`, on the libraries of `release`."""
    # Libraries may have come by PYTHONPATH, on a machine without a network. Another release's must not follow.
    carried = (Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each)
    paths = [ROOT, *folders_of(release), *(each for each in carried if not each.is_relative_to(ROOT / ".stacks"))]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PATCHER_")}
    quiet = {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    if backend := os.environ.get("GRPO_TEST_BACKEND"):  # The GPU check's, once the CUDA kernels have failed.
        inherited["PATCHER_BACKEND"] = backend
    return inherited | quiet | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables


def run_python(code, release=NEW, **variables):
    """Runs `code` in a new interpreter, and returns the finished process."""
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=environment(release, **variables), capture_output=True, text=True, timeout=_TIME_LIMIT
    )


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, release, patched, **variables):
        """With `patched=None`, the worker is a parent of forks, and each of those is stock or patched."""
        command = [sys.executable, "-m", __name__, {True: "patched", False: "stock", None: "parent"}[patched]]
        self._process = subprocess.Popen(
            command, env=environment(release, **variables), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def start(self, function, *args, flags=None, **kwargs):
        """Begins `function(*args, **kwargs)`, with `flags` in the environment. `finish` gives its result."""
        pickle.dump(
            (function.__module__, function.__name__, args, kwargs, default_flags | (flags or {})), self._process.stdin
        )
        self._process.stdin.flush()

    def finish(self):
        if not select.select([self._process.stdout], [], [], _TIME_LIMIT)[0]:
            self._process.kill()
            raise WorkerError("the worker hangs")
        succeeded, value = pickle.load(self._process.stdout)
        if not succeeded:
            raise WorkerError(value)
        return value

    def __call__(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.finish()

    def close(self):
        self._process.communicate(timeout=_TIME_LIMIT)


class _RefusePatcher:
    """A stock worker is the oracle of later tests too, and `patcher` would rewrite any trainer that they import."""

    @staticmethod
    def find_spec(name, path, target=None):
        assert name != "patcher", "a stock worker must not import `patcher`: import it in the function that needs it"


def _serve(kind):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")
    if kind == "stock":
        sys.meta_path.insert(0, _RefusePatcher)
    elif kind == "patched":
        importlib.import_module("patcher")
        # Loaded now: a module that first loaded under one test's mock would keep that mock.
        assert importlib.import_module("replacements._trl").score
    while sys.stdin.buffer.peek(1):
        try:
            module, name, args, kwargs, flags = pickle.load(sys.stdin.buffer)
            with mock.patch.dict(os.environ, flags), leaving_nothing():
                reply = pickle.dumps((True, getattr(importlib.import_module(module), name)(*args, **kwargs)))
        except Exception:  # noqa: BLE001 (the caller raises it again)
            reply = pickle.dumps((False, traceback.format_exc()))
        replies.write(reply)
        replies.flush()
        # Every trainer starts with a collection, and walking all that was imported would take longer than its run.
        gc.collect()
        gc.freeze()


if __name__ == "__main__":
    _serve(sys.argv[1])
