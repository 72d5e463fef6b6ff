import pytest

from tests.cli.support import SMALL, save_model, trial
from tests.support.stacks import NEW


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, forks):
    """`saved_model(family, **config)` is a folder with a tiny model and its tokenizer."""

    def save(family="llama", release="1.20.0", **config):
        folder = tmp_path_factory.getbasetemp() / "-".join(["model", family, release, *config])
        if not folder.exists():
            forks(release, False, save_model, folder, family, config)
        return str(folder)

    return save


@pytest.fixture
def verify(forks, monkeypatch, capsys):
    """Runs the trials in forks. Returns the exit code, and the output with its white space squeezed."""
    from patcher import _cli

    def run(*arguments, release=NEW, fault=None, flags=None, batch=SMALL):
        def launch(who, job, folder):
            # Compiling for training takes most of a minute for each model. A test of it passes its own flags.
            variables = {"PATCHER_DISABLE": "fusion"} | (flags or {}) if who == "patched" else {"PATCHER_DISABLE": "1"}
            return forks(release, True, trial, who, job, folder, fault, flags=variables)

        monkeypatch.setattr(_cli.verify, "launch", launch)
        code = _cli.main(["verify", *batch, *map(str, arguments)])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.fixture
def doctor(forks, monkeypatch, capsys):
    """On a healthy installation, which is not checked again."""
    from patcher import _cli
    from patcher._cli import import_check, model_check
    from patcher._cli.verifying import config_file, config_keys

    def run(*arguments):
        code = _cli.main(["doctor", "--device", "cpu", *map(str, arguments)])
        return code, capsys.readouterr().out

    found = {"problems": [], "patched": True, "backend": {"name": "cpu", "reason": ""}}
    monkeypatch.setattr(import_check, "run", lambda **ignored: found)
    monkeypatch.setattr(_cli.doctor, "_add_transforms", lambda report: True)
    monkeypatch.setattr(config_file, "understood", config_keys.config_from)
    monkeypatch.setattr(model_check, "launch", lambda *args: forks(NEW, True, trial, *args))
    return run
