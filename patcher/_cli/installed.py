"""What is installed, found without importing it."""

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import NamedTuple

_TRAINER_FILES = ("grpo_trainer.py", "rloo_trainer.py")


class Unavailable(Exception):
    """Its message says what is missing, and how to get it."""


class Rewriting(NamedTuple):
    """What the import hook would do to one of TRL's trainer files."""

    path: Path
    source: str
    rewritten: str
    refusal: str
    note: str
    transforms: list[str]
    """Those that edit it."""


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def rewritings() -> list[Rewriting]:
    """GRPOTrainer's comes first."""
    found = importlib.util.find_spec("trl")
    if found is None or found.origin is None:
        raise Unavailable("TRL is not installed in this environment. Run `pip install trl`")
    folder = Path(found.origin).with_name("trainer")
    paths = [folder / name for name in _TRAINER_FILES]
    if not paths[0].is_file():
        raise Unavailable(f"the trl at {found.origin} has no GRPOTrainer. Upgrade TRL, or rename what hides it")
    helpers = _source(folder / "utils.py") if (folder / "utils.py").is_file() else ""
    return [_rewriting(path, helpers) for path in paths if path.is_file()]


def _source(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise Unavailable(f"{path} cannot be read ({error}). Reinstall TRL") from None


def _rewriting(path: Path, helpers: str) -> Rewriting:
    try:
        from patcher import transforms
    except ImportError as error:
        raise Unavailable(f"the transforms do not load ({error}). Run `pip install libcst packaging`") from None
    source, applied = _source(path), list[str]()
    try:
        identity = transforms.identify(source, version_of("trl") or "unknown", helpers)
        return Rewriting(path, source, transforms.rewrite(source, identity, applied), "", identity.note, applied)
    except transforms.Mismatch as mismatch:
        return Rewriting(path, source, source, str(mismatch), "", [])
