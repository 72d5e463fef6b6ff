"""Ranks that share out their rows, against stock TRL under the same engine."""

import contextlib
import dataclasses
import functools
import sys
import time
from unittest import mock

import pytest
import torch

from tests.distributed import engines, scenarios
from tests.distributed.engines import ENGINES
from tests.distributed.launch import Job, RankError, launch
from tests.features.test_merging import ADAPTIVE, LOSSES, RunsOutOfMemory
from tests.features.test_training import ADAMW
from tests.parity.scenarios import NON_REENTRANT
from tests.support import training
from tests.support.comparing import assert_same_logs, assert_same_update
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario
from tests.support.worker import TRUSTED
from tests.trust import test_own_losses as own_losses

TRAINING, SCORING = "training", "old policy or reference"
_MERGED = {"PATCHER_MAX_TOKENS": "1000"}


@dataclasses.dataclass
class Balanced:
    run: training.Run
    moved: set
    """The kinds of pass whose rows left home."""
    exchanges: list
    """The all-to-alls of each."""


def as_a_large_model(scenario, engine, train=engines.train):
    """A tiny one's calls cost so little that no row would be worth moving."""
    moved, exchanges = set(), []
    with contextlib.ExitStack() as undo:
        if "replacements._trl" in sys.modules:
            from replacements._balancing.hosting import Hosted

            make, exchange = Hosted.__init__, torch.distributed.all_to_all_single

            def noting(hosted, deal, *others):
                moved.add(TRAINING if any(deal.gradients) else SCORING)
                exchanges.append(0)
                make(hosted, deal, *others)

            def counting(*args):
                exchanges[-1] += 1
                exchange(*args)

            undo.enter_context(mock.patch("replacements._model.costs._CPU_WORK", 1e4))
            undo.enter_context(mock.patch.object(Hosted, "__init__", noting))
            undo.enter_context(mock.patch.object(torch.distributed, "all_to_all_single", counting))
        return Balanced(train(scenario, engine), moved, exchanges)


def on_pictures(arguments, engine):
    with mock.patch.object(Scenario, "spread", 1), mock.patch.object(training.Replay, "completions", _by_rank):
        return as_a_large_model(arguments, engine, engines.train_on_pictures)


def _by_rank(replay, prompts):
    length = 3 if replay.trainer.accelerator.process_index else 60
    return [[3 + (row * at) % 50 for at in range(length + row)] + [training.EOS] for row in range(len(prompts))]


def job(config=None, flags=None, model=None, **others):
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2} | (config or {})
    others = {"spread": 1, "prompts": 16, "completion_lengths": (6, 12), "rewards": "distinct"} | others
    return Job(
        Scenario(config, model={"num_hidden_layers": 1} | (model or {}), **others), flags or {}, {}, as_a_large_model
    )


def set_on_the_second_rank(name, value, trainer):
    if trainer.accelerator.process_index:
        setattr(trainer, name, value)


def score_in_a_reward_of_the_first_rank(trainer):
    reward = trainer.reward_funcs[0]

    def scoring(**given):
        if trainer.accelerator.process_index == 0:
            ids = torch.arange(3, 15).view(2, 6)
            with torch.no_grad():
                trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), 3)
        return reward(**given)

    trainer.reward_funcs[0] = scoring


def wrap_the_first_ranks_scoring(trainer):
    if trainer.accelerator.process_index == 0:
        score = trainer._get_per_token_logps_and_entropies
        trainer._get_per_token_logps_and_entropies = lambda *args, **kwargs: score(*args, **kwargs)


def wrap_it_only_while_generating(trainer):
    generate = trainer._generate_and_score_completions

    def profiled(inputs):
        wrap_the_first_ranks_scoring(trainer)
        batch = generate(inputs)
        vars(trainer).pop("_get_per_token_logps_and_entropies", None)
        return batch

    trainer._generate_and_score_completions = profiled


