"""`PATCHER_BATCH_INVARIANT`: a row's scores are the same bits in any company."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from replacements import linear_logprobs
from tests.features.test_training import NO_MERGING, ONE_AT_A_TIME
from tests.parity.scenarios import REENTRANT, SCENARIOS
from tests.scoring.test_models import hook_the_head, score_with_images
from tests.support import training
from tests.support.batches import padded
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.models import DEVICE, VOCABULARY
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW, WorkerError, run_python

INVARIANT = {"PATCHER_BATCH_INVARIANT": "1"}
# Widths that are no multiple of a vector, so that a row's place decides which elements fall into a tail.
_ODD = {"hidden_size": 40, "intermediate_size": 77}
MODELS = {
    "full": Scenario(model=_ODD),
    "lora, checkpoints, autocast": Scenario(REENTRANT | {"bf16": True}, model=_ODD, lora={}),
    "soft caps and a window": Scenario(family="gemma2", model=_ODD | {"sliding_window": 6}),
    "router loss": Scenario({"router_aux_loss_coef": 0.1}, "mixtral", model=_ODD | {"intermediate_size": 76}),
    "cannot be packed": Scenario(family="bloom", model=_ODD),
    "own logits": Scenario(model=_ODD, customise=hook_the_head),
}


def _tokens(shortest, longest):
    return st.lists(st.integers(2, VOCABULARY - 1), min_size=shortest, max_size=longest)


@st.composite
def companies(draw):
    """A row, and a way to score it among others."""
    row = (draw(_tokens(1, 25)), draw(_tokens(1, 20)))
    prompts = st.one_of(st.just(row[0]), _tokens(1, 25), _tokens(0, 5).map(lambda more: row[0] + more))
    others = draw(st.lists(st.tuples(prompts, st.one_of(st.just(row[1]), _tokens(0, 20))), min_size=1, max_size=5))
    place = draw(st.integers(0, len(others)))
    return {
        "rows": [*others[:place], row, *others[place:]],
        "place": place,
        "batch_size": draw(st.sampled_from([None, 1, 2, 3])),
        "with_gradient": draw(st.booleans()),
    }


@functools.cache
def _trainer(name):
    trainer = build_trainer(MODELS[name])
    if trainer.args.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable({"use_reentrant": True})
    trainer.model.train()
    return trainer


def is_the_same_alone(name, rows, place, batch_size, with_gradient):
    trainer = _trainer(name)
    length = len(rows[place][1])

    def scores(rows, place, **options):
        method = trainer._get_per_token_logps_and_entropies
        logprobs, entropy, *_ = method(trainer.model, *padded(rows), compute_entropy=True, **options)
        return torch.stack([logprobs[place, :length], entropy[place, :length]])

    with torch.no_grad():
        alone = scores([rows[place]], 0)
    router = {"compute_aux_loss": True} if getattr(trainer, "aux_loss_enabled", False) else {}
    with torch.set_grad_enabled(with_gradient):
        return torch.equal(alone, scores(rows, place, batch_size=batch_size, **router))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=20)
@given(company=companies())
@pytest.mark.usefixtures("trusted")
def test_a_row_has_the_same_bits_in_any_company(workers, name, company):
    assert workers(NEW, True)(is_the_same_alone, name, **company, flags=INVARIANT)


@pytest.mark.parametrize("flags", [{}, {"PATCHER_BACKEND": "torch"}, {"PATCHER_DISABLE": "sharing"}], ids=str)
@settings(max_examples=8)
@given(company=companies())
def test_likewise_on_either_release_and_any_route(workers, release, flags, company):
    assert workers(release, True)(is_the_same_alone, "full", **company, flags=INVARIANT | flags)


def test_the_default_mode_does_differ_on_a_cpu(workers):
    def differs(company):
        return not workers(NEW, True)(is_the_same_alone, "full", **company)

    assert find(companies(), differs, settings=settings(max_examples=25, phases=["generate"]))


def keep_the_first_ratios(trainer):
    """Notes, before the first update, how far old and reference log-probabilities are from the policy's."""
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(trainer.model.state_dict())
    from replacements import _trl

    trainer.gaps, returned_mask = [], _trl.returned_mask

    def noting(trainer, scores, *masks):
        inputs = trainer._patcher_state.loss_call.inputs
        trainer.gaps += [(scores[0] - inputs[name]).abs().max().item() for name in inputs if "per_token_logps" in name]
        return returned_mask(trainer, scores, *masks)

    trainer.watching = mock.patch.object(_trl, "returned_mask", noting)


