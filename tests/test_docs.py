import re

import pytest

from patcher import _flags
from tests.support.worker import ROOT


@pytest.mark.parametrize("index", [0, 1])
def test_the_api_examples_run(index):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)[index], names)
    assert (names["logprobs"] if index else names["scores"].logprobs).shape == names["targets"].shape


def test_every_flag_and_feature_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "flags.md").read_text(), re.MULTILINE)
    assert documented == [*_flags._PARSERS, *_flags.FEATURES]
