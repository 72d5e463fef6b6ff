"""One row of the matrix: a release trained stock and patched."""

from typing import NamedTuple

from tests.matrix.cases import cases_for, train_cases
from tests.support.comparing import (
    active_features,
    assert_our_scorer_ran,
    assert_same_logs,
    assert_same_update,
    relative_error,
)


class Row(NamedTuple):
    release: str
    transformers: str
    features: set
    cases: int
    error: float
    """The largest relative difference of a case's update from stock's."""


def check_release(forks, release, stack=None):
    (transformers, ours), (_, theirs) = forks.both(release, train_cases, release, stack=stack)
    for case, patched, stock in zip(cases_for(release), ours, theirs, strict=True):
        try:
            _check_case(release, case, patched, stock)
        except AssertionError as error:
            raise AssertionError(f"TRL {release}, {case.name}: {error}\n{patched.status}") from error
    error = max(relative_error(patched.update, stock.update) for patched, stock in zip(ours, theirs, strict=True))
    return Row(release, transformers, set().union(*map(active_features, ours)), len(ours), error)


def _check_case(release, case, patched, stock):
    assert (patched.status.trl_version, patched.status.note) == (release, "")
    assert any(change.abs().max() > 1e-4 for change in stock.update.values()), "nothing was trained"
    assert_our_scorer_ran(patched, stock)
    assert active_features(patched) == case.features, "other features ran"
    if "packing" in case.features:
        assert patched.tokens < stock.tokens, "no token was saved"
    if case.name == "batch of 1":
        assert len(patched.calls) <= 2, "the micro-batches were not merged"
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
