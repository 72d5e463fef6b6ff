"""Adapter types make stock TRL's update, and get what the manual says. `make sweep` checks them all."""

import pytest

from tests.sweep import adapters, table
from tests.sweep.checking import TOLERANCE

ROWS = [line.strip("| ").split(" | ") for line in table.PAGE.read_text().splitlines() if line.startswith("| ")]


def row_of(name):
    (row,) = [row for row in ROWS if adapters.label(name) in row[-1].split(", ")]
    return row


def some_names():
    """Each that gets less than every feature, each kind of LoRA, and a quarter of the others."""
    names = adapters.adapter_names()
    plain = [name for name in names if row_of(name)[0] == "every feature" and "`LORA`" not in adapters.label(name)]
    return [name for name in names if name not in plain or name in plain[::4]]


@pytest.mark.parametrize("name", some_names())
def test_an_adapter_is_exact_and_gets_what_the_docs_say(workers, name):
    outcome = adapters.check_adapter(workers, name)
    assert outcome.error <= TOLERANCE
    assert row_of(name)[0] == ("stock TRL cannot train it" if outcome.stock_fails else outcome.row[0])
