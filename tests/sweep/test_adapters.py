"""Every adapter type in peft makes stock TRL's update, and gets what the manual says."""

import pytest

from tests.sweep import adapters, table
from tests.sweep.checking import TOLERANCE


@pytest.mark.parametrize("name", adapters.adapter_names())
def test_an_adapter_is_exact_and_gets_what_the_docs_say(workers, name):
    outcome = adapters.check_adapter(workers, name)
    assert outcome.error <= TOLERANCE
    rows = [line.strip("| ").split(" | ") for line in table.PAGE.read_text().splitlines() if line.startswith("| ")]
    (row,) = [row for row in rows if adapters.label(name) in row[-1].split(", ")]
    assert row[0] == ("stock TRL cannot train it" if outcome.stock_fails else outcome.row[0])
