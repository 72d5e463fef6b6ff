import json
import os
import sys
import venv
import warnings

import pytest

from patcher import _flags, _hook
from patcher._cli import import_check
from tests.cli.support import grpo_patcher, run, write_package
from tests.support.stacks import NEW, ROOT, trl_source
from tests.support.worker import WITHOUT_EDITABLE


def in_front(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "cwd": folder}


def test_a_healthy_installation():
    done = grpo_patcher("doctor", "--json", PATCHER_DISABLE="packing", CUDA_VISIBLE_DEVICES="")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["patched"], report["problems"]) == (0, True, True, [])
    assert (report["versions"]["trl"], report["backend"]["name"]) == (NEW, "cpu")
    assert report["flags"] == dict.fromkeys(_flags._PARSERS) | {"PATCHER_DISABLE": "packing"}
    assert [name for name, each in report["features"].items() if not each["available"]] == ["packing", "sharing"]
    edits = {name: each["files"] for name, each in report["transforms"].items()}
    assert edits["register_trainer"] == ["grpo_trainer.py", "rloo_trainer.py"]
    assert edits["score_in_place_of_full_logits"] == []


def test_a_flag_that_does_nothing_is_a_problem_and_another_librarys_warning_is_not(monkeypatch, tmp_path):
    def findings():
        warnings.warn("deprecated", stacklevel=1)
        _hook._point_to_steps_per_generation("")
        yield True

    monkeypatch.setenv("PATCHER_GENERATION_STEPS", "4")
    monkeypatch.setattr(import_check, "_findings", findings)
    import_check.take_steps(tmp_path / "results", ["patched"])
    _, _, (problem,) = json.loads((tmp_path / "results").read_text())
    assert problem.startswith("PATCHER_GENERATION_STEPS is for TRL 0.16")


def test_with_nothing_installed_and_bad_flags_it_names_each_problem(tmp_path):
    flags = {"PATCHER_BACKEND": "gpu", "PATCHER_STIRCT": "1"}
    venv.create(tmp_path, symlinks=True)
    done = run([tmp_path / "bin" / "python", "-m", "patcher", "doctor"], **flags)
    assert (done.returncode, done.stderr) == (1, "")
    for problem in ("'gpu' is not understood", "Did you mean PATCHER_STRICT?", "pip install trl", "named 'torch'"):
        assert problem in done.stdout.partition("\nProblems\n")[2]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libcudnn.so is missing')", "(OSError: libcudnn.so is missing)"),
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9"),
    ],
)
def test_a_broken_and_old_torch(tmp_path, source, cause):
    write_package(tmp_path, "torch", source, version="2.1.0+cu118")
    write_package(tmp_path, "trl", version="0.9.0")
    done = grpo_patcher("doctor", "--json", PATCHER_CHUNK_MB="lots", **in_front(tmp_path))
    too_old, flag, trl, torch = json.loads(done.stdout)["problems"]
    assert done.returncode == 1
    assert ("Upgrade to 2.5" in too_old, "PATCHER_CHUNK_MB" in flag, "has no GRPOTrainer" in trl) == (True,) * 3
    assert cause in torch


def test_a_torch_whose_record_is_empty_and_a_module_that_hides_ours(tmp_path):
    write_package(tmp_path, "torch", "__version__ = '2.9.0'")
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    write_package(tmp_path, "trl")
    (tmp_path / "replacements.py").touch()
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EDITABLE)
    done = grpo_patcher("doctor", **in_front(tmp_path))
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "replacements.py hides grpo-patcher's own `replacements` package" in done.stdout


def test_on_an_old_torch_trl_is_left_untouched(tmp_path):
    write_package(tmp_path, "torch", version="2.4.1")
    write_package(tmp_path, "trl")
    write_package(tmp_path / "trl", "trainer")
    (tmp_path / "trl" / "trainer" / "grpo_trainer.py").touch()
    done = run([sys.executable, "-c", "import patcher, trl.trainer.grpo_trainer"], **in_front(tmp_path))
    assert (done.returncode, "left untouched: torch 2.4.1 is too old" in done.stderr) == (0, True), done.stderr


def test_a_trl_that_does_not_import_and_kernels_that_do_not_load(tmp_path):
    write_package(tmp_path, "trl", "raise ImportError('no module named vllm')", version=NEW)
    write_package(tmp_path / "trl", "trainer")
    (tmp_path / "trl" / "trainer" / "grpo_trainer.py").write_text(trl_source(NEW)[:999] + "(")
    code = "import sys; sys.modules['_grpo_kernels'] = None"
    (tmp_path / "sitecustomize.py").write_text(code)
    done = grpo_patcher("doctor", **in_front(tmp_path))
    assert done.returncode == 1
    assert "the kernels were not built. Install GCC" in done.stdout
    assert "GRPOTrainer does not import (ImportError: no module named vllm)" in done.stdout


def test_a_bad_flag_still_stops_a_program_that_is_run_as_a_module(tmp_path):
    write_package(tmp_path, "mine", "import patcher")
    done = run([sys.executable, "-m", "mine", "patcher"], cwd=tmp_path, PATCHER_BACKEND="gpu")
    assert "ValueError: PATCHER_BACKEND='gpu'" in done.stderr


def test_help_and_version_import_nothing_heavy():
    done = run([sys.executable, "-X", "importtime", "-m", "patcher", "--help"])
    assert "exit codes:" in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "trl", "libcst"}
    assert grpo_patcher("--version").stdout.startswith("grpo-patcher 0.")
    assert grpo_patcher().returncode == 2