def first_gaps(scenario):
    trainer = build_trainer(scenario)
    with trainer.watching:
        trainer.train()
    return trainer.gaps, trainer.state.log_history[0]["kl"]


@pytest.mark.parametrize("lora", [None, {"fresh": True}], ids=["a reference model", "the adapter off"])
def test_the_first_ratio_is_exactly_one_and_the_kl_exactly_zero(workers, release, lora):
    config = REENTRANT | {"beta": 0.1, "steps_per_generation": 4, "per_device_train_batch_size": 3, "max_steps": 1}
    scenario = Scenario(config, model=_ODD, lora=lora, customise=keep_the_first_ratios, rewards="distinct")
    gaps, kl = workers(release, True)(first_gaps, scenario, flags=INVARIANT)
    assert (set(gaps), kl) == ({0.0}, 0.0)
    assert DEVICE != "cpu" or max(workers(release, True)(first_gaps, scenario, flags=NO_MERGING)[0]) > 0


@pytest.mark.parametrize(
    "scenario",
    [
        SCENARIOS[NEW, "full, reentrant checkpoints"],
        SCENARIOS[NEW, "kl with the adapter off"],
        SCENARIOS[NEW, "router loss"],
        SCENARIOS[NEW, "truncated rows masked"],
        Scenario(ONE_AT_A_TIME | REENTRANT),
    ],
    ids=["checkpoints", "kl", "router loss", "masked rows", "batch 1"],
)
def test_the_update_is_still_stocks(train_both, scenario):
    patched, stock = train_both(NEW, scenario, **INVARIANT)
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert {"packing", "head"} <= active_features(patched)


def add_noise(trainer):
    """As atomic sums on a GPU would, without a draw that could be seen."""
    calls = itertools.count()

    def in_training(module, arguments, output):
        return output * (1 + 1e-6 * (next(calls) % 7) * module.training)

    trainer.model.model.norm.register_forward_hook(in_training)


_DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 10}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((training.train, Scenario(lora={"lora_dropout": 0.05})), "the model has dropout"),
        ((training.train, Scenario(family="opt")), "the model has dropout"),
        ((training.train, Scenario(model=_DYNAMIC)), "rotary frequencies follow"),
        ((training.train, Scenario(customise=add_noise)), "does not give a row the same bits twice"),
        ((score_with_images,), "cannot match to its rows"),
    ],
    ids=["dropout", "functional dropout", "dynamic rope", "the probe", "images"],
)
@pytest.mark.usefixtures("trusted")
def test_where_it_cannot_be_given_that_is_an_error(workers, call, reason):
    with pytest.raises(WorkerError, match=f"PATCHER_BATCH_INVARIANT is set, and cannot be honoured: .*{reason}"):
        workers(NEW, True)(*call, flags=INVARIANT)


def test_it_cannot_be_had_from_stock_trl():
    assert "needs our scorer" in run_python("import patcher", PATCHER_DISABLE="1", **INVARIANT).stderr
    too_late = "import sys; sys.modules['trl.trainer.grpo_trainer'] = sys; import patcher"
    assert "cannot be honoured: TRL unknown is left untouched" in run_python(too_late, **INVARIANT).stderr


@given(st.integers(0, 99), st.integers(1, 40), st.integers(2, 6))
@settings(max_examples=25)
def test_linear_logprobs_scores_each_sequence_on_its_own(seed, length, count):
    torch.manual_seed(seed)
    hidden, weight, targets = torch.randn(count, length, 45), torch.randn(333, 45), torch.randint(333, (count, length))
    mask = torch.rand(count, length) < 0.8
    with mock.patch.dict("os.environ", INVARIANT):
        together = linear_logprobs(hidden.requires_grad_(), weight, targets, mask=mask, entropy=True)
        for row, kept in enumerate(mask):
            alone = linear_logprobs(hidden[row, kept].detach(), weight, targets[row, kept], entropy=True)
            assert all(torch.equal(one[row, kept], other) for one, other in zip(together, alone, strict=True))
