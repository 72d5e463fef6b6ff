import pytest
from hypothesis import given
from hypothesis import strategies as st

from patcher import _flags
from tests.support.worker import run_python

TRUE = ("1", "true", "yes", "on")


def parsed(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return _flags.current()


@given(
    word=st.sampled_from([*TRUE, "0", "false", "no", "off"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    spaces=st.text(" \t", max_size=2),
)
def test_booleans(word, case, spaces):
    text = spaces + case(word) + spaces
    flags = parsed(PATCHER_STRICT=text, PATCHER_DISABLE=text, PATCHER_COMPILE=text)
    assert flags.compile == ("1" if word in TRUE else "0")
    assert flags.strict == flags.leave_trl_untouched == bool(flags.disable) == (word in TRUE)


def test_empty_means_unset():
    assert parsed(**dict.fromkeys(_flags._PARSERS, " ")) == _flags.Flags()


def test_a_list_of_features():
    assert parsed(PATCHER_DISABLE=" Packing , native,").disable == {"packing", "native"}
    assert not parsed(PATCHER_DISABLE=",".join(_flags.FEATURES)).leave_trl_untouched


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("PATCHER_DISABLE", "heads", "comma list of head, native"),
        ("PATCHER_DISABLE", "head,1", "comma list"),
        ("PATCHER_DISABLE", ",", "comma list"),
        ("PATCHER_STRICT", "2", "true/false"),
        ("PATCHER_COMPILE", "always", "auto, 1/0"),
        ("PATCHER_BACKEND", "tpu", "auto, cuda, cpu, triton, torch"),
        *[("PATCHER_CHUNK_MB", value, "positive number") for value in ("0", "-1", "nan", "inf", "64MB")],
        *[("PATCHER_MAX_MEMORY_MB", value, "megabytes, from 0") for value in ("-1", "nan", "inf", "8GB")],
        *[("PATCHER_MAX_TOKENS", value, "whole number of tokens") for value in ("0", "-1", "1.5", "1e4", "8k")],
    ],
)
def test_a_bad_value_names_the_flag_and_what_it_accepts(name, value, accepted):
    with pytest.raises(ValueError, match=f"{name}='{value}'.*{accepted}"):
        parsed(**{name: value})


def test_a_bad_value_stops_the_import():
    result = run_python("import patcher", PATCHER_STRICT="maybe")
    assert result.returncode == 1
    assert "PATCHER_STRICT='maybe'" in result.stderr


def test_an_unknown_name_gets_the_nearest_real_one():
    result = run_python("import patcher", PATCHER_DISABLED="1")
    assert result.returncode == 0
    assert "PATCHER_DISABLED is not a grpo-patcher flag. Did you mean PATCHER_DISABLE?" in result.stderr


def test_a_name_that_is_like_no_flag_gets_no_guess(monkeypatch):
    from patcher import _flags

    monkeypatch.setenv("PATCHER_VERBOSE", "1")
    with pytest.warns(UserWarning, match=r"PATCHER_VERBOSE is not a grpo-patcher flag\. `grpo-patcher doctor` lists"):
        _flags.warn_about_unknown_names()


def test_a_path_keeps_its_case_and_is_no_switch(monkeypatch):
    from patcher import _flags

    monkeypatch.setenv("PATCHER_RECORD", "My Run.jsonl")
    assert _flags.current().record == "My Run.jsonl"
    monkeypatch.setenv("PATCHER_RECORD", "1")
    with pytest.raises(ValueError, match="the path of a file"):
        _flags.current()
