"""Writes the fingerprints of every listed release: `make fingerprints`."""

import ast
import json

from packaging.version import Version

from patcher.transforms._fingerprint import digest
from patcher.transforms._identify import SUBCLASS_LOSSES, TESTED, measure
from tests.support.stacks import ALL_RELEASES, EARLIER_PATCHES, trl_folder, trl_source

# Before 0.22, RLOOTrainer is another algorithm, with no logprob method.
MODULES = {"GRPOTrainer": ("trainer/grpo_trainer", "0.16"), "RLOOTrainer": ("trainer/rloo_trainer", "0.22")}
# Their losses mask padding, and are sums over rows wherever TRL's own is. Read any new version before you list it.
SUBCLASSES = ("experimental/gspo_token/grpo_trainer", "experimental/gmpo/gmpo_trainer")


def subclass_losses():
    paths = (trl_folder(release) / "trl" / f"{module}.py" for release in ALL_RELEASES for module in SUBCLASSES)
    nodes = (node for path in paths if path.exists() for node in ast.walk(ast.parse(path.read_text())))
    return sorted({digest([node]) for node in nodes if getattr(node, "name", "") == "_compute_loss"})


def fingerprints_of(trainer, release):
    return measure(trl_source(release, MODULES[trainer][0]), trl_source(release, "trainer/utils"))[1]


def releases_with(trainer, releases):
    return sorted((each for each in releases if Version(each) >= Version(MODULES[trainer][1])), key=Version)


def main():
    tables = []
    for trainer in MODULES:
        releases = releases_with(trainer, ALL_RELEASES + EARLIER_PATCHES)
        rows = [f'    "{release}": {json.dumps(fingerprints_of(trainer, release))}' for release in releases]
        tables.append(f'  "{trainer}": {{\n' + ",\n".join(rows) + "\n  }")
    tables.append(f'  "{SUBCLASS_LOSSES}": {json.dumps(subclass_losses())}')
    TESTED.write_text("{\n" + ",\n".join(tables) + "\n}\n")


if __name__ == "__main__":
    main()
