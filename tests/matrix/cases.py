"""What each release is trained on. Together the cases use every feature, and every difference between releases."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.support import training
from tests.support.training import Scenario

EVERYTHING = frozenset({"head", "native", "packing", "sharing", "skipping", "batching", "merging"})
_UNMOVED = EVERYTHING - {"batching", "merging"}
HEAD_ONLY = frozenset({"head", "native"})
_OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05, "temperature": 0.7, "beta": 0.0}
_ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 1, "beta": 0.0}
_REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


class Case(NamedTuple):
    name: str
    versions: str
    scenario: Scenario
    features: frozenset
    """Exactly those that must run."""


def add_a_tool_mask(trainer):
    """It hides whole rows, which a release that ignores the key still trains on."""
    generate = trainer._generate_and_score_completions

    def with_tool_mask(inputs):
        batch = generate(inputs)
        return batch | {"tool_mask": (batch["completion_ids"][:, :1] % 3 > 0) * batch["completion_mask"]}

    trainer._generate_and_score_completions = with_tool_mask


def score_once_more(trainer, model, inputs):
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    if hasattr(trainer, "_get_per_token_logps"):
        return trainer._get_per_token_logps(model, ids, mask, inputs["completion_ids"].size(1))
    return trainer._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].size(1))[0]


def counting_padding(base):
    class Careless(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            moved = score_once_more(self, model, inputs) - inputs["old_per_token_logps"]
            return super().compute_loss(model, inputs, *args, **kwargs) + 0.1 * (moved + 1).square().mean()

    return Careless


_LUSPO = {"loss_type": "luspo", **_OFF_POLICY}
_KL = Scenario(_OFF_POLICY | {"beta": 0.1, "temperature": 2.5}, lora={})
_SUBCLASS = Scenario(_OFF_POLICY, subclass=counting_padding)
_RLOO = Scenario(_OFF_POLICY | {"beta": 0.05}, lora={}, trainer="trl.RLOO")

CASES = [
    Case("groups", "<0.17", Scenario(_OFF_POLICY, customise=add_a_tool_mask), _UNMOVED),
    Case("groups", ">=0.17", Scenario({"loss_type": "grpo", **_OFF_POLICY}, customise=add_a_tool_mask), EVERYTHING),
    # TRL 0.16 needs a whole group in each micro-batch.
    Case("batch of 1", ">=0.17", Scenario(_ONE_ROW | _REENTRANT, prompt_lengths=(6, 9)), EVERYTHING),
    Case("KL", "<0.17", _KL, _UNMOVED - {"skipping"}),
    Case("KL", ">=0.17,<0.22", _KL, EVERYTHING - {"skipping", "batching"}),
    Case("KL", ">=0.22", _KL, EVERYTHING - {"skipping"}),
    Case("subclass", "<1.14", _SUBCLASS, HEAD_ONLY),
    Case("subclass", ">=1.14", _SUBCLASS, _UNMOVED - {"skipping"}),
    Case("float32 head", ">=0.25", Scenario({"cast_lm_head_to_fp32": True, "max_steps": 1}), EVERYTHING),
    Case("RLOO", ">=0.22", _RLOO, EVERYTHING),
    Case("luspo", ">=0.28,<1.10", Scenario(_LUSPO), HEAD_ONLY),
    Case("luspo", ">=1.10", Scenario(_LUSPO), EVERYTHING),
    Case("luspo by sequence", ">=0.28", Scenario(_LUSPO | {"importance_sampling_level": "sequence"}), EVERYTHING),
    Case(
        "router loss",
        ">=1.7",
        Scenario({"router_aux_loss_coef": 0.5}, "mixtral"),
        EVERYTHING - {"skipping", "batching"},
    ),
    Case("entropy bonus", ">=1.8", Scenario({"entropy_coef": 0.3}), EVERYTHING - {"skipping", "batching"}),
]


def cases_for(release):
    return [case for case in CASES if release in SpecifierSet(case.versions)]


def train_cases(release):
    import transformers

    logging.disable(logging.WARNING)
    return transformers.__version__, [training.train(case.scenario) for case in cases_for(release)]


def train_without_fingerprints(release):
    if "patcher" in sys.modules:
        from patcher.transforms import _identify

        def earlier(releases):
            return {
                each: it for each, it in releases.items() if Version(each).release[:2] < Version(release).release[:2]
            }

        tested = json.loads(_identify.TESTED.read_text())
        tested |= {trainer: earlier(tested[trainer]) for trainer in _identify.TRAINERS}
        _identify.TESTED = Path(os.environ["XDG_CACHE_HOME"], "tested.json")
        _identify.TESTED.write_text(json.dumps(tested))
    return train_cases(release)[1]
