"""The import hook and its cache, in new interpreters, on a toy TRL that imports in no time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.patcher.toy_trainer import SOURCE, write_fingerprints
from tests.support.worker import ROOT, WITHOUT_EDITABLE, run_python

IMPORT = "import patcher, sys; from trl.trainer.grpo_trainer import GRPOTrainer\n"
REPORT = "print(hasattr(GRPOTrainer, 'registered'), 'libcst' in sys.modules)\n"


class Toy:
    def __init__(self, folder):
        self.site, self.cache = folder / "site", folder / "cache"
        self.write("trl/__init__.py", "__version__ = '1.20.0'")
        self.write("trl/trainer/__init__.py", "")
        self.write("trl/trainer/grpo_trainer.py", SOURCE)
        self.write("trl/trainer/utils.py", "")
        self.write("replacements/__init__.py", "")
        self.write(
            "replacements/_trl/__init__.py", "register = lambda **_: lambda c: setattr(c, 'registered', True) or c"
        )
        shutil.copytree(ROOT / "patcher", self.site / "patcher")
        write_fingerprints(self.site / "patcher/transforms/tested.json")

    def write(self, name, text):
        (self.site / name).parent.mkdir(parents=True, exist_ok=True)
        (self.site / name).write_text(text)

    def run(self, code=IMPORT + REPORT, **variables):
        prelude = f"{WITHOUT_EDITABLE}; sys.path[:1] = [{str(self.site)!r}]\n"
        return run_python(prelude + code, **{"XDG_CACHE_HOME": str(self.cache)} | variables)

    def outcome(self, *args, **variables):
        result = self.run(*args, **variables)
        assert result.returncode == 0, result.stderr
        return {"True True": "rewritten", "True False": "cached"}.get(result.stdout.strip(), "untouched")


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def test_importing_patcher_imports_nothing_heavy():
    result = run_python("import patcher, sys; print({'torch', 'trl', 'libcst', 'replacements'} & set(sys.modules))")
    assert result.stdout.strip() == "set()"


def test_the_run_time_loads_whole_on_first_use_and_not_with_trl():
    loaded = "print(*(f'replacements._trl.{name}' in sys.modules for name in ('entry', 'generation', 'state')))\n"
    result = run_python(f"{IMPORT}{loaded}from replacements._trl import train\n{loaded}")
    assert result.stdout.splitlines() == ["False False False", "True True True"], result.stderr


def test_a_warm_cache_needs_no_libcst_and_trl_is_not_written_to(toy):
    assert [toy.outcome(), toy.outcome()] == ["rewritten", "cached"]
    assert (toy.site / "trl/trainer/grpo_trainer.py").read_text() == SOURCE
    assert not list((toy.site / "trl").rglob("grpo_trainer*.pyc"))
    assert toy.outcome(PATCHER_DISABLE="1") == "untouched"


@pytest.mark.parametrize(
    "edited",
    [
        "trl/trainer/grpo_trainer.py",
        "trl/trainer/utils.py",
        "patcher/transforms/logprobs.py",
        "patcher/transforms/tested.json",
    ],
)
def test_an_edit_makes_the_cache_stale(toy, edited):
    toy.outcome()
    toy.write(edited, (toy.site / edited).read_text() + "\n")
    assert toy.outcome() == "rewritten"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"!"])
def test_a_corrupt_cache_is_mended(toy, damage):
    toy.outcome()
    intact = {path: path.read_bytes() for path in toy.cache.glob("*/*")}
    for path, data in intact.items():
        path.write_bytes(damage(data))
    assert [toy.outcome(), toy.outcome()] == ["rewritten", "cached"]
    assert all(path.read_bytes() == data for path, data in intact.items() if path.suffix == ".py")


def test_eight_processes_can_race_for_the_cache(toy):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: toy.outcome(), range(8))) <= {"rewritten", "cached"}
    assert sorted(path.suffix for path in toy.cache.glob("*/*")) == [".bin", ".py"]


@pytest.mark.parametrize("writable", [True, False])
def test_tracebacks_and_getsource_show_the_code_that_runs(toy, writable):
    if not writable:
        toy.cache.write_text("a file in the folder's place")
    result = toy.run(
        IMPORT + "import inspect, traceback\n"
        "print(inspect.getsource(GRPOTrainer.compute_loss), inspect.getsource(GRPOTrainer))\n"
        "try: GRPOTrainer.compute_loss(0, 0, 0)\n"
        "except AttributeError: print(traceback.format_exc()); raise"
    )
    line = "with _replacements.loss_call(self, inputs, return_outputs) as (inputs, _result):"
    assert result.stdout.count(line) == 3
    assert line in result.stderr or not writable


@pytest.mark.parametrize(
    "code",
    [
        "import trl\n" + IMPORT,
        "import patcher, importlib; importlib.reload(patcher)\n" + IMPORT,
        IMPORT + "import importlib; importlib.reload(patcher)\n",
        IMPORT + "import pickle; assert pickle.loads(pickle.dumps(GRPOTrainer)) is GRPOTrainer\n",
    ],
    ids=["trl first, but not its trainer", "twice", "again afterwards", "pickled"],
)
def test_harmless_import_orders(toy, code):
    assert toy.outcome(code + REPORT, PATCHER_STRICT="1") == "rewritten"


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        ("import trl.trainer.grpo_trainer", "Move `import patcher` above"),
        ("import trl; trl.__version__ = '0.9.6'", "TRL 0.9.6 is left untouched: it is older than"),
        ("import shutil; shutil.rmtree(sys.path[0] + '/replacements/_trl')", "hides grpo-patcher's own `replacements`"),
    ],
)
def test_an_untouched_trainer_comes_with_its_reason(toy, prepare, reason):
    result = toy.run(f"{prepare}\n{IMPORT}{REPORT}print(patcher.status().features['head'])")
    assert result.stdout.startswith("False")
    assert "active=False" in result.stdout
    assert reason in result.stdout
    assert result.stderr.count(reason) == 1


def test_strict_refuses_an_untouched_trainer(toy):
    toy.write("trl/__init__.py", "__version__ = '0.9.6'")
    assert "FallbackError: PATCHER_STRICT is set" in toy.run(PATCHER_STRICT="1").stderr


# Permissions do not bind root, so the refusal comes from an audit hook.
READ_ONLY = """
import os, sys
def refuse(event, args):
    writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(args[0]).startswith(os.environ["XDG_CACHE_HOME"]):
        raise PermissionError(args[0])
