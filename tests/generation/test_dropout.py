"""With dropout in the adapters every part stays that keeps each row's distribution."""

from unittest import mock

import pytest
import torch

from tests.generation.sampling import (
    COMPILED,
    EAGER,
    START,
    TRACED,
    TURNS,
    both,
    parts,
    reason,
    sampled,
    train_with,
    with_tools,
)
from tests.generation.test_compiled import ALWAYS, train_compiled, watching_the_compiler
from tests.support import training
from tests.support.stacks import NEW

_ROWS, _CALLS = 16, 150


def with_dropout(rate, config=None, **others):
    return sampled(
        config, lora={"lora_dropout": rate, "lora_alpha": 32, "target_modules": ["v_proj", "down_proj"]}, **others
    )


def test_only_the_cache_between_turns_steps_aside(workers, release):
    arguments = (
        with_tools(with_dropout(0.05, system_prompt=30)) if release == NEW else [with_dropout(0.05, system_prompt=30)]
    )
    run = workers(release, True)(train_with, *arguments)
    assert parts(run) == EAGER | {START}, reason(run)
    assert "dropout draws differ" in reason(run)
    assert release != NEW or f"without {TURNS}, since the adapters' dropout" in reason(run)


def test_as_many_tokens_are_saved_as_without_it(workers):
    config = {"max_steps": 1, "generation_kwargs": {"min_new_tokens": 12}}
    scenarios = (with_dropout(rate, config, prompt_lengths=(30, 40)) for rate in (0.05, 0.0))
    noisy, quiet = (workers(NEW, True)(training.train, each).logs[0]["patcher/tokens_saved"] for each in scenarios)
    assert noisy == pytest.approx(quiet, abs=0.05)
    assert noisy > 0.4


def logits_of_the_third_token(rate):
    """[call, row, vocabulary], after a given prompt and two given tokens."""
    scenario = with_dropout(rate, {"max_completion_length": 3, "generation_kwargs": {}})
    trainer, seen = training.build_trainer(scenario), []

    def draw(probabilities, num_samples):
        seen.extend([probabilities.log().cpu()] * (len(probabilities) == _ROWS))
        return torch.full((len(probabilities), 1), 9, device=probabilities.device)

    trainer.model.train()
    with training.free_calls(scenario):
        trainer._generate(["<5> <6>"] * 4)  # The probes, with torch's own draw.
        with mock.patch.object(torch, "multinomial", draw):
            for _ in range(_CALLS):
                trainer._generate(["<5> <6>"] * _ROWS)
    status = trainer._patcher_state.history.run.status("") if hasattr(trainer, "_patcher_state") else None
    return torch.stack(seen[2::3]), status and status.features["generation"].reason


def distance(ours, theirs):
    """Of the means and of the spreads, in standard errors. The rows of a call share their prompt's noise."""
    centre = theirs.mean((0, 1))
    for moment in (1, 2):
        first, second = ((each - centre).pow(moment).mean(1) for each in (ours, theirs))
        yield float((first.mean(0) - second.mean(0)).norm() / ((first.var(0) + second.var(0)).sum() / _CALLS).sqrt())


@pytest.fixture(scope="module")
def stocks_logits(workers):
    return {rate: workers(NEW, False)(logits_of_the_third_token, rate)[0] for rate in (0.3, 0.2)}


@pytest.mark.parametrize(("flag", "part"), [("0", TRACED), ("1", COMPILED)])
def test_each_rows_logits_have_stocks_distribution(workers, stocks_logits, flag, part):
    ours, status = workers(NEW, True)(logits_of_the_third_token, 0.3, flags={"PATCHER_COMPILE": flag})
    assert part in status.partition(";")[0]
    assert max(distance(ours, stocks_logits[0.3])) < 2
    assert max(distance(ours, stocks_logits[0.2])) > 4  # The comparison tells one rate from another.
    assert len(ours[0].unique(dim=0)) == _ROWS


def evaluated(scenario):
    trainer = training.build_trainer(scenario)
    with training.free_calls(scenario), watching_the_compiler(afresh=False) as seen:
        trainer.evaluate()
    return trainer.samples, seen.launches


def test_evaluation_draws_stocks_tokens_with_the_kernel_of_training(workers):
    scenario = with_dropout(0.3, {"per_device_eval_batch_size": 8, "max_steps": 1}, evaluate=True)
    _, seen = workers(NEW, True)(train_compiled, scenario, afresh=True, flags=ALWAYS)
    assert seen.compilations == 1
    (ours, launches), (stocks, _) = both(workers, NEW, evaluated, scenario, flags=ALWAYS)
    assert ours == stocks
    assert launches > 10
