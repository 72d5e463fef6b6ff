"""A worker serves test after test, in an order that differs from run to run. So a call must leave nothing behind."""

import contextlib
import sys

after_the_call = contextlib.ExitStack()
"""The worker closes it. For a stand-in that has to outlive the function that sets it up."""
_REGISTRIES = {
    "transformers.modeling_utils": "ALL_ATTENTION_FUNCTIONS",
    "transformers.masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
}


@contextlib.contextmanager
def leaving_nothing():
    with after_the_call:
        yield
    tables = (getattr(sys.modules.get(file), name, {}) for file, name in _REGISTRIES.items())
    left = [
        name for table in tables for name, it in table.items() if getattr(it, "__module__", "").startswith("tests.")
    ]
    assert not left, f"a stand-in is still registered with transformers: {left}"
