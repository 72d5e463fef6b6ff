"""`PATCHER_GENERATION_STEPS`: a generation batch for TRL 0.16. The oracle is stock 0.16, given the same rows."""

import copy
import os
import pickle
import socket
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.support import training
from tests.support.comparing import relative_error
from tests.support.stacks import NEW, OLDEST, skip_before_torch_2_6
from tests.support.training import Scenario, build_trainer
from tests.support.worker import WorkerError

FLAG = "PATCHER_GENERATION_STEPS"


class MicroStep(NamedTuple):
    epoch: int
    inputs: dict
    weights: dict
    sampling_weights: dict
    gradient: dict

    def rows(self):
        """Each row's prompt and completion."""
        parts = [(self.inputs[f"{part}_ids"], self.inputs[f"{part}_mask"]) for part in ("prompt", "completion")]
        tokens = [[tuple(row[keep > 0].tolist()) for row, keep in zip(*part, strict=True)] for part in parts]
        return list(zip(*tokens, strict=True))


class Seen(NamedTuple):
    steps: list
    generated: list
    """The number of rows in each call of `generate`."""
    most_rows_scored: int
    weights: dict


def scenario(iterations=1, accumulation=2, prompts=11, **config):
    settings = {"num_iterations": iterations, "gradient_accumulation_steps": accumulation, "beta": 0.0}
    settings |= {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.01, "epsilon": 0.05}
    return Scenario(settings | config, prompts=prompts, prompt_lengths=(4, 9))


def gradient_of(model):
    return {n: torch.zeros_like(p) if p.grad is None else p.grad.clone() for n, p in model.named_parameters()}


def watch(scenario, flags, folder=None, resume_from=None):
    steps, generated, scored, current = [], [], [0], {}
    with mock.patch.dict(os.environ, flags):
        trainer = build_trainer(scenario, folder)
        model, generate, prepare, step = (
            trainer.model,
            trainer.model.generate,
            trainer._prepare_inputs,
            trainer.training_step,
        )

        def generating(input_ids, **options):
            generated.append(len(input_ids))
            current["sampler"] = copy.deepcopy(model.state_dict())
            return generate(input_ids, **options)

        def preparing(inputs):
            current["inputs"] = prepare(inputs)
            return current["inputs"]

        def stepping(*args):
            before, loss = gradient_of(model), step(*args)
            gradient = {name: value - before[name] for name, value in gradient_of(model).items()}
            weights = copy.deepcopy(model.state_dict())
            steps.append(MicroStep(int(trainer.state.epoch), current["inputs"], weights, current["sampler"], gradient))
            return loss

        model.generate, trainer._prepare_inputs, trainer.training_step = generating, preparing, stepping
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: scored.append(len(ids[0])))
        trainer.train(resume_from_checkpoint=resume_from)
    return Seen(steps, generated, max(scored), model.state_dict())


def watch_all(*runs):
    return [watch(*run) for run in runs]


def stock_gradients(runs):
    """Stock scores the old policy and the reference itself, and only the rows and their advantages are ours."""
    gradients = []
    for scenario, steps in runs:
        trainer = build_trainer(scenario)
        trainer.num_iterations, model = 2, trainer.model  # With 1 it ignores the old log-probabilities.
        for step in steps:
            inputs = dict(step.inputs)
            ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
            model.load_state_dict(step.sampling_weights)
            for name, policy in (("old", model), ("ref", trainer.ref_model or model)):
                scores = trainer._get_per_token_logps(policy, ids, mask, inputs["completion_ids"].size(1))
                inputs[f"{name}_per_token_logps"] = scores.detach()
            model.load_state_dict(step.weights)
            model.zero_grad()
            (trainer.compute_loss(model, inputs) / trainer.args.gradient_accumulation_steps).backward()
            gradients.append(gradient_of(model))
    return gradients


def prompts_of(steps):
    return Counter(prompt for step in steps for prompt, _ in step.rows())


def assert_groups_are_whole(steps, iterations=1):
    """A group's advantages sum to 0 only if its rewards were compared with one another."""
    totals = Counter()
    for step in steps:
        for (prompt, _), advantage in zip(step.rows(), step.inputs["advantages"].tolist(), strict=True):
            totals[prompt] += advantage
    assert set(prompts_of(steps).values()) == {4 * iterations}
    assert max(map(abs, totals.values())) < 1e-4 < max(step.inputs["advantages"].max() for step in steps)


# The flag, num_iterations, accumulation steps, beta. There are 11 prompts, and a micro-batch holds one group's worth.
SHAPES = [(2, 1, 2, 0.0), (3, 1, 2, 0.0), (4, 2, 2, 0.02), (1, 2, 3, 0.0), (50, 1, 1, 0.0)]


@pytest.fixture(scope="module")
def runs(forks):
    scenarios = [scenario(iterations, accumulation, beta=beta) for _, iterations, accumulation, beta in SHAPES]
    ours = [(each, {FLAG: str(shape[0])}) for each, shape in zip(scenarios, SHAPES, strict=True)]
    patched = forks(OLDEST, True, watch_all, *ours)
    stock = forks(OLDEST, False, watch_all, *[(each, {}) for each in scenarios])
    return dict(zip(SHAPES, zip(scenarios, patched, stock, strict=True), strict=True))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_epoch_uses_stocks_prompts_in_fewer_generations(runs, shape):
    (count, iterations, accumulation, _), (_, patched, stock) = shape, runs[shape]
    assert len(patched.steps) == len(stock.steps)
    assert prompts_of(patched.steps) == prompts_of(stock.steps)
    assert_groups_are_whole(patched.steps, iterations)
    total = 11 // accumulation * accumulation
    assert patched.generated == [4 * min(count, total - first) for first in range(0, total, count)]
    first = [step.rows() for step in patched.steps[: min(count, total) * iterations]]
    assert first == first[: min(count, total)] * iterations
    if count > 1:
        assert any(len({prompt for prompt, _ in rows}) > 1 for rows in first), "the rows are not shuffled"
    for name, theirs in stock.steps[0].inputs.items():
        assert theirs is None or patched.steps[0].inputs[name].dtype == theirs.dtype, name


