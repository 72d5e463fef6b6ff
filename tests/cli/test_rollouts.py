import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import WORKLOADS
from patcher._replay import rollouts
from patcher._replay.rollouts import Group, RolloutsError, read_rollouts

FIELDS = {"prompt": "é\u2028a", "completions": ["b", ""], "rewards": [0, 1.5]}
GROUP = Group("é\u2028a", ["b", ""], [0.0, 1.5])
RECORDED = {"version": 2, "completion_ids": [[4, 1], [1]], "settings": {"beta": 0.5}}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def line(**changes):
    return json.dumps(FIELDS | changes, ensure_ascii=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rollouts.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_marks_line_ends_blank_lines_and_extra_fields_change_nothing(file, encoding, end):
    file.write_bytes(end.join(["", line(id=7), " \t", "", line(reference=None)]).encode(encoding))
    assert read_rollouts(file) == [GROUP, GROUP]


def test_version_1_opens_whole_whatever_other_fields_it_has(file):
    file.write_text(line(version=2, completion_ids="theirs", settings=[], grpo_patcher="0.2.0"), encoding="utf-8")
    assert read_rollouts(file) == [GROUP]


@given(st.text(min_size=1), st.lists(st.tuples(st.text(), st.floats(-1e18, 1e18)), min_size=2, max_size=4))
def test_what_is_written_is_read_back(tmp_path_factory, prompt, rows):
    texts, rewards = map(list, zip(*rows, strict=True))
    group = Group(prompt, texts, rewards, recorded=rollouts.Recorded([[len(each)] for each in texts], {"beta": 0.5}))
    path = tmp_path_factory.getbasetemp() / "written.jsonl"
    for append in (False, True):
        rollouts.write_rollouts(path, [group], append=append)
    assert read_rollouts(path) == [group, group]


def test_files_with_marks_can_be_joined(file):
    file.write_bytes(f"{line()}\n".encode("utf-8-sig") * 2)
    assert read_rollouts(file) == [GROUP, GROUP]


def test_chat_prompts_and_references_are_kept(file):
    file.write_text(line(prompt=CHAT, reference="So."), encoding="utf-8")
    assert read_rollouts(file) == [Group(CHAT, ["b", ""], [0.0, 1.5], "So.")]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        pytest.param("[" * 100_000, "nested too deeply|not JSON", id="deep"),
        ('{"prompt": "a"}', 'no "completions" and no "rewards"'),
        (line(prompt=1), '"prompt" must be'),
        (line(prompt=""), '"prompt" must be'),
        (line(prompt=[{"content": "a"}]), '"prompt" must be'),
        (json.dumps(FIELDS | {"prompt": "\ud800"}), "surrogate"),
        (line(completions="ab"), '"completions" must be'),
        (line(completions=["a", None]), '"completions" must be'),
        (line(rewards=1), '"rewards" must be'),
        (line(rewards=[0, "1"]), 'the reward "1"'),
        (line(rewards=[0, float("nan")]), "the reward NaN"),
        (line(rewards=[0, 10**400]), "the reward 1000"),
        (line(grpo_patcher={"version": 3}), "of version 3, and this grpo-patcher reads up to 2"),
        (line(grpo_patcher=RECORDED | {"completion_ids": [[1], [-1]]}), '"completion_ids" must'),
        (line(grpo_patcher=RECORDED | {"settings": {"num_iterations": 0}}), "num_iterations cannot be 0"),
        (line(rewards=[0]), "2 completions and 1 rewards"),
        (line(completions=["a"], rewards=[0]), "at least 2"),
        (line(completions=["a"] * 3, rewards=[0] * 3), "the first group has 2"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(file, bad, cause):
    file.write_bytes(f"{line()}\r\n\r\n{bad}\r\n".encode())
    with pytest.raises(RolloutsError, match=f"rollouts.jsonl, line 3: .*({cause})"):
        read_rollouts(file)


def test_another_encoding_is_named_by_its_line(file):
    file.write_bytes(f"{line()}\n".encode("utf-8-sig") + line(prompt="é").encode("cp1252"))
    with pytest.raises(RolloutsError, match=r"line 2: .*UTF-8"):
        read_rollouts(file)


def test_a_missing_or_empty_file(file):
    with pytest.raises(RolloutsError, match="cannot be read: No such file"):
        read_rollouts(file)
    file.write_text("\n")
    with pytest.raises(RolloutsError, match="holds no rollouts"):
        read_rollouts(file)


def test_a_file_past_the_limit_is_refused_unread(file):
    file.touch()
    os.truncate(file, 2**40)  # Sparse.
    with pytest.raises(RolloutsError, match="limit of 256 MB"):
        read_rollouts(file)


def test_a_pipe_is_held_to_the_limit_too(file, monkeypatch):
    monkeypatch.setattr(rollouts, "SIZE_LIMIT", 100)
    os.mkfifo(file)
    threading.Thread(target=file.write_text, args=["\n" * 101]).start()
    with pytest.raises(RolloutsError, match="over the limit"):
        read_rollouts(file)


_JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content"]), inner),
    max_leaves=4,
)


@given(st.sampled_from([*FIELDS, "reference"]), _JSON)
def test_any_value_in_any_field_is_read_or_refused_with_its_line(tmp_path_factory, name, value):
    file = tmp_path_factory.getbasetemp() / "any.jsonl"
    file.write_text(json.dumps(FIELDS | {name: value}))
    try:
        (group,) = read_rollouts(file)
    except RolloutsError as error:
        outcome = f"{file}, line 1: " in str(error)
    else:
        outcome = getattr(group, name) == value or (name, group.reference) == ("reference", "")
    assert outcome


def test_worked_examples_become_earlier_turns_of_a_chat(file):
    file.write_text("\n".join([line(prompt=CHAT), *[line(prompt="Q", reference="A")] * 4]))
    (group,) = WORKLOADS["few-shot"].groups(file)
    example = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert group.prompt == [CHAT[0], *example * 4, CHAT[1]]
