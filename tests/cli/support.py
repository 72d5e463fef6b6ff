"""Runs the command line as a user does."""

import subprocess
import sys

from tests.support.worker import NEW, environment

_CHAT_TEMPLATE = "{% for m in messages %}<3> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<4>{% endif %}"


def run(command, *, release=NEW, cwd=None, **variables):
    variables = environment(release, **variables)
    return subprocess.run(list(map(str, command)), env=variables, cwd=cwd, capture_output=True, text=True, timeout=600)


def grpo_patcher(*arguments, **options):
    return run([sys.executable, "-m", "patcher", *arguments], **options)


def write_package(folder, name, source="", version=None):
    """A stand-in for a library, to put in front of the real one."""
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(source)
    if version:
        (record := folder / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def save_model(folder, family, config):
    from tests.support.models import tiny_model, tokenizer

    tiny_model(family, **config).save_pretrained(folder)
    words = tokenizer()
    words.chat_template = _CHAT_TEMPLATE
    words.save_pretrained(folder)
