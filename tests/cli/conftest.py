import pytest

from tests.cli.support import save_model


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, forks):
    """`saved_model(family, **config)` is a folder with a tiny model and its tokenizer."""

    def save(family="llama", release="1.20.0", **config):
        folder = tmp_path_factory.getbasetemp() / "-".join(["model", family, release, *config])
        if not folder.exists():
            forks(release, False, save_model, folder, family, config)
        return str(folder)

    return save
