"""Keeps rewritten trainers on disk, so that libcst is imported only once for each TRL release.

The cache is disposable: whatever is wrong with it, the trainer is simply rewritten again.
"""

import contextlib
import hashlib
import importlib.util
import marshal
import os
import sys
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_DIGEST_SIZE = hashlib.sha256().digest_size


class Rewrite(NamedTuple):
    source: str
    code: CodeType | None
    """None if the trainer is to be left as it is."""
    refusal: str
    note: str = ""
    """Says so if this is not a tested release."""


def rewritten(source: str, trl_version: str, helpers: str | None = None, name: str = "grpo_trainer") -> Rewrite:
    """`helpers` is the source of `trl.trainer.utils`, and `name` that of the trainer's own file."""
    folder = _folder()
    key = _key(source, helpers, trl_version, folder)
    entry, listing = folder / f"{key}.bin", folder / f"{name}_{key}.py"
    rewrite = _load(entry, key)
    if rewrite is None:
        rewrite = _rewrite(source, helpers, trl_version, listing)
        payload = marshal.dumps(tuple(rewrite))
        _write(entry, _seal(key, payload) + payload)
    # The interpreter prints an uncaught traceback from the file itself.
    if rewrite.code is not None and _read(listing) != rewrite.source.encode():
        _write(listing, rewrite.source.encode())
    return rewrite


def _rewrite(source: str, helpers: str | None, trl_version: str, listing: Path) -> Rewrite:
    from patcher import transforms

    try:
        identity = transforms.identify(source, trl_version, helpers)
        result = transforms.rewrite(source, identity)
    except transforms.Mismatch as mismatch:
        return Rewrite(source, None, str(mismatch))
    return Rewrite(result, compile(result, listing, "exec", dont_inherit=True), "", identity.note)


def _folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(root):  # No home folder. Nothing can be written under the null device.
        root = os.devnull
    return Path(root, "grpo-patcher")


def _key(source: str, helpers: str | None, trl_version: str, folder: Path) -> str:
    """No flag is in the key: the rewritten code reads the flags as it runs."""
    interpreter = (importlib.util.MAGIC_NUMBER, sys.flags.optimize)
    digest = hashlib.sha256(repr((trl_version, interpreter, folder, len(source), helpers is None)).encode())
    for text in (source, helpers or ""):
        digest.update(text.encode())
    transforms = Path(__file__).with_name("transforms")
    for path in [Path(__file__), transforms / "tested.json", *sorted(transforms.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _load(entry: Path, key: str) -> Rewrite | None:
    content = _read(entry)
    seal, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return Rewrite(*marshal.loads(payload)) if seal == _seal(key, payload) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _write(path: Path, content: bytes) -> None:
    """Atomic, since several ranks may start at once."""
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary.write_bytes(content)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
