"""The ladder in whole training runs, against stock TRL."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint

from tests.features.test_merging import estimated_and_true_bytes, peak_bytes, train_with_free_memory
from tests.features.test_routes import on
from tests.features.test_training import ADAMW, FEATURES, ONE_AT_A_TIME, assert_parity
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.parity.test_half_precision import rounded_to
from tests.support import training
from tests.support.comparing import assert_same_logs, assert_same_update, relative_error
from tests.support.rungs import RUNGS, TILE, assert_on_rung, flops_on_rung, on_rung, small_tiles, train_on_rung
from tests.support.stacks import NEW
from tests.support.training import is_training
from tests.support.worker import WorkerError

Scenario = functools.partial(training.Scenario, keeps_layers=True)
_ONE_STEP = {"max_steps": 1}


@pytest.fixture(scope="module")
def stock_run(workers):
    """`stock_run(release, scenario)`, once for all rungs."""
    runs = {}

    def run(release, scenario):
        if (key := (release, repr(scenario))) not in runs:
            runs[key] = workers(release, False)(training.train, scenario)
        return runs[key]

    return run


def reason(run):
    return run.status.features["activations"].reason


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize(
    "scenario",
    [Scenario(NON_REENTRANT), Scenario(REENTRANT | {"num_iterations": 2}, lora={})],
    ids=["all weights", "reentrant, lora"],
)
def test_the_update_is_stocks_on_every_rung(workers, stock_run, release, scenario, rung):
    patched = workers(release, True)(train_on_rung, rung, scenario)
    assert_parity(patched, stock_run(release, scenario))
    assert_on_rung(patched, rung)


@pytest.mark.parametrize("rung", ["some kept", "tiled"])
@pytest.mark.parametrize("family", ["lfm2", "gemma4_text", "deepseek_v32"])
def test_other_routes(workers, stock_run, family, rung):
    checkpoints = NON_REENTRANT if family == "gemma4_text" else REENTRANT
    scenario = on(family, checkpoints | _ONE_STEP | {"router_aux_loss_coef": 0.0})
    patched = workers(NEW, True)(train_on_rung, rung, scenario)
    assert_parity(patched, stock_run(NEW, scenario))
    assert_on_rung(patched, rung)


@pytest.mark.parametrize("checkpoints", [REENTRANT, NON_REENTRANT], ids=["reentrant", "non-reentrant"])
def test_a_routers_loss_trains_as_under_stocks_checkpoints(train_both, checkpoints):
    patched, stock = train_both(NEW, Scenario(checkpoints | _ONE_STEP | {"router_aux_loss_coef": 1.0}, "mixtral"))
    assert_same_update(patched, stock)
    assert_on_rung(patched, "recomputed" if checkpoints is REENTRANT else "all kept")


@pytest.mark.parametrize("checkpoints", [REENTRANT, NON_REENTRANT], ids=["reentrant", "non-reentrant"])
def test_a_higher_rung_does_less_arithmetic(workers, checkpoints):
    scenario = Scenario(checkpoints | _ONE_STEP | {"use_cpu": True}, rewards="distinct")
    names = ["all kept", "some kept", "attention", "recomputed"]
    flops = [workers(NEW, True)(flops_on_rung, each, scenario) for each in names]
    assert flops == sorted(set(flops))


def warm_peak(rung, scenario):
    trainer = training.build_trainer(scenario)
    with on_rung(rung):
        trainer.train()
        return peak_bytes(trainer.train)


def test_a_lower_rung_takes_less_memory(workers):
    sizes, rows = {"num_hidden_layers": 4, "intermediate_size": 512}, {"completion_lengths": (60, 60)}
    config = NON_REENTRANT | _ONE_STEP | {"use_cpu": True, "max_completion_length": 60}
    scenario = Scenario(config, model=sizes, lora={}, rewards="distinct", **rows)
    kept, some, recomputed, tiled = (
        workers(NEW, True)(warm_peak, each, scenario) for each in ("all kept", "some kept", "recomputed", "tiled")
    )
    assert kept > some > recomputed > 1.5 * tiled


def offloaded_shapes(scenario):
    shapes, own = [], torch.autograd.graph.save_on_cpu

    def noting(*args):
        hooks = own(*args)
        hooks.pack_hook = lambda tensor, pack=hooks.pack_hook: shapes.append(tuple(tensor.shape)) or pack(tensor)
        return hooks

    with mock.patch.object(torch.autograd.graph, "save_on_cpu", noting):
        return train_on_rung("offloaded", scenario), shapes


@pytest.mark.parametrize("checkpoints", [REENTRANT, NON_REENTRANT], ids=["reentrant", "non-reentrant"])
def test_offloading_moves_each_layers_input_and_nothing_else(workers, checkpoints):
    run, shapes = workers(NEW, True)(offloaded_shapes, Scenario(checkpoints | _ONE_STEP, rewards="distinct"))
    assert [each for each in shapes if each != (0,)] == [(1, run.calls[0], 32)] * 2


@pytest.mark.parametrize("rung", ["all kept", "attention", "tiled"])
def test_in_bfloat16_the_update_is_as_near_the_true_one_as_stocks(workers, stock_run, rung):
    same_weights = functools.partial(rounded_to, torch.bfloat16)
    config = NON_REENTRANT | _ONE_STEP | {"max_completion_length": 60}
    exact = Scenario(config, dtype="float64", completion_lengths=(30, 60), customise=same_weights)
    half = dataclasses.replace(exact, dtype="bfloat16")
    runs = workers(NEW, True)(train_on_rung, rung, half), stock_run(NEW, half)
    ours, theirs = (relative_error(each.gradients[0], stock_run(NEW, exact).gradients[0]) for each in runs)
    assert 0 < ours < 1.1 * theirs


def dropout_gradients(rung, scenario):
    return train_on_rung(rung, scenario).gradients[0]


def test_a_recomputation_has_its_forward_passs_dropout(workers):
    scenario = Scenario(NON_REENTRANT | _ONE_STEP, model={"attention_dropout": 0.2}, lora={"lora_dropout": 0.3})
    kept, attention = (workers(NEW, True)(dropout_gradients, each, scenario) for each in ("all kept", "attention"))
    assert relative_error(attention, kept) < 1e-5


def keep_products(*ignored, **also_ignored):
    def policy(context, operator, *args, **kwargs):
        choices = torch.utils.checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if operator is torch.ops.aten.mm.default else choices.PREFER_RECOMPUTE

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(policy)


def enable_before_each_call(options, trainer):
    """TRL forgets these options when it switches checkpointing on again, after generating."""
    from transformers import modeling_utils

    prepare = trainer._generate_and_score_completions
    modeling_utils.save_on_cpu = lambda **ignored: torch.autograd.graph.save_on_cpu()  # A CPU pins no memory.

    def enabling(inputs):
        batch = prepare(inputs)
        trainer.model.activation_checkpointing_enable(**options)
        return batch

    trainer._generate_and_score_completions = enabling


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("every_n_layers", {"every_n_layers": 2}),
        ("offload", {"offload": True}),
        ("context_fn", {"activation_checkpointing_kwargs": {"use_reentrant": False, "context_fn": keep_products}}),
    ],
)
def test_no_more_is_kept_than_an_option_of_the_users_allows(train_both, name, options):
    scenario = Scenario(NON_REENTRANT | _ONE_STEP, customise=functools.partial(enable_before_each_call, options))
    patched, stock = train_both(NEW, scenario)
    assert_parity(patched, stock)
    assert_on_rung(patched, "recomputed")
    assert f"{name} is set" in reason(patched)


@pytest.mark.parametrize(
    ("config", "flags", "why"),
    [({}, {}, "gradient checkpointing is off"), (REENTRANT, {"PATCHER_DISABLE": "activations"}, "switched off by")],
)
def test_the_status_says_why_it_is_off(workers, config, flags, why):
    feature = workers(NEW, True)(training.train, Scenario(config | _ONE_STEP), flags=flags).status.features[
        "activations"
    ]
    assert not feature.active
    assert why in feature.reason


_DEEP = Scenario(NON_REENTRANT | ONE_AT_A_TIME | _ONE_STEP, model={"num_hidden_layers": 8}, lora={}, rewards="distinct")


def train_with_small_tiles(scenario):
    with small_tiles():
        return training.train(scenario)


def test_the_flag_sets_how_much_is_merged_and_kept(workers, stock_run):
    least, some, most = (
        workers(NEW, True)(train_with_small_tiles, _DEEP, flags={"PATCHER_MAX_MEMORY_MB": each})
        for each in ("0", "0.8", "1000")
    )
    assert_parity(least, stock_run(NEW, _DEEP), on=FEATURES - {"merging"})
    assert least.status.features["merging"].reason == "PATCHER_MAX_MEMORY_MB=0 is set"
    assert least.status.features["activations"].saved.startswith("memory in ")
    assert len(least.calls) == 8
    assert len(some.calls) == len(most.calls) == 1  # Merging comes first.
    assert " of 8 layers" in reason(some)
    assert_on_rung(most, "all kept")


def with_its_own_loss(base):
    class Own(base):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return Own


def test_a_step_that_cannot_be_redone_stays_further_from_the_limit(workers):
    whole = dataclasses.replace(
        _DEEP, config=_DEEP.config | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    )
    redone, at_once = (
        workers(NEW, True)(train_with_free_memory, dataclasses.replace(whole, subclass=each), 5 * 10**6)
        for each in (None, with_its_own_loss)
    )
    assert_on_rung(redone, "all kept")
    assert " of 8 layers" in reason(at_once)


@dataclasses.dataclass
class ShortOfMemory:
    """The last layer's MLP fails if it is kept, and with `untiled` also if it gets more than a tile."""

    untiled: bool

    def __call__(self, trainer):
        def watch(module, arguments, output):
            is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
            is_forward = output.requires_grad and torch._C._current_graph_task_id() < 0
            is_too_much = not is_checkpointed or (self.untiled and output.size(1) > TILE)
            if is_training(trainer.model) and is_forward and is_too_much:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        trainer.model.get_decoder().layers[-1].mlp.up_proj.register_forward_hook(watch)


