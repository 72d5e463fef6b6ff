"""Writes the fingerprints of every listed release: `make fingerprints`."""

import json

from packaging.version import Version

from patcher.transforms._identify import TESTED, measure
from tests.support.stacks import ALL_RELEASES, EARLIER_PATCHES, trl_source

# Before 0.22, RLOOTrainer is another algorithm, with no logprob method.
MODULES = {"GRPOTrainer": ("trainer/grpo_trainer", "0.16"), "RLOOTrainer": ("trainer/rloo_trainer", "0.22")}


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
    TESTED.write_text("{\n" + ",\n".join(tables) + "\n}\n")


if __name__ == "__main__":
    main()
