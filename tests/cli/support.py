"""Runs the command line as a user does."""

import re
import subprocess
import sys

from tests.support.stacks import installed
from tests.support.worker import NEW, environment

SMALL = ("--groups", "2", "--batches", "1", "--device", "cpu")
FEATURES = ("head", "native", "packing", "sharing", "skipping", "batching")
_CHAT_TEMPLATE = "{% for m in messages %}<3> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<4>{% endif %}"


def run(command, *, release=NEW, cwd=None, **variables):
    variables = environment(release, **variables)
    return subprocess.run(list(map(str, command)), env=variables, cwd=cwd, capture_output=True, text=True, timeout=600)


def grpo_patcher(*arguments, **options):
    return run([sys.executable, "-m", "patcher", *arguments], **options)


def features_on(output):
    return {name for name in FEATURES if re.search(rf"\b{name} +on\b", output)}


def trial(who, job, folder, fault=None):
    if "4bit" in job.model or job.quantization:
        with_bitsandbytes()
    from patcher._cli.verifying.trial import run_trial

    if fault and who == "patched":
        fault()
    return run_trial(who, job, folder, lambda text: None)


def with_bitsandbytes():
    """In a fork, whose libraries have already found that it is missing."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available
    from transformers.utils import is_bitsandbytes_available

    sys.path.insert(0, str(installed("bitsandbytes")))
    for check in (is_bnb_available, is_bnb_4bit_available, is_bitsandbytes_available):
        check.cache_clear()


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