@pytest.mark.parametrize(("untiled", "rung"), [(False, "recomputed"), (True, "tiled")])
@pytest.mark.usefixtures("trusted")
def test_a_call_that_runs_out_of_memory_goes_down_the_ladder_and_nothing_is_lost(workers, untiled, rung):
    scenario = Scenario(NON_REENTRANT | {"gradient_accumulation_steps": 1, "max_steps": 3}, lora={}, rewards="distinct")
    failing = dataclasses.replace(scenario, customise=ShortOfMemory(untiled))
    patched, stock = workers(NEW, True)(train_with_small_tiles, failing), workers(NEW, False)(training.train, scenario)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    (warning,) = patched.warnings
    assert "PATCHER_MAX_MEMORY_MB" in warning
    assert ("tokens at a time" in reason(patched)) == untiled
    assert "keeps 1" not in reason(patched)


def test_long_rows_of_a_tiny_model_are_not_merged(workers):
    config = (
        ONE_AT_A_TIME | _ONE_STEP | {"gradient_accumulation_steps": 4, "max_completion_length": 2000, "use_cpu": True}
    )
    scenario = Scenario(
        config, model={"max_position_embeddings": 4096}, completion_lengths=(2000, 2000), rewards="distinct"
    )
    assert len(workers(NEW, True)(training.train, scenario).calls) == 4


