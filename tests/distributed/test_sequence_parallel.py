"""`PATCHER_SEQUENCE_PARALLEL` makes the update that stock TRL makes on the same ranks."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from tests.distributed import engines, scenarios
from tests.distributed.launch import Job, launch
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support import batches
from tests.support.comparing import (
    SAVINGS,
    active_features,
    assert_our_scorer_ran,
    assert_same_logs,
    assert_same_update,
    relative_error,
)
from tests.support.stacks import NEW, OLD
from tests.support.training import Scenario, scored_alone

_TWO = {"PATCHER_SEQUENCE_PARALLEL": "2"}
_NO_SHARING = {"PATCHER_DISABLE": "sharing,merging"}
_ALONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
_NO_GRADIENT_PASSES = {"beta": 0.1, "num_iterations": 2, "epsilon": 0.05, "per_device_eval_batch_size": 4}
_BONUS = {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2}

SCENARIOS = {
    "shared prompts and skipped rows": Scenario(),
    "batch 1, checkpoints": Scenario(_ALONE | NON_REENTRANT, lora={}),
    "reentrant checkpoints, tied embeddings": Scenario(REENTRANT, model={"tie_word_embeddings": True}),
    "old policy, reference and evaluation": Scenario(_NO_GRADIENT_PASSES, evaluate=True),
    "a slice without completion tokens": Scenario(_ALONE, prompt_lengths=(9, 12), completion_lengths=(1, 4)),
    "fewer tokens than ranks": Scenario(_ALONE, prompt_lengths=(1, 1), completion_lengths=(1, 1), rewards="distinct"),
    "one key head": Scenario(model={"num_key_value_heads": 1}),
    "three key heads, eager": Scenario(
        model={"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "attention": "eager"}
    ),
    "sinks, windows and a router loss": Scenario({"router_aux_loss_coef": 0.5}, "gpt_oss"),
    "a loss over the micro-batch": Scenario({"loss_type": "bnpo", "importance_sampling_level": "sequence"}),
    "adaptive entropy": Scenario(_BONUS),
    "tool masks": Scenario(source="tools"),
    "nothing to score": scenarios.SCENARIOS["nothing to score"],
}
_CORE = ["shared prompts and skipped rows", "batch 1, checkpoints", "old policy, reference and evaluation"]
_EDGES = ["a slice without completion tokens", "reentrant checkpoints, tied embeddings", "nothing to score"]
LAUNCHES = {
    ("ddp", 2, NEW): list(SCENARIOS),
    ("fsdp2", 2, NEW): [*_CORE, *_EDGES],
    ("ddp", 4, NEW): _CORE[:1],
    ("fsdp2", 4, NEW): _CORE,
    ("ddp", 2, OLD): _CORE[:1],
}


def train_noting_slices(scenario, engine):
    """The run, and for each slice that attention saw in training: (its length, the row's length)."""
    from replacements._distributed.ulysses import Split
    from replacements._scoring import execute

    slices, to_heads = [], Split.to_heads

    def noting(split, query, key, value):
        if torch.is_grad_enabled():
            slices.append((len(query), split.total))
        return to_heads(split, query, key, value)

    def only_split(request, *args, run=execute._run):
        assert request.group is not None, "every pass must be split"
        return run(request, *args)

    unsplit = mock.patch.object(execute, "_run", only_split)
    with mock.patch.object(Split, "to_heads", noting), unsplit:
        return engines.train(scenario, engine), slices


@functools.cache
def both(engine, ranks, release):
    chosen = {name: SCENARIOS[name] for name in LAUNCHES[engine, ranks, release]}
    split = {name: Job(scenario, _TWO, function=train_noting_slices) for name, scenario in chosen.items()}
    stock = {name: Job(scenario) for name, scenario in chosen.items()}
    return [launch(engine, jobs, patched=jobs is split, ranks=ranks, release=release) for jobs in (split, stock)]


@pytest.mark.parametrize(
    ("engine", "ranks", "version", "name"), [(*key, name) for key, names in LAUNCHES.items() for name in names]
)
def test_the_same_update_as_stock(engine, ranks, version, name):
    split, stock = (results[name] for results in both(engine, ranks, version))
    for (ours, slices), theirs in zip(split, stock, strict=True):
        assert_our_scorer_ran(ours, theirs)
        assert "split over 2 ranks" in ours.status.features["packing"].reason
        assert slices
        assert all(length == (total + 1) // 2 for length, total in slices)
        assert_same_update(ours, theirs)
        assert all(torch.equal(change, split[0][0].update[key]) for key, change in ours.update.items())
        assert_same_logs(ours, theirs)


def test_the_other_features_stay_on():
    (first, _), _ = both("ddp", 2, NEW)[0]["shared prompts and skipped rows"]
    assert {"packing", "sharing", "skipping", "batching"} <= active_features(first)
    assert first.tokens_with_gradient < first.tokens


def _rows(prompt, completion):
    return [(list(range(5, 5 + prompt)), list(range(40, 40 + completion)))]


# A row runs all its tokens but the last, and the cut is at the middle.
CUTS = {
    "inside the prompt": _rows(9, 2),
    "inside the completion": _rows(2, 9),
    "before the prompt's last token": _rows(6, 5),
    "after the prompt's last token": _rows(5, 6),
    "an odd length": _rows(4, 8),
    "between rows": [*_rows(3, 3), ([9, 8, 7], [6, 5, 4])],
    "padded rows with a shared prompt": batches.ROWS[:4],
}


def errors_of_each_cut(scenario, engine):
    """Against each row scored alone. The gradient is summed over the ranks, as the slices' must be."""
    from replacements._trl.state import state_of

    trainer = engines.build_trainer(scenario, engine)
    model, errors = trainer.model.train(), {}

    def gradient(logprobs):
        upstream = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0))
        parts = torch.autograd.grad(logprobs, list(model.parameters()), upstream)
        return torch.cat([part.flatten() for part in parts])

    merger = mock.Mock(passes=mock.MagicMock(chunk=None, replayed=None), inspected={})
    state_of(trainer).step = mock.Mock(merger=merger)  # The whole group holds the same rows.
    for name, rows in CUTS.items():
        ours = trainer._get_per_token_logps_and_entropies(model, *batches.padded(rows))[0]
        truth = torch.nn.utils.rnn.pad_sequence([scored_alone(model, *row)[0].float() for row in rows], True)
        own_part = gradient(ours)
        total = own_part.clone()
        torch.distributed.all_reduce(total)
        assert not torch.allclose(own_part, total)
        errors[name] = max(relative_error(ours, truth), relative_error(total, gradient(truth)))
    return errors


