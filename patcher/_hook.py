"""The import hook that rewrites TRL's trainer. It never writes into TRL's folder."""

import importlib.util
import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from patcher import _cache, _flags, _status

TRAINER_MODULE = "trl.trainer.grpo_trainer"


def install() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    if TRAINER_MODULE not in sys.modules:
        return
    if _flags.current().leave_trl_untouched:
        _status.report_trl(_trl_version(), _status.SWITCHED_OFF)
    else:
        _leave_untouched("its trainer was imported first. Move `import patcher` above every import from trl")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != TRAINER_MODULE:
            return None
        if _flags.current().leave_trl_untouched:
            _status.report_trl(_trl_version(), _status.SWITCHED_OFF)
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            _patch(spec)
        return spec


class _Loader(SourceFileLoader):
    """Serves the rewritten code, under a file name whose lines are the ones that run."""

    def __init__(self, name: str, source: str, code: CodeType) -> None:
        super().__init__(name, code.co_filename)
        self._source = source
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        # An entry with no modification time is never evicted, so it outlives the cache folder.
        linecache.cache[self.path] = (len(self._source), None, self._source.splitlines(True), self.path)
        return self._code

    def get_source(self, fullname: str) -> str:
        return self._source


def _patch(spec: ModuleSpec) -> None:
    if type(spec.loader) is not SourceFileLoader:
        return _leave_untouched(f"its trainer is loaded by {type(spec.loader).__name__}, not from its source")
    if stranger := _shadowing_package():
        return _leave_untouched(
            f"{stranger} hides grpo-patcher's own `replacements` package. Rename it, or if it is the "
            "unrelated package from PyPI, run `pip uninstall replacements` and reinstall grpo-patcher"
        )
    source = spec.loader.get_source(spec.name) or ""
    rewrite = _cache.rewritten(source, _trl_version())
    if rewrite.code is None:
        return _leave_untouched(rewrite.refusal)
    spec.loader = _Loader(spec.name, rewrite.source, rewrite.code)
    spec.origin = rewrite.code.co_filename
    spec.cached = None
    _status.report_trl(_trl_version(), "TRL is patched, and has not needed this yet")


def _shadowing_package() -> str | None:
    found = importlib.util.find_spec("replacements")
    if found is None:
        return None  # A broken install: the trainer's own import says so.
    folders = found.submodule_search_locations or ()
    if any(os.path.exists(os.path.join(folder, "_trl.py")) for folder in folders):
        return None
    return found.origin or next(iter(folders))


def _leave_untouched(reason: str) -> None:
    message = f"TRL {_trl_version()} is left untouched: {reason}"
    _status.report_trl(_trl_version(), message)
    if _flags.current().batch_invariant:
        raise _status.no_invariance(message)
    _status.fall_back(message)


def _trl_version() -> str:
    return str(getattr(sys.modules.get("trl"), "__version__", "unknown"))
