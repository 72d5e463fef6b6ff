"""Two real ranks under each engine, against stock TRL under the same engine. A hang fails by its time limit."""

import dataclasses
import functools
import random
import re

import pytest
import torch

from tests.distributed import scenarios
from tests.distributed.engines import ENGINES, train_on_pictures
from tests.distributed.launch import Job, RankError, launch
from tests.distributed.scenarios import EVERY_FEATURE, PICTURES, SAMPLED, SCENARIOS, TIED, WITH_A_REFERENCE
from tests.features.test_merging import ADAPTIVE, LOSSES, RunsOutOfMemory
from tests.features.test_routes import route
from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.generation.sampling import EAGER, TRACED, assert_same_run, parts, reason
from tests.parity.scenarios import REENTRANT
from tests.support.comparing import active_features, assert_same_logs, assert_same_update, relative_error
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario
from tests.support.worker import TRUSTED

JOINT = ["fsdp2", "zero2", "zero3"]
_INVARIANT = Scenario(REENTRANT | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4})
_FOR_ONE_ENGINE = {
    "ddp": {},
    "fsdp2": {
        "FSDP's checkpoints": Job(Scenario(model=TIED), options={"activation_checkpointing": True}),
        "no resharding": Job(SCENARIOS["half idle"], options={"reshard_after_forward": False}),
    },
    "zero2": {"stage 1": Job(SCENARIOS["nothing to train"], options={"stage": 1})},
    "zero3": {"small weights kept": Job(SCENARIOS["half idle"], options={"stage3_param_persistence_threshold": 200})},
}


