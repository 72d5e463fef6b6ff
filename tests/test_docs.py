"""The manual's examples run, its commands exist, and its links lead somewhere."""

import doctest
import importlib.util
import os
import re
import shlex
from unittest import mock

import pytest

from tests.support.stacks import NEW, ROOT
from tests.support.training import Scenario, build_trainer, free_calls
from tests.trust.test_status import printed_by

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [code for language, code in _BLOCK.findall(page.read_text()) if language in languages]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, *languages)], ids=lambda p: p.name)


def prose(page):
    return _BLOCK.sub("", page.read_text())


def shape_of(lines):
    """Without the figures, which differ from run to run."""
    return [" ".join(re.sub(r"\b\d[\d.,]*%?(?= |$)", "", line).split()) for line in lines]


def run_examples(page):
    """Sessions and samples of the log show a run with LoRA and checkpoints. Returns what differs from the page."""
    import patcher

    wrong, names = [], {"patcher": patcher}
    sessions = [code for code in blocks(page, "python") if code.startswith(">>>")]
    if samples := [text for text in blocks(page, "text") if text.startswith("grpo-patcher")]:
        scenario = Scenario({"gradient_checkpointing": True}, lora={}, source="model", keeps_layers=True)
        names["trainer"] = build_trainer(scenario)
        importlib.import_module("replacements._trl.entry")  # `free_calls` needs it loaded.
        with free_calls(scenario):
            printed = shape_of("\n".join(printed_by(names["trainer"].train)).splitlines())
        wrong += [line for line in shape_of("".join(samples).splitlines()) if line not in printed]
    for code in blocks(page, "python"):
        if code in sessions:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            doctest.DocTestRunner(verbose=False).run(session, out=wrong.append, clear_globs=False)
        else:
            exec(code, names)
    return wrong


@pages_with("python")
def test_the_python_examples_run(page, forks):
    assert forks(NEW, True, run_examples, page) == []


@pages_with("sh", "bash")
def test_the_commands_exist_and_take_those_options(page):
    from patcher import _cli, _flags

    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        flags = dict(word.split("=", 1) for word in words if word.startswith("PATCHER_"))
        assert flags.keys() <= _flags._PARSERS.keys(), line
        with mock.patch.dict(os.environ, flags):
            _flags.current()
        while words and "=" in words[0]:
            del words[0]
        module = words[words.index("-m") + 1] if "-m" in words else None
        if words[:1] == ["grpo-patcher"]:
            _cli._parser().parse_args(words[1:])
        elif module == "patcher":
            _cli._parser().parse_args(words[words.index("-m") + 2 :])
        elif module:
            assert importlib.util.find_spec(module), line
        elif words[:2] == ["pip", "install"]:
            assert all((ROOT / word).exists() for word in words[2:] if word.startswith(".")), line
        elif words[:1] == ["make"]:
            assert words[1] in targets, line


@pages_with("jsonl")
def test_the_sample_rollouts_are_read(page, tmp_path):
    from patcher._replay.rollouts import read_rollouts

    for sample in blocks(page, "jsonl"):
        (tmp_path / "sample").write_text(sample)
        assert len(read_rollouts(tmp_path / "sample")) == len(sample.splitlines())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^) ]+)\)", prose(page))]
    assert links
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_every_flag_and_feature_is_documented():
    from patcher import _flags

    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "flags.md").read_text(), re.MULTILINE)
    assert documented == [*_flags._PARSERS, *_flags.FEATURES]


def test_every_option_and_limit_of_verify_is_documented(capsys):
    from patcher import _cli
    from patcher._cli.verifying.verdict import LIMITS

    page = (ROOT / "docs" / "cli.md").read_text()
    with pytest.raises(SystemExit):
        _cli.main(["verify", "--help"])
    options = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert options == set(re.findall(r"`(--[\w-]+)` \|", page))
    for dtype, limits in LIMITS.items():
        assert f"| `{dtype}` | {' | '.join(map(str, limits))} |" in page
