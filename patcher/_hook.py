"""The import hook that rewrites TRL's trainers. It never writes into TRL's folder."""

import importlib.util
import linecache
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from patcher import _cache, _flags, _other_trainers, _status

TRAINER_MODULE = "trl.trainer.grpo_trainer"
_RLOO_MODULE = "trl.trainer.rloo_trainer"
_MODULES = (TRAINER_MODULE, _RLOO_MODULE)
_UNSLOTH = "Unsloth is loaded, and builds a trainer of its own from TRL's source"


def install() -> None:
    # A notebook may import us afresh, and an earlier finder would report to a status that nobody reads.
    others = [finder for finder in sys.meta_path if not _is_ours(finder)]
    installed = len(others) < len(sys.meta_path)
    sys.meta_path[:] = [_Finder(), *others]
    if installed:
        return
    # One warning is enough: `from trl import *` imports both.
    for name in [name for name in _MODULES if name in sys.modules][:1]:
        if _flags.current().leave_trl_untouched:
            _switched_off()
        elif "unsloth" in sys.modules:
            _leave_untouched(name, _UNSLOTH)
        else:
            _leave_untouched(name, "its trainer was imported first. Move `import patcher` above every import from trl")


def _is_ours(finder_or_loader: object) -> bool:
    """By name, since a notebook that reloads this module makes a new class."""
    return type(finder_or_loader).__module__ == __name__


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith("unsloth."):  # Not "unsloth" itself, which other libraries look up without importing it.
            _hand_back_to_unsloth()
        if not _other_trainers.has_a_trainer(name):
            return None
        if _flags.current().leave_trl_untouched:
            _switched_off()
            return None
        others = (finder for finder in sys.meta_path if not _is_ours(finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and name in _MODULES:
            _patch(spec)
        elif spec is not None and type(spec.loader) is SourceFileLoader and "unsloth" not in sys.modules:
            spec.loader = _other_trainers.Loader(name, spec.loader.path)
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
    name = spec.name
    if "unsloth" in sys.modules:
        return _leave_untouched(name, _UNSLOTH)
    if type(spec.loader) is not SourceFileLoader:
        return _leave_untouched(name, f"its trainer is loaded by {type(spec.loader).__name__}, not from its source")
    if too_old := torch_too_old():
        return _leave_untouched(name, too_old)
    if hidden := replacements_hidden():
        return _leave_untouched(name, hidden)
    path = Path(spec.loader.path)
    rewrite = _cache.rewritten(spec.loader.get_source(name) or "", _trl_version(), _helpers(path), path.stem)
    if rewrite.code is None:
        return _leave_untouched(name, rewrite.refusal)
    spec.loader = _Loader(name, rewrite.source, rewrite.code)
    spec.origin = rewrite.code.co_filename
    spec.cached = None
    if _speaks_for_the_status(name):
        _status.report_trl(_trl_version(), note=rewrite.note)
    if name == TRAINER_MODULE:
        _point_to_steps_per_generation(rewrite.source)


def _helpers(trainer: Path) -> str:
    try:
        return importlib.util.decode_source(trainer.with_name("utils.py").read_bytes())
    except FileNotFoundError:
        return ""


def _hand_back_to_unsloth() -> None:
    """Unsloth copies the trainer's source and edits its text, so it has to find TRL's own."""
    for name in _MODULES:
        if _is_ours(getattr(sys.modules.get(name), "__loader__", None)):
            importlib.reload(sys.modules[name])


def _point_to_steps_per_generation(rewritten: str) -> None:
    if _flags.current().generation_steps is not None and "served_ahead" not in rewritten:
        warnings.warn(
            f"PATCHER_GENERATION_STEPS is for TRL 0.16, and does nothing on TRL {_trl_version()}, which has a "
            "generation batch of its own. Set `steps_per_generation` in GRPOConfig instead (from TRL 0.18).",
            stacklevel=2,
        )


def torch_too_old() -> str | None:
    """pip does not see to this, since a requirement would let it replace the user's torch."""
    from importlib import metadata

    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None
    # An interrupted install leaves a record without a version.
    if not version or tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 5):
        return None
    return f"torch {version} is too old. Upgrade to 2.5 or later"


def replacements_hidden() -> str | None:
    found = importlib.util.find_spec("replacements")
    if found is None:
        return None  # A broken install: the trainer's own import says so.
    folders = found.submodule_search_locations or ()
    if any(os.path.exists(os.path.join(folder, "_trl")) for folder in folders):
        return None
    return (
        f"{found.origin or next(iter(folders))} hides grpo-patcher's own `replacements` package. Rename it, or if it "
        "is the unrelated package from PyPI, run `pip uninstall replacements` and reinstall grpo-patcher"
    )


def _speaks_for_the_status(name: str) -> bool:
    return name == TRAINER_MODULE or TRAINER_MODULE not in sys.modules


def _switched_off() -> None:
    _status.report_trl(_trl_version(), _status.SWITCHED_OFF)
    _status.untouched |= dict.fromkeys(_MODULES, _status.SWITCHED_OFF)


def _leave_untouched(name: str, reason: str) -> None:
    subject = "TRL" if name == TRAINER_MODULE else "the RLOOTrainer of TRL"
    message = f"{subject} {_trl_version()} is left untouched: {reason}"
    _status.untouched[name] = message
    if not _speaks_for_the_status(name):
        # The run may well be a GRPO one, which must not fail for a trainer that it does not use.
        return warnings.warn(f"grpo-patcher: {message}", _status.FallbackWarning, stacklevel=2)
    _status.report_trl(_trl_version(), message)
    _status.require_no_mode(message)
    _status.fall_back(message)


def _trl_version() -> str:
    trl = sys.modules.get("trl")
    version = str(getattr(trl, "__version__", "unknown"))
    if version != "unknown":
        return version
    # So says 0.22.0, and a checkout that is not installed. Only metadata beside the package is its own.
    from importlib import metadata

    beside = [os.path.dirname(folder) for folder in getattr(trl, "__path__", ())]
    return next((each.version for each in metadata.distributions(name="trl", path=beside)), version)
