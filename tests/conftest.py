import functools
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.support import slow, training
from tests.support.forks import Forks
from tests.support.worker import RELEASES, TRUSTED, Worker, default_flags

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.comparing", "tests.head.cases", "tests.selected.cases")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=slow.place_of)
    for item in filter(slow.is_slow, items):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_no_flags(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in [name for name in os.environ if name.startswith("PATCHER_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def workers():
    """`workers(release, patched)` starts that worker on first use."""
    started = []

    @functools.cache
    def worker(release, patched):
        started.append(Worker(release, patched))
        return started[-1]

    yield worker
    for each in started:
        each.close()


@pytest.fixture(scope="session")
def forks():
    started = Forks()
    yield started
    started.close()


@pytest.fixture
def trusted():
    """For a test that measures or alters a model with hooks, or calls the logprob method of an old release itself."""
    with mock.patch.dict(default_flags, TRUSTED):
        yield


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def train_both(workers):
    """Trains a scenario patched and stock, each in its own process, and returns the runs in that order."""

    def run(release, scenario, **flags):
        patched, stock = workers(release, True), workers(release, False)
        patched.start(training.train, scenario, flags=flags)
        try:
            expected = stock(training.train, scenario)
        finally:
            actual = patched.finish()
        return actual, expected

    return run
