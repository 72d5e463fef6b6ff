"""Kept, tiled and compiled layers on two real ranks under each engine, against stock TRL under the same engine."""

import functools
from unittest import mock

import pytest
import torch

from tests.distributed import engines, scenarios
from tests.distributed.launch import Job, launch
from tests.features.test_activations import Scenario
from tests.features.test_training import assert_parity
from tests.fusion.test_training import ALL, ALWAYS, note, stopped_after_four_steps
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support.comparing import assert_same_update
from tests.support.rungs import RUNGS, assert_on_rung, on_rung, small_tiles

_UNEVEN = {"rewards": "distinct", "customise": scenarios.second_rank_is_longer}
_SCENARIOS = {
    "non-reentrant": Scenario(NON_REENTRANT, **_UNEVEN),
    "reentrant": Scenario(REENTRANT | {"ddp_find_unused_parameters": False, "num_iterations": 2}, lora={}, **_UNEVEN),
    "nothing to train": Scenario(
        NON_REENTRANT | {"max_steps": 3}, rewards="distinct", customise=scenarios.idle_in_turn
    ),
    # Without gathering, as with vLLM, ZeRO-3 keeps its record of the order in which modules run.
    "long": Scenario(
        NON_REENTRANT | {"max_steps": 10**5, "ds3_gather_for_generation": False}, customise=stopped_after_four_steps
    ),
}
_SPLITTING = ("ddp", "fsdp2")
CASES = {f"{rung}, eager": ("non-reentrant", rung, {}) for rung in RUNGS if rung != "all kept"}
CASES |= {f"{rung}, compiled": ("non-reentrant", rung, ALWAYS) for rung in ("all kept", "attention", "offloaded")}
CASES |= {
    "reentrant, tiled": ("reentrant", "tiled", {}),
    "reentrant, compiled": ("reentrant", "some kept", ALWAYS),
    "nothing to train, compiled": ("nothing to train", "tiled", ALWAYS),
}


def cases_of(engine):
    """LoRA is another kind of layer, and as slow to compile again. So it is compiled only with sharded weights."""
    return {name: case for name, case in CASES.items() if name != "reentrant, compiled" or engine in ("fsdp2", "zero3")}


def train_on_rung(rung, scenario, engine):
    with on_rung(rung):
        return engines.train(scenario, engine)


def train_with_little_memory_on_one_rank(scenario, engine):
    free = 10**9 if torch.distributed.get_rank() else 0
    with small_tiles(), mock.patch("replacements._step.budget.free_memory", return_value=free):
        return engines.train(scenario, engine)


@functools.cache
def _launched(engine, patched):
    if not patched:
        return launch(engine, {name: Job(each) for name, each in _SCENARIOS.items()}, patched=False)
    jobs = {
        name: Job(_SCENARIOS[scenario], flags, function=functools.partial(train_on_rung, rung))
        for name, (scenario, rung, flags) in cases_of(engine).items()
    }
    jobs["uneven memory"] = Job(_SCENARIOS["reentrant"], function=train_with_little_memory_on_one_rank)
    for rung in ("attention", "tiled") if engine in _SPLITTING else ():
        flags, function = ALWAYS | {"PATCHER_SEQUENCE_PARALLEL": "2"}, functools.partial(train_on_rung, rung)
        jobs[f"split, {rung}"] = Job(_SCENARIOS["non-reentrant"], flags, function=function)
    return launch(engine, jobs | {"long": Job(_SCENARIOS["long"])}, patched=True)


def runs(engine, name, scenario):
    return zip(_launched(engine, True)[name], _launched(engine, False)[scenario], strict=True)


@pytest.mark.parametrize(("engine", "name"), [(each, name) for each in engines.ENGINES for name in cases_of(each)])
def test_the_update_is_stocks(engine, name):
    scenario, rung, flags = CASES[name]
    for patched, stock in runs(engine, name, scenario):
        assert_parity(patched, stock)
        assert_on_rung(patched, rung)
        assert note(patched).startswith(ALL) == bool(flags), note(patched)


@pytest.mark.parametrize("engine", engines.ENGINES)
def test_ranks_under_an_engine_take_the_rung_of_the_one_with_least_memory(engine):
    for rank, (patched, stock) in enumerate(runs(engine, "uneven memory", "reentrant")):
        assert_parity(patched, stock)
        assert_on_rung(patched, "all kept" if rank and engine == "ddp" else "offloaded")


@pytest.mark.parametrize("engine", engines.ENGINES)
def test_ranks_begin_to_compile_together_in_mid_run(engine):
    for patched, stock in runs(engine, "long", "long"):
        assert_parity(patched, stock)
        assert note(patched).startswith(f"{ALL}; off in 1 of 4 steps")


@pytest.mark.parametrize("rung", ["attention", "tiled"])
@pytest.mark.parametrize("engine", _SPLITTING)
def test_with_each_row_split_over_the_ranks(engine, rung):
    for patched, stock in runs(engine, f"split, {rung}", "non-reentrant"):
        assert_same_update(patched, stock)
        assert_on_rung(patched, rung)
        assert note(patched) == ALL
