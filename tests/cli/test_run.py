import json
import os
import socket
import sys
import sysconfig

import pytest

from tests.cli.support import grpo_patcher, run, write_package
from tests.support.stacks import ROOT, skip_before_torch_2_6
from tests.support.worker import WITHOUT_EDITABLE

# What a stand-in for TRL sees as it is imported: the real one would cost seconds in each process.
_TRL = "import sys; patched = any(type(finder).__module__ == 'patcher._hook' for finder in sys.meta_path)"
_REPORT = """
import json, sys, trl
print(json.dumps([trl.patched, __name__, sys.argv[1:], sys.path[0], sys.flags.optimize]))
sys.exit(7)
"""
_PARENT = """
import multiprocessing, subprocess, sys

def patched():
    import trl
    return trl.patched

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(patched), flush=True)
    subprocess.run([sys.executable, "-c", "import trl; print(trl.patched)"])
    subprocess.run([sys.executable, "-c", "import sys; print('patcher' in sys.modules)"])
"""


@pytest.fixture
def here(tmp_path):
    write_package(tmp_path / "site", "trl", _TRL)
    (tmp_path / "report.py").write_text(_REPORT)
    return {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}


@pytest.mark.parametrize("program", [["report.py"], ["-m", "report"], ["--", "report.py"]])
def test_the_program_runs_as_under_python_but_patched(here, program):
    arguments = ["--help", "-m", "a b", "--", "--version"]
    done = run([sys.executable, "-O", "-m", "patcher", "run", *program, *arguments], **here)
    assert json.loads(done.stdout) == [True, "__main__", arguments, str(here["cwd"]), 1], done.stderr
    assert done.returncode == 7
    assert json.loads(run([sys.executable, "report.py"], **here).stdout)[0] is False


def test_spawned_workers_and_child_processes_are_patched_if_they_import_trl(here):
    (here["cwd"] / "parent.py").write_text(_PARENT)
    done = grpo_patcher("run", "parent.py", **here)
    assert done.stdout.split() == ["True", "True", "False"], done.stderr


def test_a_shell_script_passes_the_patch_on_and_the_users_sitecustomize_still_runs(here):
    (here["cwd"] / "site" / "sitecustomize.py").write_text("import builtins; builtins.mine = 'mine'")
    script = here["cwd"] / "launch.sh"
    script.write_text(f"#!/bin/sh\n{sys.executable} -c 'import trl; print(trl.patched, mine)'\n")
    script.chmod(0o755)
    done = grpo_patcher("run", "launch.sh", **here)
    assert (done.stdout, done.stderr) == ("True mine\n", "")


def test_a_closed_pipe_ends_a_command_quietly_as_it_does_without_us(here):
    done = grpo_patcher("run", "sh", "-c", "yes | head -1", **here)
    assert (done.stdout, done.stderr) == ("y\n", "")


def test_the_programs_own_module_called_patcher_is_named_and_not_imported(here):
    (project := here["cwd"] / "project").mkdir()
    (project / "patcher.py").write_text("print('imported')")
    (here["cwd"] / "site" / "sitecustomize.py").write_text(WITHOUT_EDITABLE)
    (project / "train.py").write_text("import trl")
    done = run([sys.executable, "-m", "patcher", "run", "project/train.py"], **here)
    assert (done.stdout, "patcher.py hides grpo-patcher's own" in done.stderr) == ("", True), done.stderr


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_under_a_launcher_every_rank_is_patched(here, launcher):
    (here["cwd"] / "rank.py").write_text("import os, trl; open(f'{os.getpid()}.out', 'w').write(str(trl.patched))")
    options, ranks = ["launch", "--cpu", "--num_processes", "1"], 1
    if launcher == "torchrun":
        options, ranks = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", _free_port()], 2
    program = os.path.join(sysconfig.get_path("scripts"), launcher)
    done = run([program, *options, "-m", "patcher", "run", "rank.py"], **here)
    assert [path.read_text() for path in here["cwd"].glob("*.out")] == ["True"] * ranks, done.stderr


def test_trls_own_command_trains_patched_in_the_process_that_it_starts(saved_model, tmp_path):
    skip_before_torch_2_6("TRL 1.20's command")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text('{"prompt": "<5> <6> <7>"}\n' * 2)
    (tmp_path / "rewards.py").write_text(
        "def place(completions, **_): return list(map(float, range(len(completions))))"
    )
    options = {
        "model_name_or_path": saved_model(),
        "dataset_name": "data",
        "reward_funcs": "rewards.place",
        "output_dir": "out",
        "max_steps": 1,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 4,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }
    arguments = [part for name, value in options.items() for part in (f"--{name}", value)]
    done = grpo_patcher("run", "trl", "grpo", *arguments, cwd=tmp_path, HF_HOME=str(tmp_path), PATCHER_STRICT="1")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("grpo-patcher: TRL 1.20.0, back end cpu. On: head, native, packing, sharing") == 1
    assert "patcher/tokens_saved" in done.stdout


def test_trl_can_be_named_as_a_module_though_it_has_no_main(here):
    (here["cwd"] / "site" / "trl" / "cli.py").write_text("import sys, trl\ndef main(): print(trl.patched, sys.argv)")
    assert grpo_patcher("run", "-m", "trl", "grpo", **here).stdout == "True ['trl', 'grpo']\n"


@pytest.mark.parametrize(
    ("python", "program", "flags", "message"),
    [
        ([], [], {}, "name a script"),
        ([], ["missing.py"], {}, "no script or command called missing.py"),
        (["-E"], ["setup.py"], {}, "-E, -I and -S"),
        ([], ["setup.py"], {"PATCHER_STRICT": "maybe"}, "PATCHER_STRICT='maybe' is not understood"),
    ],
)
def test_what_cannot_run_patched_is_refused(python, program, flags, message):
    done = run([sys.executable, *python, "-m", "patcher", "run", *program], cwd=ROOT, **flags)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