sys.addaudithook(refuse)
"""
FULL = "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))\n"


@pytest.mark.parametrize("trouble", [READ_ONLY, FULL], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_is_not_littered_and_is_still_read(toy, trouble):
    assert toy.outcome(trouble + IMPORT + REPORT) == "rewritten"
    assert not list(toy.cache.glob("*/*"))
    assert [toy.outcome(), toy.outcome(trouble + IMPORT + REPORT)] == ["rewritten", "cached"]


def test_a_notebook_can_import_us_afresh(toy):
    forget = (
        "import patcher, sys; [sys.modules.pop(name) for name in list(sys.modules) if name.startswith('patcher')]\n"
    )
    assert toy.outcome(forget + IMPORT + REPORT + "assert patcher.status().trl_version == '1.20.0'") == "rewritten"


def test_a_spawned_worker_is_patched_and_gets_the_same_class(toy):
    script = "def look(trainer):\n    return type(trainer) is GRPOTrainer and trainer.registered\n"
    toy.write("script.py", f"{WITHOUT_EDITABLE}\n{IMPORT}{script}")
    result = toy.run(
        "import multiprocessing, script\n"
        "with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "    print(pool.apply(script.look, [script.GRPOTrainer.__new__(script.GRPOTrainer)]))"
    )
    assert result.stdout.strip() == "True", result.stderr


@pytest.mark.parametrize(
    "order",
    ["unsloth, patcher", "patcher, unsloth", "patcher, trl.trainer.grpo_trainer, unsloth"],
)
def test_unsloth_finds_trls_own_source_and_the_status_names_it(toy, order):
    """Unsloth needs a GPU. This stands in for how it reads the trainer, to build its own."""
    toy.write("unsloth/__init__.py", "from unsloth.rl import source")
    toy.write(
        "unsloth/rl.py", "import inspect, trl.trainer.grpo_trainer as it; source = inspect.getsource(it.GRPOTrainer)"
    )
    result = toy.run(f"import {order}; print(unsloth.source + patcher.status().features['head'].reason)")
    assert result.stdout.startswith(f"{SOURCE}TRL 1.20.0 is left untouched: Unsloth is loaded"), result.stderr
    assert result.stderr.count("Unsloth is loaded") == 1


def test_looking_for_unsloth_is_not_loading_it(toy):
    toy.write("unsloth/__init__.py", "")
    assert (
        toy.outcome(IMPORT + "import importlib.util; assert importlib.util.find_spec('unsloth')\n" + REPORT)
        == "rewritten"
    )


def test_an_rloo_trainer_that_we_do_not_know_leaves_grpo_patched(toy):
    toy.write("trl/trainer/rloo_trainer.py", "class Other: pass")
    result = toy.run(IMPORT + "import trl.trainer.rloo_trainer; print(patcher.status())", PATCHER_STRICT="1")
    assert "TRL is patched" in result.stdout
    assert "the RLOOTrainer of TRL 1.20.0 is left untouched" in result.stderr


def test_a_release_that_does_not_know_its_version_is_looked_up(toy):
    toy.write("trl/__init__.py", "__version__ = 'unknown'")
    show = IMPORT + "print(patcher.status().trl_version, bool(patcher.status().note))"
    assert toy.run(show).stdout == "unknown True\n"
    toy.write("trl-0.24.0.dist-info/METADATA", "Name: trl\nVersion: 0.24.0\n")
    assert toy.run(show).stdout == "0.24.0 False\n"
