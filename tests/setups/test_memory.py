"""No pass holds full logits: not training, nor the old policy's, the reference's or evaluation's."""

import traceback

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scoring.test_models import SMALL_CHUNKS
from tests.support.models import VOCABULARY
from tests.support.training import Scenario, build_trainer
from tests.support.worker import OLD

_BATCH, _PROMPT, _COMPLETION, _HIDDEN = 2, 9, 30, 32
_CONFIG = {"beta": 0.1, "num_iterations": 2, "max_steps": 1, "num_generations": 2, "gradient_accumulation_steps": 3}
_CONFIG |= {"per_device_train_batch_size": _BATCH, "per_device_eval_batch_size": _BATCH}


class Logits(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            self.most = max(self.most, min(result.numel(), result.untyped_storage().nbytes() // 4) // VOCABULARY)
        return result


def extend_both_heads(trainer):
    for model in (trainer.model, trainer.ref_model):
        model.lm_head.forward = lambda hidden, head=model.lm_head: (hidden @ head.weight.T).relu()


def is_probing():
    return any("_probes" in frame.filename or "real_rows" in frame.filename for frame in traceback.extract_stack())


def peaks(customise):
    """For each kind of pass, the most rows of logits, and the most tokens in one model call."""
    lengths = {"prompt_lengths": (_PROMPT, _PROMPT), "completion_lengths": (_COMPLETION, _COMPLETION)}
    trainer = build_trainer(Scenario(_CONFIG, prompts=3, rewards="distinct", customise=customise, **lengths))
    score, found = trainer._get_per_token_logps_and_entropies, {}

    def watched(model, *args, **kwargs):
        kind = "reference" if model is trainer.ref_model else "training" if torch.is_grad_enabled() else "old policy"
        kind, tokens = kind if trainer.model.training else "evaluation", []
        hook = model.get_input_embeddings().register_forward_pre_hook(
            lambda it, ids: tokens.append(ids[0].numel() * (not is_probing()))
        )
        with hook, Logits() as logits:
            scores = score(model, *args, **kwargs)
        found[kind] = tuple(map(max, found.get(kind, (0, 0)), (logits.most, max(tokens, default=0))))
        return scores

    trainer._get_per_token_logps_and_entropies = watched
    trainer.train()
    trainer.evaluate()
    return found


@pytest.mark.parametrize("customise", [None, extend_both_heads], ids=["fused", "own logits"])
@pytest.mark.parametrize("limit", [1, 150])
@pytest.mark.usefixtures("trusted")
def test_every_pass_is_chunked_and_within_the_budget_or_no_larger_than_trls(workers, release, customise, limit):
    found = workers(release, True)(peaks, customise, flags=SMALL_CHUNKS | {"PATCHER_MAX_TOKENS": str(limit)})
    assert found.keys() == {"training", "old policy", "reference", "evaluation"}
    for kind, (logits, tokens) in found.items():
        assert logits <= _HIDDEN, kind  # The head's transposed weight has that many rows.
        assert tokens <= max(limit, _BATCH * (_PROMPT + _COMPLETION)), kind


@pytest.mark.slow
def test_that_measure_sees_trls_full_logits(workers):
    assert all(logits >= _BATCH * _COMPLETION for logits, _ in workers(OLD, False)(peaks, None).values())
