"""Trains with every adapter type in peft, stock and patched, and writes their table in docs/reference/models.md.

Run as `make sweep`. With names, `python -m tests.sweep.adapters LILY` checks only those, and writes nothing.
"""

import functools
import random
import re
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from typing import NamedTuple

import torch

from tests.features.test_training import FEATURES
from tests.support import training
from tests.support.comparing import active_features, relative_error
from tests.support.models import VOCABULARY, tiny_model
from tests.support.training import Scenario
from tests.support.worker import NEW, Worker, WorkerError
from tests.sweep import table
from tests.sweep.checking import TOLERANCE

_START = "<!-- `make sweep` writes the adapters from here -->\n"
_FULL_LOGITS = "1.13.0"  # Some adapters do not work with the fused head of later releases.
_TARGETS = ["q_proj", "k_proj", "v_proj", "down_proj"]
# Its scores follow a token's absolute position, which stock TRL's padding on the left shifts.
_ABSOLUTE_POSITIONS = {"ADAPTION_PROMPT"}
_VIRTUAL = {"num_virtual_tokens": 3}
# What a type needs beyond its defaults, to fit a tiny model. Dropout is off, since its draws differ.
_SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1] * 3, "cpt_tokens_type_mask": [1] * 3},
    "FOURIERFT": {"n_frequency": 50, "scaling": 10.0},
    "FROD": {"progressbar": False},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "OFT": {"r": 0, "oft_block_size": 8},
    "PACA": {"random_seed": 0},
    "RANDLORA": {"randlora_alpha": 8},
    "ROAD": {"group_size": 8},
    "SHADOW": {"shadow_dropout": 0.0, "target_modules": None},
    "SUPERTUNING": {"r": None, "sparsity": 0.9},
    "TRAINABLE_TOKENS": {"token_indices": list(range(3, 60)), "target_modules": None},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 50, "scaling": 5.0},
    "XLORA": {"hidden_size": 32, "xlora_size": 8, "xlora_dropout_p": 0.0},
    **dict.fromkeys(["CARTRIDGE", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "PROMPT_TUNING"], _VIRTUAL),
}
# Settings that change what a type computes, by the name that the table gives them.
VARIANTS = {
    "LORA, DoRA": {"use_dora": True},
    "LORA, PiSSA": {"init_lora_weights": "pissa"},
    # Its token is the one that every prompt starts with.
    "LORA, activated": {"alora_invocation_tokens": [random.Random(0).randrange(3, VOCABULARY)]},
    "LORA, KaSA": {"kasa_config": {}},
    "LORA, MonteCLoRA": {"monteclora_config": {}},
    "LORA, VeLoRA": {"velora_config": {"num_groups": 4, "init_type": "batch_average"}},
    "LORA, VeLoRA at random": {"velora_config": {"num_groups": 4, "init_type": "random"}},
    "BOFT, with dropout": {"boft_dropout": 0.3},
    "LOHA, with module_dropout": {"module_dropout": 0.3},
    "LOKR, with rank_dropout": {"rank_dropout": 0.3},
    "OFT, with module_dropout": {"module_dropout": 0.3},
}


class Outcome(NamedTuple):
    stock_fails: str | None = None
    error: float = 0.0
    row: tuple = ()
    """What it gets, and why not more."""


def adapter_names():
    from peft import PeftType

    return sorted([each.value for each in PeftType] + list(VARIANTS))


def _config(name):
    import peft

    kind = name.partition(",")[0]
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    usual = {"r": 4, "target_modules": _TARGETS, "task_type": "CAUSAL_LM"}
    usual = {key: value for key, value in usual.items() if key in config_class.__dataclass_fields__}
    return config_class(**usual | _SETTINGS.get(kind, {}) | VARIANTS.get(name, {}))