def _cut_anywhere(seed, loss):
    rng = random.Random(seed)
    batch = rng.choice([1, 1, 2])
    config = {"loss_type": loss, "per_device_train_batch_size": batch, "steps_per_generation": 8 // batch}
    config |= {"gradient_accumulation_steps": rng.choice([3, 4, 8]), "max_grad_norm": 1.0}
    config |= [{}, ADAPTIVE, {"beta": 0.1}, {"top_entropy_quantile": 0.5}][seed % 4]
    scenario = Scenario(config, model={"num_hidden_layers": 1}, seed=seed, customise=scenarios.second_rank_is_longer)
    return Job(scenario, {"PATCHER_MAX_TOKENS": str(rng.randint(15, 60) if seed else 1)})


BUDGETS = {f"budget, {loss}": _cut_anywhere(seed, loss) for seed, loss in enumerate(LOSSES)}
# The other scenarios run on every engine. These run where they take a route of their own.
_WHERE = {
    "one rank idle": ["fsdp2"],
    "a hole": ["ddp", "zero2", "fsdp2"],
    "a hole at first": ["fsdp2", "zero3"],
    "dynamic rope": ["fsdp2"],
    "a probe fails midway": ["fsdp2", "zero3"],
    "sampling masks": JOINT,
    "watched": ["ddp", "zero2", "fsdp2"],
    "a callback": ["ddp", "fsdp2"],
    "router loss": ["fsdp2"],
    "bfloat16": JOINT,
}
_VOUCHED_FOR = ("a change on one rank", "a probe fails midway", "a mixing adapter", "hooked head", "watched")
# There, stock TRL wraps a reference model in FSDP1, and its scheduler fails on LoRA under DeepSpeed.
_ON_OLD_TRL = {"fsdp2": ["lora, tied", "nothing to train"], "zero3": ["reference model", "tied, batch 1"]}


def _budgets_of(engine):
    """Each loss has its turn under DDP, and under one of the other engines."""
    return list(BUDGETS) if engine == "ddp" else list(BUDGETS)[JOINT.index(engine) :: len(JOINT)]


@functools.cache
def _launched(engine, release, patched):
    names = (
        [name for name in SCENARIOS if engine in _WHERE.get(name, ENGINES)] if release == NEW else _ON_OLD_TRL[engine]
    )
    jobs = {name: Job(SCENARIOS[name], TRUSTED if name in _VOUCHED_FOR else {}) for name in names}
    if release == NEW:
        jobs |= _FOR_ONE_ENGINE[engine] | {name: BUDGETS[name] for name in _budgets_of(engine)}
        jobs |= {name: Job(arguments, function=train_on_pictures) for name, arguments in PICTURES.items()}
        if patched or engine == "ddp":  # Last: a refusal ends the ranks.
            jobs["batch invariant"] = Job(_INVARIANT, {"PATCHER_BATCH_INVARIANT": "1"})
    elif patched and engine == "fsdp2":
        rounding = dataclasses.replace(SCENARIOS["bfloat16"], customise=scenarios.require_unrounded_scores)
        jobs["rounded outputs"] = Job(rounding)
    return launch(engine, jobs, patched=patched, release=release)


def runs(engine, name, release=NEW):
    """(patched, stock) for each rank, once the ranks' weights have proved equal after every step."""
    patched, stock = (_launched(engine, release, each)[name] for each in (True, False))
    for ours, theirs in zip(patched[0].gradients, patched[1].gradients, strict=True):
        assert all(torch.equal(change, theirs[key]) for key, change in ours.items())
    assert any(change.any() for change in stock[0].update.values())
    return list(zip(patched, stock, strict=True))


@pytest.mark.parametrize("name", EVERY_FEATURE)
@pytest.mark.parametrize("engine", ENGINES)
def test_every_feature_is_on_and_the_update_is_stocks(engine, name):
    ranks = runs(engine, name)
    for patched, stock in ranks:
        assert_parity(patched, stock)
        assert patched.tokens_with_gradient < stock.tokens_with_gradient
    assert len({patched.tokens for patched, _ in ranks}) == 2


@pytest.mark.parametrize("name", SAMPLED)
@pytest.mark.parametrize("engine", ENGINES)
def test_each_rank_draws_stocks_tokens_though_their_rows_end_at_other_times(engine, name):
    ranks = runs(engine, name)
    is_sharded = engine in ("fsdp2", "zero3")
    for rank, (patched, stock) in enumerate(ranks):
        assert_same_run(patched, stock)
        if "hook" in name and (rank == 0 or is_sharded):
            assert not parts(patched)
            assert "has the hook" in reason(patched)
        else:
            assert parts(patched) >= EAGER - ({TRACED} if is_sharded else set()), reason(patched)
    assert ranks[0][0].samples != ranks[1][0].samples


@pytest.mark.parametrize("name", WITH_A_REFERENCE)
@pytest.mark.parametrize("engine", ENGINES)
def test_with_a_reference(engine, name):
    for patched, stock in runs(engine, name):
        assert_parity(patched, stock, on=FEATURES - {"skipping"})
        assert stock.logs[1]["kl"] > 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rank_with_nothing_to_score_runs_only_stand_ins(engine):
    (empty, _), (busy, _) = runs(engine, "nothing to score")
    assert empty.tokens <= 4 * 2 * 2 < busy.tokens  # Four micro-steps, two passes, two tokens.


@pytest.mark.parametrize("engine", ENGINES)
def test_idle_rows_run_without_a_gradient(engine):
    for patched, _ in runs(engine, "half idle"):
        assert 0 < patched.tokens_with_gradient < 0.75 * patched.tokens


@pytest.mark.parametrize("engine", _WHERE["one rank idle"])
def test_in_lockstep_no_row_is_skipped_while_another_rank_trains_all_of_its_own(engine):
    for patched, _ in runs(engine, "one rank idle"):
        assert patched.tokens_with_gradient == patched.tokens


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_is_one_call_whose_prompts_run_once(engine):
    for patched, stock in runs(engine, "long prompts"):
        assert_parity(patched, stock)
        assert (len(patched.calls), len(stock.calls), patched.logs[0]["patcher/model_calls"]) == (1, 8, 1)
        assert patched.tokens <= 0.35 * stock.tokens


@pytest.mark.parametrize(("engine", "name"), [(engine, name) for engine in ENGINES for name in _budgets_of(engine)])
def test_budgets_that_cut_a_step_anywhere_on_ranks_whose_lengths_differ(engine, name):
    ranks = runs(engine, name)
    for patched, stock in ranks:
        assert_same_update(patched, stock)
        assert_same_logs(patched, stock)
        assert "merging" in active_features(patched)
        assert max(patched.calls) <= max(int(BUDGETS[name].flags["PATCHER_MAX_TOKENS"]), max(stock.calls))
    assert len({patched.tokens for patched, _ in ranks}) == 2


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_ranks_that_run_out_of_memory_are_told_the_flag(engine):
    scenario = Scenario(ONE_AT_A_TIME, rewards="distinct", customise=RunsOutOfMemory("forward", above=25))
    with pytest.raises(RankError) as raised:
        launch(engine, {"job": Job(scenario, TRUSTED)}, patched=True)["job"]
    for error in raised.value.errors:
        assert re.search(r"OutOfMemoryError: CUDA out of memory.\n.* PATCHER_MAX_TOKENS=\d+ or lower", error)


@pytest.mark.parametrize(("engine", "name"), [(e, name) for e, jobs in _FOR_ONE_ENGINE.items() for name in jobs])
def test_an_engines_own_settings(engine, name):
    for patched, stock in runs(engine, name):
        assert_parity(patched, stock)


@pytest.mark.parametrize(("engine", "name"), [(e, name) for name in ("a hole", "dynamic rope") for e in _WHERE[name]])
def test_one_ranks_batch_cannot_be_packed(engine, name):
    """Under DDP a rank's choice concerns no other."""
    reason = "padding inside a row" if name == "a hole" else "rotary frequencies"
    for rank, (patched, stock) in enumerate(runs(engine, name)):
        assert_same_update(patched, stock)
        packing = patched.status.features["packing"]
        assert packing.active == (engine == "ddp" and rank == 0)
        assert packing.active or reason in packing.reason
        assert packing.reason.endswith("(on rank 1)") == (engine in JOINT)


@pytest.mark.parametrize("engine", _WHERE["a hole at first"])
def test_the_probes_wait_for_a_batch_that_every_rank_can_pack(engine):
    for patched, stock in runs(engine, "a hole at first"):
        assert_parity(patched, stock)


@pytest.mark.parametrize("engine", _WHERE["sampling masks"])
def test_one_rank_needs_trls_own_scoring_for_a_step(engine):
    for patched, stock in runs(engine, "sampling masks"):
        assert_same_update(patched, stock)
        assert patched.stock_scoring_calls == stock.stock_scoring_calls // 2 > 0
        assert any("sampling_mask" in warning for warning in patched.warnings)


@pytest.mark.parametrize("engine", _WHERE["watched"])
def test_hooks_on_one_rank_only(engine):
    for rank, (patched, stock) in enumerate(runs(engine, "watched")):
        assert_same_update(patched, stock)
        fell_back = engine != "ddp" or rank == 0
        assert patched.stock_scoring_calls == fell_back * stock.stock_scoring_calls
        assert ("forward hooks" in patched.status.features["head"].reason) == fell_back


@pytest.mark.parametrize("engine", _WHERE["a callback"])
def test_a_callback_on_one_rank_keeps_every_rank_from_waiting(engine):
    for patched, stock in runs(engine, "a callback"):
        assert_same_update(patched, stock)
        assert FEATURES - active_features(patched) == {"batching", "merging"}


@pytest.mark.parametrize("engine", _WHERE["a probe fails midway"])
def test_a_probe_that_fails_inside_the_model_leaves_the_engine_working(engine):
    for patched, stock in runs(engine, "a probe fails midway"):
        assert_parity(patched, stock)
        assert "the model fails on packed rows" in patched.status.features["packing"].reason


@pytest.mark.parametrize("engine", ENGINES)
def test_an_adapter_that_starts_at_zero_and_will_mix_tokens(engine):
    for patched, stock in runs(engine, "a mixing adapter"):
        assert_parity(patched, stock, on=set())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_head_that_cannot_be_fused(engine):
    for patched, stock in runs(engine, "hooked head"):
        assert_same_update(patched, stock)
        assert_same_logs(patched, stock)
        assert patched.stock_scoring_calls == 0
        assert "the model's head has hooks" in patched.status.features["head"].reason
        assert ("head" in active_features(patched)) == (engine == "ddp")


@pytest.mark.parametrize("engine", _WHERE["router loss"])
def test_a_mixture_of_experts(engine):
    for patched, stock in runs(engine, "router loss"):
        assert_parity(patched, stock, on={"packing", "sharing", "merging"})


@pytest.mark.parametrize("engine", ENGINES)
def test_models_that_need_whole_rows(engine):
    forked = "unpacked mixers" if engine in ("fsdp2", "zero3") else "forked state"
    for name, expected in {"a hybrid": forked, "position biases": "distinct tokens"}.items():
        for patched, stock in runs(engine, name):
            assert_parity(patched, stock)
            assert route(patched) == expected
            assert patched.logs[0]["patcher/tokens_saved"] > 0.4


@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.parametrize("engine", ENGINES)
def test_pictures(engine, name):
    stays = name == "rows without a picture" and engine in ("fsdp2", "zero3")
    # Under FSDP2, stock TRL does not average the gradient of this model's head over the ranks.
    truths = _launched("ddp" if engine == "fsdp2" else engine, NEW, False)[name]
    for (patched, _), stock in zip(runs(engine, name), truths, strict=True):
        assert_same_update(patched, stock)
        assert_same_logs(patched, stock)
        assert patched.stock_scoring_calls == 0
        assert ("sharing" in active_features(patched)) != stays


@pytest.mark.parametrize("engine", _WHERE["bfloat16"])
def test_bfloat16(engine):
    for patched, stock in runs(engine, "bfloat16"):
        assert {"head", *FEATURES} <= active_features(patched)
        assert relative_error(patched.update, stock.update) < 0.15


def test_fsdp_does_not_round_the_scores():
    for run in _launched("fsdp2", OLD, True)["rounded outputs"]:
        assert "head" in active_features(run)


@pytest.mark.parametrize(("engine", "name"), [(e, name) for e, names in _ON_OLD_TRL.items() for name in names])
def test_on_trl_0_24(engine, name):
    for patched, stock in runs(engine, name, OLD):
        assert_parity(patched, stock, on=FEATURES - ({"skipping"} if name in WITH_A_REFERENCE else set()))


def test_batch_invariance_under_ddp():
    for patched, stock in runs("ddp", "batch invariant"):
        assert_parity(patched, stock)


@pytest.mark.parametrize("engine", JOINT)
def test_batch_invariance_is_refused_on_every_rank(engine):
    with pytest.raises(RankError) as raised:
        _launched(engine, NEW, True)["batch invariant"]
    for error in raised.value.errors:
        assert "FallbackError: PATCHER_BATCH_INVARIANT is set" in error
        assert error.endswith("Use DDP\n")
