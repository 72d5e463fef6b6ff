import os
import shutil
import subprocess

from tests.cli.support import grpo_patcher, write_package
from tests.kernels.tools import required
from tests.support.stacks import NEW, ROOT, trl_folder


def sources_that_run():
    import inspect

    from trl.trainer import grpo_trainer, rloo_trainer

    return [inspect.getsource(grpo_trainer), inspect.getsource(rloo_trainer)]


def test_applied_to_trl_the_diff_gives_the_code_that_runs(tmp_path, forks):
    done = grpo_patcher("diff", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    trainers = shutil.copytree(trl_folder(NEW) / "trl" / "trainer", tmp_path / "trl" / "trainer")
    subprocess.run([required("git"), "apply"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    edited = [(trainers / name).read_text() for name in ("grpo_trainer.py", "rloo_trainer.py")]
    assert edited == forks(NEW, True, sources_that_run)


def test_when_nothing_would_change_it_says_why(tmp_path):
    done = grpo_patcher("diff", PATCHER_DISABLE="1")
    assert (done.returncode, done.stdout, "PATCHER_DISABLE" in done.stderr) == (1, "", True)

    write_package(tmp_path, "trl", version=NEW)
    write_package(tmp_path / "trl", "trainer")
    (tmp_path / "trl" / "trainer" / "grpo_trainer.py").write_text("class Other: ...")
    done = grpo_patcher("diff", PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]))
    assert (done.returncode, done.stdout) == (1, "")
    assert "grpo_trainer.py is left untouched: expected one class" in done.stderr
