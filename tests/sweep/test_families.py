"""The part of the sweep that CI runs: the common families, and the odd ones."""

import pytest
import torch

from tests.features.test_models import LONG_ROWS
from tests.scoring.test_models import errors_and_status
from tests.support import training
from tests.support.batches import errors_against_rows_alone, padded
from tests.support.models import VOCABULARY, sharpen
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW, OLD
from tests.sweep import table
from tests.sweep.checking import check_family, trainer_for
from tests.sweep.shrinking import causal_families, shrunken_model

_EVERYTHING = ("fused", "prefix tree")
_COMMON = ["llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "mistral", "mixtral", "gemma2", "gemma3_text", "gemma3"]
_COMMON += ["phi", "phi3", "granite", "cohere", "cohere2", "olmo", "olmo2", "smollm3", "deepseek_v3", "gpt_oss", "gpt2"]
EXPECTED = {
    **dict.fromkeys([*_COMMON, "minicpm3", "gptj", "llama4_text", "gemma4_text"], _EVERYTHING),
    **dict.fromkeys(["falcon_h1", "qwen3_next"], ("fused", "forked state")),
    **dict.fromkeys(["roberta", "deepseek_v32"], ("fused", "distinct tokens")),
    "recurrent_gemma": ("fused", "unpacked mixers"),
    "cpmant": ("fused", "none"),
    "ergo": ("own logits, in chunks", "prefix tree"),
    "prophetnet": ("own logits, whole", "none"),
}


@pytest.mark.parametrize("family", EXPECTED)
def test_a_family_is_exact_and_gets_what_the_docs_say(workers, family):
    outcome = workers(NEW, True)(check_family, family)
    assert outcome.not_built is None
    assert outcome.exact(), outcome.errors
    row = table.row_of(outcome)
    assert row[:2] == EXPECTED[family]
    (line,) = [line for line in table.PAGE.read_text().splitlines() if line.startswith("|") and f"`{family}`" in line]
    assert line.startswith(f"| {' | '.join(row)} |")


def test_the_docs_list_every_family(workers):
    page = table.PAGE.read_text()
    assert [family for family in workers(NEW, True)(causal_families) if f"`{family}`" not in page] == []


@pytest.mark.usefixtures("trusted")
def test_gpt2_on_transformers_4_is_packed_and_shared_too(workers):
    errors, status = workers(OLD, True)(errors_and_status, Scenario(family="gpt2"), LONG_ROWS)
    assert status.features["head"][:2] == (True, "")
    assert status.features["sharing"].active
    assert max(errors.values()) < 2e-5, errors


def errors_of_chameleon(folder):
    from transformers import ChameleonConfig, ChameleonForConditionalGeneration

    import patcher

    config = ChameleonConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        vocabulary_map={"<image>": 130, "IMGIMGAZ": 128, "IMGIMGBZ": 129},
        vq_config={"embed_dim": 8, "num_embeddings": 2, "base_channels": 32, "channel_multiplier": [1]},
    )
    trainer = trainer_for(sharpen(ChameleonForConditionalGeneration(config)), folder)
    return errors_against_rows_alone(trainer, LONG_ROWS), patcher.status()


def test_chameleons_masked_vocabulary_is_scored_in_chunks(workers, tmp_path):
    errors, status = workers(NEW, True)(errors_of_chameleon, str(tmp_path), flags={"PATCHER_CHUNK_MB": "0.02"})
    assert "own logits are scored in chunks" in status.features["head"].reason
    assert status.features["sharing"].active
    assert all(error < 2e-5 for error in errors.values()), errors


def saturated_entropies(folder):
    model = shrunken_model("minicpm3")
    model.config.dim_model_base = 256
    trainer = trainer_for(model, folder)
    ours = trainer._get_per_token_logps_and_entropies(model, *padded(LONG_ROWS[-1:]), compute_entropy=True)[1][0]
    return ours.detach().double(), training.scored_alone(model, *LONG_ROWS[-1], trainer.temperature)[1].detach()


def test_an_entropy_near_zero_is_accurate_in_absolute_terms(workers, tmp_path):
    ours, truth = workers(NEW, True)(saturated_entropies, str(tmp_path))
    assert truth.median() < 1e-6
    torch.testing.assert_close(ours, truth, rtol=1e-4, atol=3e-7)


def scores_with_two_neighbours(family):
    trainer = build_trainer(Scenario(family=family))
    prompt = list(range(10, 30))
    batches = [padded([(prompt, [first] * 6), ([first, 4], [5] * 6), (prompt, [60, 61, 62])]) for first in (40, 41)]
    with torch.no_grad():
        return [trainer._get_per_token_logps_and_entropies(trainer.model, *batch)[0] for batch in batches]


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_changing_other_rows_leaves_a_rows_scores_alone(workers, release, family):
    before, after = workers(release, True)(scores_with_two_neighbours, family)
    assert not torch.allclose(before[:2], after[:2])
    assert torch.equal(before[2], after[2])