def test_old_logprobs_are_kept_just_when_the_policy_can_move(runs):
    def kept(shape):
        return [step.inputs["old_per_token_logps"] is not None for step in runs[shape][1].steps]

    assert not any(kept(SHAPES[0]))
    assert kept(SHAPES[1]) == [True] * 9 + [False]  # The last generation batch is one micro-batch.
    assert all(kept(SHAPES[2]))


def test_each_micro_batch_gets_stocks_gradient_for_its_rows(forks, runs):
    ours = [(scenario, patched.steps) for scenario, patched, _ in runs.values()]
    gradients = [step.gradient for _, steps in ours for step in steps]
    for actual, expected in zip(gradients, forks(OLDEST, False, stock_gradients, ours), strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_trls_own_scoring_sees_one_micro_batch_at_a_time(forks):
    seen = forks(OLDEST, True, watch, scenario(prompts=4), {FLAG: "4", "PATCHER_DISABLE": "head"})
    assert (seen.generated, seen.most_rows_scored) == ([16], 4)
    assert seen.steps[0].inputs["old_per_token_logps"] is not None


def resume_everywhere(folder):
    saving = scenario(2, prompts=7, num_train_epochs=2, save_strategy="steps", save_steps=1)
    whole = watch(saving, {FLAG: "4"}, folder / "whole")
    checkpoints = {done: str(folder / "whole" / f"checkpoint-{done}") for done in (1, 3, 4, 6, 7)}
    return whole, {done: watch(saving, {FLAG: "4"}, folder / "again", path) for done, path in checkpoints.items()}


def test_a_resumed_run_trains_on_the_rows_that_were_left(forks, tmp_path):
    skip_before_torch_2_6("Loading an optimizer's state")
    whole, resumed = forks(OLDEST, True, resume_everywhere, tmp_path)
    stock = forks(OLDEST, False, watch, scenario(2, prompts=7, num_train_epochs=2), {})
    epochs = [slice(0, 12), slice(12, 24)]
    assert [prompts_of(whole.steps[each]) for each in epochs] == [prompts_of(stock.steps[each]) for each in epochs]
    for done, seen in resumed.items():
        assert [step.rows() for step in seen.steps] == [step.rows() for step in whole.steps[2 * done :]], done
    for done in (4, 6):  # Between generation batches. Within one, the resumed policy samples it again.
        assert relative_error(resumed[done].weights, whole.weights) < 1e-7


def evaluating():
    trainer = build_trainer(scenario(prompts=4, eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=8))
    generate, sizes = trainer.model.generate, []
    trainer.model.generate = lambda ids, **options: sizes.append(len(ids)) or generate(ids, **options)
    trainer.log = lambda *_: len(trainer.get_train_dataloader())  # As a progress report might.
    trainer.train()
    buffered = list(trainer._buffered_inputs)
    trainer.evaluate()
    return sizes, [now is then for now, then in zip(trainer._buffered_inputs, buffered, strict=True)]


def test_evaluation_and_another_data_loader_leave_the_buffer_alone(forks):
    assert forks(OLDEST, True, evaluating, flags={FLAG: "4"}) == ([16] + [8, 8] * 3, [True] * 4)


def one_rank(rank, port, folder, flags):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    # Stock splits each group between the ranks, at this batch size.
    seen = watch(scenario(prompts=9, per_device_train_batch_size=2), flags)
    assert torch.distributed.get_world_size() == 2
    (folder / str(rank)).write_bytes(pickle.dumps(seen))


def two_ranks(folder, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(one_rank, (port, folder, flags), nprocs=2, start_method="fork")
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(2)]


def test_two_ranks_get_disjoint_prompts(forks, tmp_path):
    first, second = forks(OLDEST, True, two_ranks, tmp_path, {FLAG: "6"})
    stock = forks(OLDEST, False, two_ranks, tmp_path, {})
    assert first.generated == second.generated == [12, 4]
    assert not prompts_of(first.steps) & prompts_of(second.steps)
    assert prompts_of(first.steps + second.steps) == prompts_of(stock[0].steps + stock[1].steps)
    assert_groups_are_whole(first.steps + second.steps)
    assert relative_error(first.weights, second.weights) == 0


def copying_its_batch(base):
    class Copying(base):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs(list(inputs))

    return Copying


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(Scenario(prompts=1), "enough prompts"), (Scenario(subclass=copying_its_batch), "Copying passes another")],
    ids=["too few prompts", "a copied batch"],
)
def test_what_cannot_be_served_is_an_error(forks, bad, cause):
    with pytest.raises(WorkerError, match=f"ValueError: {FLAG} .*{cause}"):
        forks(OLDEST, True, training.train, bad, flags={FLAG: "2"})


def warnings_on_import():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        from trl import GRPOTrainer  # noqa: F401
    return [str(warning.message) for warning in caught if FLAG in str(warning.message)]


def test_a_later_release_points_to_its_own_setting(forks):
    (message,) = forks(NEW, True, warnings_on_import, flags={FLAG: "2"})
    assert "steps_per_generation" in message
    assert forks(OLDEST, True, warnings_on_import, flags={FLAG: "2"}) == []
