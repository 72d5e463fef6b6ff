"""A fresh import of any TRL release, stock or patched, without the seconds that its libraries take to import.

One worker for each library stack imports it once, and forks for each call.
"""

import gc
import importlib
import os
import pickle
import sys
import traceback

from packaging.version import Version

from tests.support.stacks import installed, library_folders, trl_folder
from tests.support.worker import NEW, Worker, WorkerError, environment

_LIBRARIES = ("datasets", "libcst.matchers", "peft", "transformers.trainer", "tests.support.training")
_LIBRARIES += tuple(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mixtral"))


class Forks:
    def __init__(self):
        self._workers = {}

    def _run(self, release, modes, function, *args, trl=None, stack=None, flags=None):
        """`function(*args)`, patched or not for each of `modes`.

        `trl` holds an edited copy of the release, and `stack` names other libraries than its usual ones.
        """
        folders = [installed(stack)] if stack else library_folders(release)
        path = os.pathsep.join([*map(str, folders), environment()["PYTHONPATH"]])
        if path not in self._workers:
            interpreted = {"TRITON_INTERPRET": "1"} if Version(release).release[:2] == (1, 15) else {}
            self._workers[path] = Worker(NEW, patched=None, PYTHONPATH=path, **interpreted)
        job = pickle.dumps((function, args))
        replies = self._workers[path](_in_forks, str(trl or trl_folder(release)), modes, job, flags=flags)
        results = [pickle.loads(reply) for reply in replies]
        for succeeded, value in results:
            if not succeeded:
                raise WorkerError(value)
        return [value for _, value in results]

    def __call__(self, release, patched, function, *args, **options):
        return self._run(release, [patched], function, *args, **options)[0]

    def both(self, release, function, *args, **options):
        """The results patched and stock, computed side by side."""
        return self._run(release, [True, False], function, *args, **options)

    def close(self):
        for worker in self._workers.values():
            worker.close()


def _in_forks(trl, modes, job):
    for name in _LIBRARIES:
        importlib.import_module(name)
    assert not {"trl", "patcher"} & sys.modules.keys()
    gc.freeze()  # A collection in the child would copy every page.
    replies = []
    for child, pipe in [_fork(trl, patched, job) for patched in modes]:
        with pipe:
            reply = pipe.read()
        status = os.waitpid(child, 0)[1]
        replies.append(reply or pickle.dumps((False, f"the fork died with status {status}")))
    return replies  # Still pickled: a status would import `patcher` here, and so patch later forks.


def _fork(trl, patched, job):
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, os.fdopen(reading, "rb")
    try:
        try:
            sys.path.insert(0, trl)
            if patched:
                importlib.import_module("patcher")
            function, args = pickle.loads(job)
            reply = pickle.dumps((True, function(*args)))
            trainer = getattr(sys.modules.get("trl.trainer.grpo_trainer"), "GRPOTrainer", None)
            assert patched or not hasattr(trainer, "_patcher_release"), f"{function.__name__} patched a stock fork"
        except Exception:  # noqa: BLE001 (the caller raises it again)
            reply = pickle.dumps((False, traceback.format_exc()))
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(reply)
    finally:
        os._exit(0)