def clip_each_ranks_gradient(trainer):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from transformers import TrainerCallback

    def clipping(group, bucket):
        bucket.buffer().clamp_(-0.01, 0.01)
        return allreduce_hook(group, bucket)

    class Register(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.model_wrapped.register_comm_hook(None, clipping)

    trainer.add_callback(Register())


def another_reference_on_the_second_rank(trainer):
    trainer.ref_model.lm_head.weight.data *= 1 + trainer.accelerator.process_index / 4


def widths_that_differ(trainer):
    """The first rank has the long completions, and the second the long prompts. Only both together reach the limit."""

    def change(batch, rank, step):
        for name in ("ids", "mask"):
            prompt, completion = batch[f"prompt_{name}"], batch[f"completion_{name}"]
            batch[f"prompt_{name}"] = prompt if rank else prompt[:, -2:]
            batch[f"completion_{name}"] = completion[:, :2] if rank else completion

    scenarios._change_batches(trainer, change)


def a_loss_that_is_not_finite(trainer):
    """On the second rank. transformers leaves such a micro-step out of the logged loss."""

    def change(batch, rank, step):
        if rank == 1:
            batch["advantages"][0] = torch.inf

    scenarios._change_batches(trainer, change)


_KL, _ONE_ROW = {"beta": 0.1}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
_LORA, _BOTH = {"target_modules": ["q_proj", "v_proj", "down_proj"]}, {TRAINING, SCORING}
_IDLE = {"prompts": 24, "customise": scenarios.idle_in_turn}
# Each with the passes that have to move.
ON_EVERY_ENGINE = {
    "a rank with nothing to train": (job(ADAMW | {"max_steps": 3}, _MERGED, **_IDLE), {TRAINING}),
    "a group over two ranks, and an epoch's end": (
        job(
            {"num_generations": 8, "steps_per_generation": 6, "gradient_accumulation_steps": 4},
            prompts=6,
            lora=_LORA,
            rewards="mixed",
        ),
        {TRAINING},
    ),
}
_REFERENCE = {"a KL penalty": (job(_KL | NON_REENTRANT | {"max_steps": 1}, model=scenarios.TIED), _BOTH)}
# These have an old policy, and a KL penalty with LoRA.
BY_LOSS = {
    loss: (job({"loss_type": loss, "max_steps": 1, "num_iterations": 2, "beta": 0.1}, lora=_LORA), _BOTH)
    for loss in LOSSES
}
_CONVOLUTION = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
ON_TWO_RANKS = {
    "ddp": {
        "vLLM": (job(source="vllm"), {TRAINING}),
        "sampling masks": (
            job({"num_iterations": 2, "vllm_importance_sampling_correction": False}, source="vllm with sampling masks"),
            _BOTH,
        ),
        "tools": (job({"importance_sampling_level": "sequence"}, source="tools", rewards="mixed"), {TRAINING}),
        "an adaptive entropy bonus": (job(ADAPTIVE | {"gradient_accumulation_steps": 4}), {TRAINING}),
        "one row at a time": (job(_ONE_ROW | ADAPTIVE, {"PATCHER_DISABLE": "merging,batching"}), {TRAINING}),
        "one micro-batch": (job({"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}), {TRAINING}),
        "padded rows": (job(_KL, {"PATCHER_DISABLE": "packing"}, lora=_LORA), _BOTH),
        "a hybrid": (job(_KL, family="lfm2", model=_CONVOLUTION), _BOTH),
        "a router's loss": (job(_ONE_ROW, family="mixtral"), {TRAINING}),
        "truncated rows": (
            job(_KL | {"mask_truncated_completions": True}, customise=scenarios.first_rank_truncates),
            _BOTH,
        ),
        "RLOO": (job(_KL, trainer="trl.RLOO"), _BOTH),
        "a reward that scores on one rank": (job(_KL, customise=score_in_a_reward_of_the_first_rank), _BOTH),
    },
    "zero2": {
        "one micro-batch": (job({"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}), {TRAINING})
    },
    "fsdp2": {
        "a router's loss": (
            job({"num_generations": 2, "gradient_accumulation_steps": 4}, family="mixtral", spread=1.5),
            {TRAINING},
        )
    },
    "zero3": {},
}
_PICTURES = scenarios.PICTURES["a tower that trains"] | {"max_steps": 1, "num_iterations": 2, "tied": [1]}
for _engine in ("ddp", "zero3"):
    ON_TWO_RANKS[_engine]["pictures"] = Job(_PICTURES, function=on_pictures), _BOTH

_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 36}
_WIDTHS = {"prompt_lengths": (20, 20), "completion_lengths": (25, 30), "spread": 0, "customise": widths_that_differ}
_OWN_LOSS = own_losses.own(own_losses.reinforce).subclass
# Each with the reason, and the passes that still move.
STEPS_ASIDE = {
    "a quantile": (job({"top_entropy_quantile": 0.5} | _KL), "the entropy quantile is taken across ranks", {SCORING}),
    "a loss of one's own": (job(_KL, TRUSTED, subclass=_OWN_LOSS), "which runs on its own rank", {SCORING}),
    "a hook on one rank": (job(_KL, customise=scenarios.first_rank_hooks_a_layer), "has the hook", set()),
    "scoring wrapped on one rank": (job(_KL, TRUSTED, customise=wrap_the_first_ranks_scoring), "(on rank 0)", set()),
    "wrapped while generating": (job(_KL, customise=wrap_it_only_while_generating), "(on rank 0)", {TRAINING}),
    "a communication hook": (job(_KL, customise=clip_each_ranks_gradient), "communication hook", {SCORING}),
    "two references": (job(_KL, customise=another_reference_on_the_second_rank), "reference model differs", {TRAINING}),
    "another setting on one rank": (
        job(customise=functools.partial(set_on_the_second_rank, "epsilon_high", 0.0)),
        "the trainer's epsilon_high differs between ranks 0 and 1",
        set(),
    ),
    "a field on one rank": (
        job({"max_steps": 1}, customise=scenarios.second_rank_has_sampling_masks),
        "the batch's sampling_mask differs between ranks 0 and 1",
        set(),
    ),
    "rotary frequencies": (job(model=_ROPE, **_WIDTHS), "rotary frequencies follow the batch's longest row", set()),
    "no memory to spend": (job(flags={"PATCHER_MAX_MEMORY_MB": "0"}), "PATCHER_MAX_MEMORY_MB=0", set()),
    "switched off": (job(flags={"PATCHER_DISABLE": "balancing"}), "switched off", set()),
}
_EVEN = job(_KL, spread=0, prompt_lengths=(5, 5), completion_lengths=(11, 12))
_NOT_FINITE = job({"max_steps": 1}, customise=a_loss_that_is_not_finite)
SET_UPS = [(engine, ranks) for ranks in (2, 4) for engine in ENGINES]


def _cases(engine, ranks):
    """Each set-up has one loss type in turn, and DDP on two ranks has them all."""
    losses = LOSSES if (engine, ranks) == ("ddp", 2) else [LOSSES[SET_UPS.index((engine, ranks))]]
    return (
        ON_EVERY_ENGINE
        | {name: BY_LOSS[name] for name in losses}
        | (_REFERENCE | ON_TWO_RANKS[engine] if ranks == 2 else {})
    )


@functools.cache
def _launched(engine, ranks, release=NEW):
    jobs = {name: each for name, (each, _) in _cases(engine, ranks).items()}
    if release == OLD:
        jobs = {name: jobs[name] for name in ("a KL penalty", "bnpo", "vLLM")}
    elif (engine, ranks) == ("ddp", 2):
        jobs |= {name: each for name, (each, *_) in STEPS_ASIDE.items()} | {"even": _EVEN, "not finite": _NOT_FINITE}
    return [launch(engine, jobs, patched=patched, ranks=ranks, release=release) for patched in (True, False)]


def same_as_stock(name, engine="ddp", ranks=2, release=NEW):
    """Each rank's patched and stock results, once they have proved alike."""
    pairs = list(zip(*(each[name] for each in _launched(engine, ranks, release)), strict=True))
    for patched, stock in pairs:
        assert_same_update(patched.run, stock.run)
        assert_same_logs(patched.run, stock.run)
        assert patched.run.samples == stock.run.samples
        assert all(torch.equal(it, pairs[0][0].run.update[key]) for key, it in patched.run.update.items())
        assert any(change.any() for change in stock.run.update.values())
    return pairs


@pytest.mark.parametrize(("engine", "ranks", "name"), [(*each, name) for each in SET_UPS for name in _cases(*each)])
def test_rows_move_and_the_run_is_stocks(engine, ranks, name):
    for patched, _ in same_as_stock(name, engine, ranks):
        assert patched.moved >= _cases(engine, ranks)[name][1]
        assert (patched.run.stock_scoring_calls, patched.run.warnings) == (0, [])
        assert patched.run.status.features["balancing"].saved.startswith("an estimated")
        assert max(patched.exchanges) <= 20


@pytest.mark.parametrize("name", ["a KL penalty", "bnpo", "vLLM"])
def test_on_trl_0_24(name):
    for patched, _ in same_as_stock(name, release=OLD):
        assert TRAINING in patched.moved


@pytest.mark.parametrize("name", STEPS_ASIDE)
def test_all_ranks_step_aside_and_say_why(name):
    _, reason, still_moved = STEPS_ASIDE[name]
    for patched, _ in same_as_stock(name):
        assert patched.moved == still_moved
        assert reason in patched.run.status.features["balancing"].reason


def test_even_ranks_keep_their_rows():
    for patched, _ in same_as_stock("even"):
        feature = patched.run.status.features["balancing"]
        assert (patched.moved, feature.active, feature.saved) == (set(), True, "nothing")


def test_a_loss_that_is_not_finite_is_logged_as_on_stock():
    for patched, stock in zip(*(each["not finite"] for each in _launched("ddp", 2)), strict=True):
        assert patched.moved
        assert patched.run.logs[0]["loss"] == pytest.approx(stock.run.logs[0]["loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["a rank with nothing to train", "switched off"])
def test_every_rank_reports_the_savings_of_all(name):
    ours, stocks = ([each.run for each in side] for side in zip(*same_as_stock(name), strict=True))
    for run in ours:
        steps = run.logs[:-1]
        assert steps == [
            log | {key: it for key, it in other.items() if "patcher/" in key}
            for log, other in zip(steps, ours[0].logs, strict=False)
        ]
        saved = sum(int(run.status.features[it].saved.split()[0].replace(",", "")) for it in ("packing", "sharing"))
        assert saved == sum(each.tokens for each in stocks) - sum(each.tokens for each in ours)
        assert "the busiest of 2 ranks had 1." in run.status.features["balancing"].reason


def test_the_imbalance_is_the_busiest_ranks_work_over_the_mean():
    for name in ("dapo", "a field on one rank"):
        runs = [patched.run for patched, _ in same_as_stock(name)]
        works = [run.tokens + 2 * run.tokens_with_gradient for run in runs]
        assert runs[0].logs[0]["patcher/imbalance"] == pytest.approx(2 * max(works) / sum(works))


def first_and_resumed(folder, scenario, engine):
    """The second starts from the checkpoint of the first step."""
    first = as_a_large_model(scenario, engine, lambda *_: training.train(scenario, folder))
    return first, as_a_large_model(
        scenario, engine, lambda *_: training.train(scenario, folder, f"{folder}/checkpoint-1")
    )


def test_a_resumed_run_is_stocks(tmp_path):
    scenario = job({"save_strategy": "steps", "save_steps": 1, "max_steps": 4}, spread=1.5, seed=1).scenario

    def runs(patched):
        function = functools.partial(first_and_resumed, str(tmp_path / str(patched)))
        return [
            run
            for rank in launch("ddp", {"job": Job(scenario, function=function)}, patched=patched)["job"]
            for run in rank
        ]

    for patched, stock in zip(runs(True), runs(False), strict=True):
        assert patched.moved == {TRAINING}
        assert_same_update(patched.run, stock.run)
        assert_same_logs(patched.run, stock.run)


def fail_on_the_second_rank(trainer):
    if trainer.accelerator.process_index:
        RunsOutOfMemory("forward", above=0, error=ValueError("a fault in the model"))(trainer)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_exception_on_one_rank_ends_the_others(engine):
    failing, start = job(flags=TRUSTED, customise=fail_on_the_second_rank), time.monotonic()
    with pytest.raises(RankError) as raised:
        launch(engine, {"job": failing}, patched=True)["job"]
    waiting, failed = raised.value.errors
    assert "_step/balancing.py" in failed
    assert failed.endswith("ValueError: a fault in the model\n")
    assert "Connection" in waiting, f"after {time.monotonic() - start:.0f} s"


def test_ranks_that_run_out_of_memory_are_told_the_flag():
    failing = job(flags=TRUSTED, customise=RunsOutOfMemory("forward", above=0))
    with pytest.raises(RankError, match=r"had balanced the ranks' rows\. Set PATCHER_MAX_MEMORY_MB lower"):
        launch("ddp", {"job": failing}, patched=True)["job"]