def stepping_in_the_backward_pass(trainer):
    def step(parameter):
        parameter.data -= 0.03 * parameter.grad
        parameter.grad.zero_()

    ShortOfMemory(untiled=False)(trainer)
    for each in trainer.model.parameters():
        each.register_post_accumulate_grad_hook(step)


@pytest.mark.usefixtures("trusted")
def test_a_step_whose_gradients_are_used_as_they_come_is_not_redone(workers):
    scenario = Scenario(NON_REENTRANT | {"gradient_accumulation_steps": 1}, customise=stepping_in_the_backward_pass)
    with pytest.raises(WorkerError, match="had made a model call that kept its activations"):
        workers(NEW, True)(training.train, scenario)


@pytest.mark.parametrize(
    ("family", "words"), [("zamba2", "recomputes as TRL does"), ("gemma4_text", "keeps attention's")]
)
def test_layers_that_a_reentrant_checkpoint_has_to_keep_are_not_counted_as_kept(train_both, family, words):
    patched, stock = train_both(NEW, on(family, REENTRANT | _ONE_STEP, keeps_layers=True))
    assert_same_update(patched, stock)
    assert words in reason(patched)
    assert "layers" not in patched.status.features["activations"].saved


_WIDE = {"hidden_size": 256, "intermediate_size": 2048}


def test_tiles_are_left_out_where_the_weights_gradients_would_outweigh_them(workers):
    least = {"PATCHER_MAX_MEMORY_MB": "0"}
    full, lora = (
        workers(NEW, True)(
            train_with_small_tiles, Scenario(NON_REENTRANT | _ONE_STEP, model=_WIDE, lora=each), flags=least
        )
        for each in (None, {})
    )
    assert_on_rung(full, "recomputed")
    assert_on_rung(lora, "offloaded")


def train_with_small_tiles_and(free, scenario):
    with small_tiles():
        return train_with_free_memory(scenario, free)


def with_frozen_layers(model):
    model.model.layers.requires_grad_(False)
    return model


def test_an_optimizers_state_that_is_still_to_come_makes_no_call_slower_than_stocks(workers):
    """The gradients take 2 MB in bfloat16, and with Adam's state in float32 the budget leaves 12 MB for them."""
    scenario = Scenario(
        NON_REENTRANT | _ONE_STEP | ADAMW, model={"vocab_size": 16_000}, dtype="bfloat16", adapt=with_frozen_layers
    )
    runs = (workers(NEW, True)(train_with_small_tiles_and, megabytes * 2**20, scenario) for megabytes in (6, 2))
    assert [each.status.features["activations"].saved.split()[0] for each in runs] == ["nothing", "memory"]


def test_the_estimate_counts_attention_that_dropout_leaves_unfused(workers):
    config = NON_REENTRANT | {"use_cpu": True}
    scenario = Scenario(config, model={"num_hidden_layers": 6, "attention_dropout": 0.1})
    estimate, peak = workers(NEW, True)(estimated_and_true_bytes, scenario)
    assert peak < estimate < 4 * peak
