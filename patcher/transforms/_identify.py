"""Finds the tested release whose code a trainer has. Its version string only breaks ties."""

import ast
import json
import textwrap
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from patcher.transforms._fingerprint import HELPERS, SCORING, digest, fingerprints

TRAINERS = ("GRPOTrainer", "RLOOTrainer")
SUBCLASS_LOSSES = "subclass losses"
TESTED = Path(__file__).with_name("tested.json")
"""For each trainer and each tested release, the fingerprints. `make fingerprints` writes it."""


class Mismatch(Exception):
    """TRL's source is not what a transform expects."""


class Identity(NamedTuple):
    trainer: str
    like: str
    """The tested release that is most like it."""
    unknown: tuple[str, ...]
    """The parts that differ from that release's. They are checked by what they do, as the trainer runs."""
    note: str
    """For the status. Empty if it is a tested release, unedited."""


def identify(source: str, trl_version: str, helpers: str | None = None) -> Identity:
    """`helpers` is the source of `trl.trainer.utils`. Raises Mismatch for a trainer that we cannot serve."""
    trainer, prints = measure(source, helpers)
    tested: dict[str, dict[str, str]] = json.loads(TESTED.read_bytes())[trainer]
    if not tested:
        raise Mismatch(f"no release's {trainer} has been tested")
    oldest = min(tested, key=Version)
    version = _release(trl_version)
    if version is not None and version < Version(oldest):
        raise Mismatch(f"it is older than {oldest}, the first whose {trainer} we support. Upgrade TRL")

    def differences(release: str) -> list[str]:
        names = (prints.keys() | tested[release].keys()) - ({HELPERS} if helpers is None else set())
        return sorted(name for name in names if prints.get(name) != tested[release].get(name))

    def likeness(release: str) -> tuple[bool, int, bool, Version]:
        differing = differences(release)
        return SCORING not in differing, -len(differing), not version or Version(release) <= version, Version(release)

    like = max(tested, key=likeness)
    unknown = tuple(dict.fromkeys(SCORING if name == HELPERS else name for name in differences(like)))
    if unknown:
        note = (
            f"its {trainer} is patched as that of {like}, and what differs is checked as it runs: {', '.join(unknown)}"
        )
    else:
        note = "" if like == trl_version else f"its {trainer} is patched, since it has the structure of that of {like}"
    return Identity(trainer, like, unknown, note and f"TRL {trl_version}, as installed, is untested: {note}")


def measure(source: str, helpers: str | None) -> tuple[str, dict[str, str]]:
    """The name of the trainer that `source` defines, and its fingerprints."""
    try:
        module, helper_module = ast.parse(source), None if helpers is None else ast.parse(helpers)
    except SyntaxError as error:
        raise Mismatch(f"Python cannot parse its trainer ({error.msg})") from error
    found = [node.name for node in module.body if isinstance(node, ast.ClassDef) and node.name in TRAINERS]
    if len(found) != 1:
        raise Mismatch(f"expected one class {' or '.join(TRAINERS)}, found {len(found)}")
    return found[0], fingerprints(module, found[0], helper_module)


def is_tested_subclass_loss(source: str) -> bool:
    """Whether this method of one of TRL's own subclasses is known to treat rows and padding as TRL's loss does."""
    return digest(ast.parse(textwrap.dedent(source)).body) in json.loads(TESTED.read_bytes())[SUBCLASS_LOSSES]


def _release(trl_version: str) -> Version | None:
    """A development or local version counts as its release. A checkout that is not installed has no version."""
    try:
        return Version(Version(trl_version).base_version)
    except InvalidVersion:
        return None