def refusal(scenario, engine):
    import patcher

    trainer = engines.build_trainer(scenario, engine)
    trainer.model.generate = mock.Mock(side_effect=AssertionError("the refusal must come before any generation"))
    with pytest.raises(patcher.FallbackError) as raised:
        trainer.train()
    return str(raised.value)


def with_its_own_loss(base):
    class Doubling(base):
        def _compute_loss(self, model, inputs):
            return 2 * super()._compute_loss(model, inputs)

    return Doubling


def second_rank_clamps_gradients(trainer):
    if trainer.accelerator.process_index == 1:
        next(trainer.model.parameters()).register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))


_THREE_HEADS = {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 3}
_DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
REFUSED = {
    "ranks": (Scenario(), "4", "ranks, 2, and of attention heads, 4. Values that do: 1, 2"),
    "heads": (Scenario(model=_THREE_HEADS), "2", "attention heads, 3. Values that do: 1"),
    "quantile": (Scenario({"top_entropy_quantile": 0.5}), "2", "the entropy quantile is taken across ranks"),
    "subclass": (Scenario(subclass=with_its_own_loss), "2", "Doubling has its own _compute_loss"),
    "gradient hooks": (Scenario(customise=second_rank_clamps_gradients), "2", "each backward pass (on rank 1)"),
    "forward hooks": (Scenario(customise=scenarios.first_rank_hooks_a_layer), "2", "TRUST_HOOKS=1 (on rank 0)"),
    "rotary": (Scenario(model=_DYNAMIC), "2", "rotary frequencies"),
    "alibi": (Scenario(family="bloom"), "2", "position ids"),
    "convolution": (Scenario(family="lfm2", model=_CONVOLUTION), "2", "the model"),
}


