"""`PATCHER_RECORD`."""

import dataclasses
import json

import pytest
import torch

from tests.support import training
from tests.support.comparing import assert_same_logs, assert_same_update
from tests.support.stacks import NEW, OLD, OLDEST
from tests.support.training import Scenario
from tests.support.worker import WorkerError


def read(path):
    from patcher._replay.rollouts import read_rollouts

    return read_rollouts(path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "My Run.jsonl"


@pytest.mark.parametrize(
    ("release", "scenario"),
    [
        (NEW, Scenario(source="model")),
        (NEW, Scenario({"mask_truncated_completions": True}, source="vllm", evaluate=True)),
        (NEW, Scenario(source="tools")),
        (NEW, Scenario({"beta": 0.0}, trainer="trl.RLOO")),
        (OLD, Scenario(source="vllm")),
    ],
)
def test_the_first_batches_are_written_and_the_run_is_stocks(train_both, file, release, scenario):
    scenario = dataclasses.replace(scenario, config=scenario.config | {"max_steps": 5})
    file.write_text('{"grpo_patcher": "an earlier recording"}\n')
    patched, stock = train_both(release, scenario, PATCHER_RECORD=str(file))
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    groups = read(file)
    assert [row for group in groups for row in group.recorded.completion_ids] == [
        row for rows in stock.samples[:4] for row in rows
    ]
    means = [(sum(one.rewards) + sum(other.rewards)) / 8 for one, other in zip(groups[::2], groups[1::2], strict=True)]
    assert means == pytest.approx([log["rewards/reward/mean"] for log in stock.logs[:4]])
    assert (patched.warnings, list(file.parent.iterdir())) == ([], [file])


@pytest.mark.slow
def test_the_oldest_release_gives_advantages_for_rewards(forks, file):
    forks(OLDEST, True, training.train, Scenario({"beta": 0.0}), flags={"PATCHER_RECORD": str(file)})
    groups = read(file)
    assert (len(groups), {len(set(group.rewards)) > 1 for group in groups}) == (4, {True, False})


@pytest.mark.parametrize(
    ("name", "cause"), [("data.jsonl", "no run recorded it"), ("no/file", "not a folder"), ("", "not a file")]
)
def test_a_path_that_would_lose_something_stops_the_run_before_it_starts(workers, tmp_path, name, cause):
    (tmp_path / "data.jsonl").write_text(mine := '{"prompt": "mine"}')
    with pytest.raises(WorkerError, match=f"PATCHER_RECORD=.* cannot be written: .*{cause}"):
        workers(NEW, True)(training.train, Scenario(), flags={"PATCHER_RECORD": str(tmp_path / name)})
    assert (tmp_path / "data.jsonl").read_text() == mine


def one_reward_missing(trainer):
    trainer.reward_funcs[0] = lambda completions, **ignored: [None, 1.0, 1.0, 1.0] * (len(completions) // 4)


def with_a_bonus(base):
    class WithABonus(base):
        def _calculate_rewards(self, *args):
            rewards = super()._calculate_rewards(*args)
            return rewards + torch.arange(len(rewards))[:, None]

    return WithABonus


@pytest.mark.parametrize(
    ("scenario", "distinct"),
    [(Scenario(customise=one_reward_missing), 1), (Scenario(rewards="equal", subclass=with_a_bonus), 4)],
)
def test_a_group_is_tied_in_the_file_if_it_was_in_the_run(workers, file, scenario, distinct):
    workers(NEW, True)(training.train, scenario, flags={"PATCHER_RECORD": str(file)})
    assert [len(set(group.rewards)) for group in read(file)] == [distinct] * 4


def infinite_at_first(trainer):
    reward = trainer.reward_funcs[0]
    trainer.reward_funcs[0] = lambda **rows: [each + 1e30 * (trainer.state.global_step == 0) for each in reward(**rows)]


def test_a_batch_that_cannot_be_written_costs_the_run_nothing(workers, file):
    run = workers(NEW, True)(training.train, Scenario(customise=infinite_at_first), flags={"PATCHER_RECORD": str(file)})
    (warning,) = run.warnings
    assert ("leaves out a batch: the reward" in warning, len(read(file))) == (True, 2)


def replayed(line):
    from patcher._replay.rollouts import _group
    from patcher._replay.trainer import replaying_trainer
    from tests.support.models import tiny_model, tokenizer

    settings = {"per_device_train_batch_size": 3, "use_cpu": True, "bf16": False}
    trainer = replaying_trainer(tiny_model(), tokenizer(), [_group(json.loads(line))], None, **settings)
    batch = trainer._generate_and_score_completions(list(trainer.train_dataset) * 3)
    return [
        ids[mask != 0].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]


def test_a_replay_keeps_the_length_of_several_turns_and_takes_the_text_for_another_tokenizers_ids(workers):
    from patcher._replay.rollouts import completion_text
    from tests.support.models import tokenizer

    rows = [[5, 1, 6, 1], [5, 6, 7, 8, 9], [90, 1]]
    texts = [completion_text(tokenizer(), rows[0]), completion_text(tokenizer(), rows[1]), "<20> <21>"]
    recorded = {"version": 2, "completion_ids": rows, "settings": {}}
    line = json.dumps({"grpo_patcher": recorded, "prompt": "<4>", "completions": texts, "rewards": [0, 1, 2]})
    assert workers(NEW, True)(replayed, line) == [[5, 5, 6, 1], [5, 6, 7, 8, 9], [20, 21, 1]]
