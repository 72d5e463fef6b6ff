"""`doctor`: what is installed, what is on, and what to do about the rest."""

import argparse
import json
import os
import platform
import sys
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from patcher import _flags, _hook, _status
from patcher._cli import import_check, model_check
from patcher._cli.exits import Exit, Stop
from patcher._cli.installed import Unavailable, rewritings, version_of
from patcher._cli.verifying import config_file, verdict
from patcher._cli.verifying.job import Config
from patcher._cli.verifying.options import add_set_up_options

ABOUT = """Check the installation, and say what to do about anything that is off.

Given a model or a --config, it trains on a tiny batch, and says which features that set-up gets.
Paste its output into a bug report. Exits with 1 if it finds a problem."""

_PACKAGES = ("grpo-patcher", "trl", "torch", "transformers", "accelerate", "peft", "libcst")
_IF_INSTALLED = ("deepspeed", "liger-kernel", "triton", "unsloth", "vllm")


@dataclass
class _Report:
    """The fields of `--json`."""

    ok: bool = False
    versions: dict[str, str | None] = field(default_factory=dict)
    backend: dict[str, str | None] = field(default_factory=lambda: {"name": None, "reason": "torch does not import"})
    patched: bool = False
    transforms: dict[str, dict[str, Any]] = field(default_factory=dict)
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    model: dict[str, Any] | None = None
    flags: dict[str, str | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_set_up_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(options: argparse.Namespace) -> int:
    values = None if options.config is None else config_file.load(options.config)  # First: it may set flags.
    report = _Report()
    _add_versions(report)
    flags = _add_flags(report)
    has_trl = _add_transforms(report)
    _add_imports(report, flags, with_trl=has_trl)
    _add_features(report, flags or _flags.Flags())
    if any(each is not None for each in (options.model, options.model_option, values)):
        _add_model(report, options, values, can_run=report.patched and flags is not None)
    report.ok = not report.problems
    encoding = sys.stdout.encoding or "utf-8"
    text = json.dumps(asdict(report), indent=2) if options.json else _in_words(report)
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return Exit.OK if report.ok else Exit.PROBLEM


def _add_versions(report: _Report) -> None:
    report.versions = {"python": platform.python_version(), "platform": platform.platform()}
    report.versions |= {name: version_of(name) for name in _PACKAGES}
    report.versions |= {name: version for name in _IF_INSTALLED if (version := version_of(name))}
    if too_old := _hook.torch_too_old():
        report.problems.append(too_old)


def _add_flags(report: _Report) -> _flags.Flags | None:
    """None if they make no sense."""
    report.flags = {name: os.environ.get(name) or None for name in _flags._PARSERS}
    with warnings.catch_warnings(record=True) as unknown:
        warnings.simplefilter("always")
        _flags.warn_about_unknown_names()
    report.problems += [str(each.message) for each in unknown]
    try:
        flags = _flags.current()
    except ValueError as error:
        report.problems.append(f"{error} Until it is put right, `import patcher` fails")
        return None
    if flags.disable:
        what = "everything" if flags.leave_trl_untouched else ", ".join(sorted(flags.disable))
        report.notes.append(f"PATCHER_DISABLE switches off {what}. Unset it for the whole gain")
    return flags


def _add_transforms(report: _Report) -> bool:
    """Whether there is a trainer to import."""
    try:
        files = rewritings()
    except Unavailable as error:
        report.problems.append(str(error))
        return False
    from patcher.transforms import REGISTRY

    for name, versions, _ in REGISTRY:
        edits = [file.path.name for file in files if name in file.transforms]
        report.transforms[name] = {"versions": str(versions), "files": edits}
    report.notes += [file.note for file in files if file.note]
    report.notes += [f"{file.path.name} is left untouched: {file.refusal}" for file in files[1:] if file.refusal]
    return True


def _add_imports(report: _Report, flags: _flags.Flags | None, *, with_trl: bool) -> None:
    found = import_check.run(with_trl=with_trl, with_flags=flags is not None)
    if "backend" in found:
        report.backend = found["backend"]
    elif "torch" in found:
        report.backend["reason"] = "none could be chosen"
    report.patched = found.get("patched", False)
    report.problems += found["problems"]


def _add_features(report: _Report, flags: _flags.Flags) -> None:
    """As far as can be told without a model. Each feature decides again on every call."""
    for name in _flags.FEATURES:
        reason = ""
        if name in flags.disable:
            reason = _status.SWITCHED_OFF
        elif not report.patched:
            reason = "TRL is not patched"
        elif (needed := _flags.NEEDS[name]) and not report.features[needed]["available"]:
            reason = _flags.needs(name)
        elif name == "native" and report.backend["name"] in (None, "torch"):
            reason = "the compiled kernels do not run"
        report.features[name] = {"available": not reason, "reason": reason}


def _add_model(report: _Report, options: argparse.Namespace, values: dict[Any, Any] | None, *, can_run: bool) -> None:
    if not can_run:
        report.notes.append("The model was not tried, since `import patcher` does not patch TRL as things are")
        return
    config = Config() if values is None else config_file.understood(options.config, values)
    try:
        report.model = model_check.run(options, config)
    except Stop as problem:
        report.problems.append(str(problem))
        return
    if config.left_out:
        report.notes.append(f"The model was tried without these settings: {', '.join(config.left_out)}")
    scoring = [report.model["features"][name] for name in _flags.SCORING_FEATURES]
    if not any(each["active"] for each in scoring) and scoring[0]["reason"] != _status.SWITCHED_OFF:
        report.problems.append(f"The update gains nothing: TRL's own scoring runs, since {scoring[0]['reason']}")


def _model_in_words(model: dict[str, Any]) -> str:
    rows = []
    for name, each in model["features"].items():
        state = "on" if each["active"] else "?" if each["reason"].startswith(model_check.NOT_TRIED) else "off"
        rows.append(f"{name:<12}{state:<5}{each['reason']}".rstrip())
    table = "\n  ".join(["Model", *model["setting"].splitlines(), *rows])
    return f"{table}\n\n{verdict.bullets('Where your run differs', model['not_tried'])}"


def _in_words(report: _Report) -> str:
    features = {name: f"off: {each['reason']}" if each["reason"] else "ready" for name, each in report.features.items()}
    transforms = {
        name: f"{'edits ' + ', '.join(each['files']) if each['files'] else 'not applied'} (for TRL {each['versions']})"
        for name, each in report.transforms.items()
    }
    tables: dict[str, Mapping[str, str | None]] = {
        "Versions": {name: version or "not installed" for name, version in report.versions.items()},
        "Back end": {report.backend["name"] or "none": report.backend["reason"]},
        "Transforms": transforms,
        "Features": features,
        "Flags": {name: "unset" if value is None else repr(value) for name, value in report.flags.items()},
    }
    sections = []
    for title, rows in tables.items():
        width = max(map(len, rows), default=0) + 2
        sections += ["\n".join([title, *(f"  {name:<{width}}{value}" for name, value in rows.items())])] * bool(rows)
    sections += [_model_in_words(report.model)] if report.model else []
    for title, remarks in (("Notes", report.notes), ("Problems", report.problems)):
        sections += ["\n".join([title, *(f"  - {remark}" for remark in remarks)])] * bool(remarks)
    if report.ok:
        sections.append(f"No problems. TRL is {'patched' if report.patched else 'left untouched'} by `import patcher`.")
    return "\n\n".join(sections)
