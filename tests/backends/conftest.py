import pytest

from patcher import _status
from replacements._ops.backends import choice


@pytest.fixture(autouse=True)
def _forget_earlier_choices():
    choice._compiled_for.cache_clear()
    choice._triton_for.cache_clear()
    _status._warned.clear()
    yield
    choice._triton_for.cache_clear()
    choice._compiled_for.cache_clear()