def error_of_a_callback_on_the_first_rank(scenario, engine):
    from transformers import TrainerCallback

    trainer, errors = engines.build_trainer(scenario, engine), []
    (row,) = CUTS["an odd length"]

    class Score(TrainerCallback):
        @torch.no_grad()
        def on_step_end(self, args, state, control, model, **others):
            if state.is_world_process_zero:
                ours = trainer._get_per_token_logps_and_entropies(model, *batches.padded([row]))[0]
                errors.append(relative_error(ours[0], scored_alone(model, *row)[0]))

    trainer.add_callback(Score())
    trainer.train()
    return errors


def seconds_that_the_group_waits(scenario, engine):
    from replacements._distributed import ulysses

    ulysses._groups.clear()
    engines.build_trainer(scenario, engine).train()
    made = ulysses._groups[torch.distributed.group.WORLD][2]
    return made._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@pytest.fixture(scope="module")
def checks():
    jobs = {
        name: Job(scenario, {"PATCHER_SEQUENCE_PARALLEL": size}, function=refusal)
        for name, (scenario, size, _) in REFUSED.items()
    }
    one_step = Scenario({"max_steps": 1, "ddp_timeout": 4321}, model={"num_hidden_layers": 1})
    old_policy = dataclasses.replace(one_step, config={"max_steps": 1, "steps_per_generation": 4})
    jobs |= {
        "cuts": Job(Scenario(), _TWO, function=errors_of_each_cut),
        "callback": Job(one_step, _TWO, function=error_of_a_callback_on_the_first_rank),
        "timeout": Job(one_step, _TWO, function=seconds_that_the_group_waits),
        "split": Job(old_policy, _TWO | _NO_SHARING),
        "whole": Job(old_policy, _NO_SHARING),
    }
    return launch("ddp", jobs, patched=True)


def test_a_callback_may_score_on_one_rank(checks):
    (error,), none = checks["callback"]
    assert error < 2e-5
    assert none == []


def test_a_group_waits_as_long_as_the_config_says(checks):
    assert checks["timeout"] == [4321, 4321]


def test_the_savings_count_each_batch_once(checks):
    rows, _, tokens = sorted(SAVINGS)
    split, whole = ([run.logs[0] for run in checks[name]] for name in ("split", "whole"))
    assert split[0][rows] == whole[0][rows] == whole[1][rows] == split[1][rows] > 0
    # Filler and stand-ins add a token or two to each model call.
    assert all(0 <= theirs[tokens] - ours[tokens] < 0.03 for ours, theirs in zip(split, whole, strict=True))


@pytest.mark.parametrize("name", CUTS)
def test_a_cut_anywhere(checks, name):
    assert all(errors[name] < 2e-5 for errors in checks["cuts"])


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_start_up_on_every_rank(checks, name):
    _, size, reason = REFUSED[name]
    first, second = checks[name]
    assert first == second
    assert first.startswith(f"PATCHER_SEQUENCE_PARALLEL={size} is set, and cannot be honoured: ")
    assert reason in first


def test_deepspeed_is_refused():
    messages = launch("zero2", {"zero": Job(Scenario(), _TWO, function=refusal)}, patched=True)["zero"]
    assert all("Use DDP or FSDP2" in message for message in messages)
