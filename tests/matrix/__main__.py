"""Trains TRL's releases stock and patched. Without arguments: every release, and the table in the docs is rewritten."""

import argparse
import os
import re
import sys
import tempfile
import traceback

from packaging.version import Version

from tests.matrix.cases import EVERYTHING
from tests.matrix.check import check_release
from tests.support.forks import Forks
from tests.support.stacks import ALL_RELEASES, EARLIER_PATCHES, NEW, OLDER_TRANSFORMERS, ROOT
from tests.support.worker import WorkerError

PAGE = ROOT / "docs" / "reference" / "releases.md"
_HEADER = "| TRL | transformers | features that ran | cases | largest difference |\n|---|---|---|---|---|\n"


def line_of(row):
    missing = sorted(EVERYTHING - row.features)
    features = "all but " + ", ".join(f"`{name}`" for name in missing) if missing else "all"
    return f"| {row.release} | {row.transformers} | {features} | {row.cases} | {row.error:.0e} |\n"


def with_table(page, lines):
    page, count = re.subn(rf"{re.escape(_HEADER)}(\|.*\n)*", _HEADER + "".join(lines), page)
    assert count == 1, f"{PAGE} has lost its table's header"
    return page


def main():
    known = sorted(ALL_RELEASES + EARLIER_PATCHES, key=Version)
    parser = argparse.ArgumentParser(prog="python -m tests.matrix", description=__doc__)
    parser.add_argument("releases", nargs="*")
    chosen = parser.parse_args().releases
    if strangers := set(chosen) - set(known):
        parser.error(f"not listed in requirements/trl-releases: {', '.join(sorted(strangers))}")
    forks, lines, failed = Forks(), [], []
    try:
        older = [(NEW, stack) for stack in OLDER_TRANSFORMERS if not chosen]
        for release, stack in [(each, None) for each in chosen or known] + older:
            try:
                lines.append(line_of(check_release(forks, release, stack)))
                print(lines[-1], end="", flush=True)
            except (AssertionError, WorkerError):
                traceback.print_exc()
                failed.append(release)
    finally:
        forks.close()
    if failed:
        sys.exit(f"These releases failed, so the table is as it was: {' '.join(failed)}")
    if not chosen:
        PAGE.write_text(with_table(PAGE.read_text(), lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
