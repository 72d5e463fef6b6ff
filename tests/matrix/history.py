"""Replays TRL's history: each minor release meets a grpo-patcher that knows only the fingerprints before it.

Fails if any gets another update than stock's, or if too few are patched.
"""

import argparse
import sys
import tempfile

from tests.matrix.cases import cases_for, train_without_fingerprints
from tests.support.comparing import active_features, assert_same_logs, assert_same_update, relative_error
from tests.support.forks import Forks
from tests.support.stacks import ALL_RELEASES

_AT_LEAST = 26


def replay(forks, release):
    """What was lost, in which cases, and the largest difference of an update from stock's."""
    with tempfile.TemporaryDirectory() as cache:
        runs = forks.both(release, train_without_fingerprints, release, flags={"XDG_CACHE_HOME": cache})
    lost = {}
    for case, patched, stock in zip(cases_for(release), *runs, strict=True):
        try:
            assert_same_update(patched, stock)
            assert_same_logs(patched, stock)
            assert patched.status.note or not active_features(patched), "its fingerprints were not forgotten"
        except AssertionError as error:
            raise AssertionError(f"TRL {release}, {case.name}: {error}\n{patched.status}") from error
        if missing := sorted(case.features - active_features(patched)):
            what = ", ".join(missing) if active_features(patched) else "everything"
            reasons = (feature.reason for name, feature in patched.status.features.items() if name in missing)
            lost.setdefault(f"{what} ({next(reasons)})", []).append(case.name)
    return lost, max(relative_error(patched.update, stock.update) for patched, stock in zip(*runs, strict=True))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.history", description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help="default: every minor release but the first")
    chosen = parser.parse_args().releases
    if strangers := set(chosen) - set(ALL_RELEASES[1:]):
        parser.error(f"not among the later releases in requirements/trl-releases: {', '.join(sorted(strangers))}")
    releases, forks, whole = chosen or ALL_RELEASES[1:], Forks(), 0
    print("| TRL | lost | largest difference |\n|---|---|---|")
    try:
        for release in releases:
            lost, error = replay(forks, release)
            whole += not any(what.startswith("everything") for what in lost)
            words = "; ".join(f"{', '.join(cases)}: {what}" for what, cases in lost.items())
            print(f"| {release} | {words or 'nothing'} | {error:.0e} |", flush=True)
    finally:
        forks.close()
    print(f"\n{whole} of {len(releases)} are patched in every case. Every update is stock's.")
    if not chosen and whole < _AT_LEAST:
        sys.exit(f"At least {_AT_LEAST} have to.")


if __name__ == "__main__":
    main()