def _move(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def with_adapter(name, trained, model):
    import peft

    torch.manual_seed(0)
    config = _config(name)
    with tempfile.TemporaryDirectory() as folder:
        if name == "XLORA":  # It mixes LoRA adapters that were saved before.
            config.adapters = {str(number): f"{folder}/{number}" for number in range(2)}
            for path in config.adapters.values():
                lora = peft.LoraConfig(target_modules=_TARGETS, init_lora_weights=False)
                peft.get_peft_model(tiny_model(), lora).save_pretrained(path)
            model.config.use_cache = False
        model = peft.get_peft_model(model, config)
    return _move(model) if trained else model


def check_adapter(workers, name):
    """`workers(release, patched)` gives one."""
    outcome = _check(workers(NEW, True), workers(NEW, False), name)
    return _check(workers(_FULL_LOGITS, True), workers(_FULL_LOGITS, False), name) if outcome.stock_fails else outcome


def _check(patched_worker, stock_worker, name):
    errors, rows = [], set()
    for trained in (False, True):
        config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "learning_rate": 0.01}
        lengths = (6, 6) if name in _ABSOLUTE_POSITIONS else (1, 9)
        scenario = Scenario(
            config, system_prompt=1, prompt_lengths=lengths, adapt=functools.partial(with_adapter, name, trained)
        )
        try:
            stock = stock_worker(training.train, scenario)
        except WorkerError as failure:
            return Outcome(stock_fails=str(failure).strip().splitlines()[-1])
        patched = patched_worker(training.train, scenario)
        assert any(change.any() for change in stock.update.values()), f"{name} does not train"
        errors += [relative_error(*pair) for pair in zip(patched.gradients, stock.gradients, strict=True)]
        rows.add(_row(patched))
    assert len(rows) == 1, f"{name} gets other features once it has trained: {rows}"
    return Outcome(None, torch.tensor(errors).max().item(), rows.pop())


def _row(run):
    on, features = active_features(run), run.status.features
    if "head" not in on:
        return "its own full logits" if run.status.backend else "TRL's own scoring", features["head"].reason
    reasons = (re.sub(r" \(\w+Error: .*", "", features[name].reason, flags=re.DOTALL) for name in sorted(FEATURES - on))
    gets = "every feature" if on >= FEATURES else ", ".join(f"`{name}`" for name in features if name in on)
    return gets, "; ".join(dict.fromkeys(reason for reason in reasons if "needs the" not in reason))


def label(name):
    kind, comma, variant = name.partition(", ")
    return f"`{kind}`" + (f" ({variant})" if comma else "")


def _write(outcomes):
    rows = defaultdict(list)
    for name, outcome in outcomes.items():
        cause = (outcome.stock_fails or "").split(". ")[0].replace("|", "/")
        rows[("stock TRL cannot train it", cause) if outcome.stock_fails else outcome.row].append(label(name))
    order = sorted(rows, key=lambda row: (row[0].startswith("stock"), -len(rows[row]), row))
    largest = max(outcome.error for outcome in outcomes.values())
    lines = [f"With peft {version('peft')} and TRL {version('trl')}, the largest relative error is {largest:.0e}.", ""]
    lines += ["| what it gets | why not more | `PeftType` |", "|---|---|---|"]
    table.replace_section(_START, lines + [f"| {' | '.join(row)} | {', '.join(rows[row])} |" for row in order])


def main(chosen):
    workers = {(release, side): Worker(release, side) for release in (NEW, _FULL_LOGITS) for side in (True, False)}
    outcomes = {}
    try:
        for name in chosen or adapter_names():
            outcomes[name] = outcome = check_adapter(lambda *which: workers[which], name)
            print(name, outcome.stock_fails or f"{outcome.error:.0e} {' '.join(outcome.row)}", flush=True)
    finally:
        for worker in workers.values():
            worker.close()
    if wrong := [name for name, outcome in outcomes.items() if not outcome.error <= TOLERANCE]:
        sys.exit(f"Wrong updates: {'; '.join(wrong)}")
    if not chosen:
        _write(outcomes)


if __name__ == "__main__":
    from tests.sweep import adapters  # Under this name, a worker can find its functions.

    adapters.main(sys.argv[1:])
