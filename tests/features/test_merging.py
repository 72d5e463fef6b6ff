"""Several micro-batches in one model call, against stock TRL."""

import dataclasses
import functools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.features.test_training import FEATURES, ONE_AT_A_TIME, assert_parity
from tests.parity.scenarios import NON_REENTRANT, REENTRANT, SCENARIOS
from tests.scoring.test_models import hook_the_head
from tests.support import training
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.training import Scenario, is_training
from tests.support.worker import NEW, WorkerError

CALLS = "patcher/model_calls"
ADAPTIVE = {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2}


def calls_logged(run):
    return [log[CALLS] for log in run.logs if "loss" in log]


@pytest.mark.parametrize("trainer", ["trl.GRPO", "trl.RLOO"])
def test_a_step_is_one_call_and_idle_rows_too_few_for_their_own_join_it(train_both, release, trainer):
    scenario = Scenario(ONE_AT_A_TIME | {"beta": 0.0, "max_steps": 3}, trainer=trainer, calls_are_free=False)
    patched, stock = train_both(release, scenario)
    assert_parity(patched, stock)
    passes = 2 if trainer == "trl.RLOO" else 1  # RLOO always scores the old policy.
    assert (len(patched.calls), len(stock.calls), calls_logged(patched)) == (3 * passes, 24 * passes, [passes] * 3)
    assert patched.tokens_with_gradient * passes == patched.tokens


def test_the_old_policy_and_reference_passes_follow_the_budget(train_both, release):
    config = ONE_AT_A_TIME | {"beta": 0.1, "num_iterations": 2}
    scenario = Scenario(config, lora={}, prompt_lengths=(9, 9), completion_lengths=(6, 6))
    counts = {}
    for limit in ("", "40", "1"):
        patched, stock = train_both(release, scenario, PATCHER_MAX_TOKENS=limit)
        assert_parity(patched, stock, on=FEATURES - {"skipping"})
        assert max(patched.calls) <= max(int(limit or 999), 14)
        assert sum(calls_logged(patched)) == len(patched.calls)
        counts[limit] = len(patched.calls)
    assert (counts[""], counts["40"], counts["1"]) == (4, 8, len(stock.calls))


@pytest.mark.slow
def test_trl_0_18_scores_its_reference_inside_the_loss_and_that_is_merged_too(forks):
    patched, stock = forks.both("0.18.2", training.train, Scenario(ONE_AT_A_TIME | {"beta": 0.1}, lora={}))
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert calls_logged(patched) == [2, 2]


@pytest.mark.parametrize("name", ["bnpo", "entropy quantile", "entropy bonus", "router loss"])
def test_a_loss_that_forbids_regrouping_is_still_merged(train_both, name):
    patched, stock = train_both(NEW, dataclasses.replace(SCENARIOS[NEW, name], calls_are_free=False))
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    assert ("batching" in active_features(patched), 2 * len(patched.calls)) == (False, len(stock.calls))


def test_rows_that_are_not_packed_are_merged_padded(train_both):
    patched, stock = train_both(NEW, Scenario(ONE_AT_A_TIME, "bloom", calls_are_free=False), PATCHER_DISABLE="packing")
    assert_parity(patched, stock, on=FEATURES - {"packing", "sharing"})
    assert calls_logged(patched) == [1, 1]


@pytest.mark.parametrize("off", ["", "sharing", "packing"])
def test_an_entropy_quantile_that_falls_on_a_groups_first_tokens_keeps_them_all(train_both, release, off):
    config = {"top_entropy_quantile": 0.5, "gradient_accumulation_steps": 1, "max_steps": 8, "learning_rate": 1e-3}
    scenario = Scenario(config, completion_lengths=(1, 1), rewards="distinct")
    patched, stock = train_both(release, scenario, PATCHER_DISABLE=off)
    assert_our_scorer_ran(patched, stock)
    assert_same_update(patched, stock)


def keep_dapo_finite(trainer):
    """TRL 0.24 divides by zero when every row is masked."""
    generate = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda batch: (
        (scored := generate(batch)) | {"num_items_in_batch": scored["num_items_in_batch"].clamp(min=1)}
    )


LOSSES = ["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
_OPTIONS = [{}, {"top_entropy_quantile": 0.5}, {"importance_sampling_level": "sequence"}]
_OPTIONS += [{"entropy_coef": 0.2}, ADAPTIVE, ADAPTIVE, {"off_policy_mask_threshold": 0.01}]


@st.composite
def scenarios(draw, loss, *, new):
    group, batch = draw(st.integers(2, 5)), draw(st.sampled_from([1, 1, 2, 3, 4]))
    per_generation = math.lcm(group, batch) // batch * draw(st.integers(1, 2))
    config = {
        "num_generations": group,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": draw(st.sampled_from([4, 7, 3, 2, 1, 5, 6])),
        "steps_per_generation": per_generation,
        "num_iterations": draw(st.integers(1, 2)),
        "loss_type": loss,
        "mask_truncated_completions": draw(st.booleans()),
        "beta": draw(st.sampled_from([0.0, 0.0, 0.1])),
        "max_grad_norm": 1.0,  # A huge step would magnify rounding in the next. The logged norm keeps the scale.
        "max_steps": 3,
    }
    return Scenario(
        config | draw(st.sampled_from([{}, REENTRANT])) | draw(st.sampled_from(_OPTIONS if new else _OPTIONS[:3])),
        prompts=per_generation * batch // group * draw(st.integers(1, 2)),  # So short that epochs end mid-step.
        prompt_lengths=draw(st.sampled_from([(1, 20), (1, 2)])),
        system_prompt=draw(st.sampled_from([0, 0, 70])),
        completion_lengths=draw(st.sampled_from([(1, 12), (1, 3)])),
        source=draw(st.sampled_from(["generate", "vllm", "tools" if new else "generate"])),
        calls_are_free=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
        customise=keep_dapo_finite,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("version", "loss"), [key for key in SCENARIOS if key[1] in LOSSES])
@settings(max_examples=7, phases=["generate"])
@given(data=st.data(), limit=st.one_of(st.integers(10, 120), st.sampled_from(["", 1])))
def test_any_schedule_under_any_budget(train_both, version, loss, data, limit):
    scenario = data.draw(scenarios(loss, new=version == NEW))
    patched, stock = train_both(version, scenario, PATCHER_MAX_TOKENS=str(limit))
    config = scenario.config
    off = {"skipping"} if config["beta"] or "entropy_coef" in config else set()
    mixes_rows = loss == "bnpo" or {"entropy_coef", "top_entropy_quantile"} & config.keys()
    off |= {"batching"} if mixes_rows and config["per_device_train_batch_size"] > 1 else set()
    assert_parity(patched, stock, on=FEATURES - off)
    one_micro_batch = config["per_device_train_batch_size"] * (scenario.system_prompt + 20 + 12)
    assert limit == "" or max(patched.calls, default=0) <= max(limit, one_micro_batch)


@dataclasses.dataclass
class RunsOutOfMemory:
    """The model fails, in its first layer, on any call of more tokens than `above` from the call `start` on."""

    where: str
    above: int = 30
    start: int = 0
    error: Exception = dataclasses.field(default_factory=lambda: torch.OutOfMemoryError("CUDA out of memory."))

    def __call__(self, trainer):
        calls = []

        def fail(*ignored):
            raise type(self.error)(*self.error.args)

        def watch(module, arguments, output):
            calls.extend([output.size(1)] * is_training(trainer.model))
            if is_training(trainer.model) and len(calls) > self.start and output.size(1) > self.above:
                if self.where == ("forward" if trainer.model.training and output.requires_grad else "no gradient"):
                    fail()
                if self.where == "backward" and output.requires_grad:
                    output.register_hook(fail)  # By then the later layers have their gradients.

        trainer.model.model.layers[0].mlp.register_forward_hook(watch)


_EVEN = {"prompt_lengths": (9, 9), "completion_lengths": (4, 8), "rewards": "distinct"}
OUT_OF_MEMORY = {
    "forward": (NON_REENTRANT, RunsOutOfMemory("forward"), ""),
    "backward": (ADAPTIVE, RunsOutOfMemory("backward"), ""),
    "backward, checkpoints": (NON_REENTRANT, RunsOutOfMemory("backward"), ""),
    "the old policy's pass": ({"num_iterations": 2}, RunsOutOfMemory("no gradient"), ""),
    "a later chunk": (ADAPTIVE, RunsOutOfMemory("backward", above=20, start=1), "40"),
    "a later generation batch": ({"steps_per_generation": 4}, RunsOutOfMemory("backward", above=20, start=1), ""),
    "a CPU's allocator": ({}, RunsOutOfMemory("forward", error=RuntimeError("can't allocate memory")), ""),
}


@pytest.mark.parametrize(("config", "fault", "limit"), OUT_OF_MEMORY.values(), ids=OUT_OF_MEMORY)
@pytest.mark.usefixtures("trusted")
def test_a_merged_call_that_runs_out_of_memory_is_redone_and_nothing_is_lost(train_both, config, fault, limit):
    scenario = Scenario(ONE_AT_A_TIME | config | {"max_steps": 3}, customise=fault, **_EVEN)
    patched, stock = train_both(NEW, scenario, PATCHER_MAX_TOKENS=limit)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    (warning,) = patched.warnings
    assert "ran out of memory" in warning
    assert "PATCHER_MAX_TOKENS" in warning
    assert max(patched.calls[-4:]) <= fault.above


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (RunsOutOfMemory("forward", above=2), "OutOfMemoryError: CUDA out of memory.\n$"),
        (RunsOutOfMemory("forward", error=RuntimeError("another fault")), "RuntimeError: another fault\n$"),
    ],
    ids=["one micro-batch is too much", "not about memory"],
)
@pytest.mark.usefixtures("trusted")
def test_an_error_that_merging_did_not_cause_is_raised_as_it_is(workers, fault, message):
    with pytest.raises(WorkerError, match=message):
        workers(NEW, True)(training.train, Scenario(ONE_AT_A_TIME, customise=fault, **_EVEN))


def train_with_free_memory(scenario, free):
    with mock.patch("replacements._step.budget.free_memory", return_value=free):
        return training.train(scenario)


def let_vllm_sleep(trainer):
    trainer.vllm_mode, trainer.args.use_vllm, trainer.args.vllm_enable_sleep_mode = "colocate", True, True
    trainer.args.vllm_gpu_memory_utilization = 0.3


@pytest.mark.usefixtures("trusted")
def test_the_budget_follows_free_memory_and_leaves_room_for_what_is_to_come(workers):
    def largest_call(free, config=None, **others):
        scenario = Scenario(ONE_AT_A_TIME | {"max_steps": 1} | (config or {}), **_EVEN, **others)
        return max(workers(NEW, True)(train_with_free_memory, scenario, free).calls)

    whole_step, one_row = largest_call(10**9), 9 + 7
    assert largest_call(2 * 10**5) <= one_row < largest_call(2 * 10**6) < largest_call(35 * 10**5) <= whole_step
    assert largest_call(35 * 10**5, customise=let_vllm_sleep) == largest_call(35 * 10**5)  # It has let go.
    assert largest_call(35 * 10**5, model={"vocab_size": 5000}) <= one_row  # Its gradients and optimizer state.
    assert largest_call(10**8, customise=hook_the_head) <= one_row < largest_call(10**8)  # A chunk of its logits.
    deep = {"num_hidden_layers": 8}
    assert largest_call(5 * 10**6, model=deep) < largest_call(5 * 10**6, REENTRANT, model=deep)


def estimated_and_true_bytes(scenario):
    from replacements._probes.inspector import Inspector
    from replacements._probes.memory import footprint_of
    from replacements._scoring.ladder import Rung
    from replacements._scoring.ladder import peak_bytes as estimated
    from tests.support.batches import padded

    trainer = training.build_trainer(scenario)
    model = trainer.model.train()
    if trainer.args.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = padded([([5 + row] * 50, [7] * 150) for row in range(8)])
    footprint = footprint_of(Inspector().for_scoring(model, model.device), model.device, 200)
    estimate = estimated(footprint, Rung(kept_layers=6 * scenario.keeps_layers), batch[0].numel())
    trainer._get_per_token_logps_and_entropies(model, *batch)  # The probes.
    return estimate, peak_bytes(lambda: trainer._get_per_token_logps_and_entropies(model, *batch)[0].sum().backward())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoints", "keeps"),
    [({}, False), (NON_REENTRANT, False), (NON_REENTRANT, True)],
    ids=["plain", "checkpoints", "kept"],
)
@pytest.mark.parametrize("kind", [{}, {"lora": {}}, {"family": "gemma2"}, {"family": "mixtral"}], ids=str)
def test_the_cost_of_a_token_is_above_the_true_peak_and_near_it(workers, kind, checkpoints, keeps):
    scenario = Scenario(checkpoints | {"use_cpu": True}, model={"num_hidden_layers": 6}, keeps_layers=keeps, **kind)
    estimate, peak = workers(NEW, True)(estimated_and_true_bytes, scenario)
    assert peak < estimate < 4 * peak


def end_an_epoch_as_a_step_begins(trainer):
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        done = False

        def on_step_begin(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 1 and not self.done
            self.done |= control.should_epoch_stop

    trainer.add_callback(Stop())


def anneal_with_each_generation(trainer):
    reward = trainer.reward_funcs[0]

    def annealing(**columns):
        trainer.beta *= 0.5
        return reward(**columns)

    trainer.reward_funcs = [annealing]


@pytest.mark.parametrize("customise", [end_an_epoch_as_a_step_begins, anneal_with_each_generation])
def test_no_micro_batch_waits_past_a_stop_or_a_generation(train_both, release, customise):
    config = ONE_AT_A_TIME | {"max_steps": 3, "steps_per_generation": 4, "beta": 0.5}
    patched, stock = train_both(release, Scenario(config, customise=customise))
    assert_parity(patched, stock, on=FEATURES - {"skipping"})


def clip_after_each_backward(trainer):
    backward = trainer.accelerator.backward

    @functools.wraps(backward)
    def clipping(*args, **kwargs):
        backward(*args, **kwargs)
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)

    trainer.accelerator.backward = clipping


def with_its_own_context(base):
    class Watching(base):
        def compute_loss_context_manager(self):
            self._metrics["train"]["micro_step"].append(self._step)
            return super().compute_loss_context_manager()

    return Watching


@pytest.mark.parametrize(
    "own", [{"customise": clip_after_each_backward}, {"subclass": with_its_own_context}], ids=["backward", "context"]
)
def test_code_that_runs_for_each_micro_step_still_does(train_both, release, own):
    assert_parity(*train_both(release, Scenario(ONE_AT_A_TIME, **own)), on=FEATURES - {"batching", "merging"})


def log_from_a_hook(trainer):
    trainer.model.model.norm.register_forward_hook(lambda *ignored: trainer._metrics["train"]["hooked"].append(1.0))


@pytest.mark.usefixtures("trusted")
def test_a_metric_from_a_hook_outlives_regrouping(train_both):
    patched, stock = train_both(NEW, Scenario(ONE_AT_A_TIME, customise=log_from_a_hook), PATCHER_MAX_TOKENS="30")
    assert stock.logs[1]["hooked"] == 1
    assert_parity(patched, stock)


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted((it.start_ns(), it.nbytes()) for it in profile.profiler.kineto_results.events() if it.nbytes())
    return torch.tensor([size for _, size in events]).cumsum(0).max().item()


def peak_over_weights(scenario):
    trainer = training.build_trainer(scenario)
    return peak_bytes(trainer.train) / sum(each.nbytes for each in trainer.model.parameters())


@pytest.mark.slow
def test_no_probe_keeps_autocasts_copy_of_every_weight(workers):
    config = ONE_AT_A_TIME | NON_REENTRANT | {"bf16": True, "use_cpu": True, "max_steps": 1}
    sizes = {"num_hidden_layers": 16, "hidden_size": 512, "intermediate_size": 1024}
    scenario = Scenario(config, model=sizes, lora={}, prompt_lengths=(2, 2), completion_lengths=(2, 3))
    assert workers(NEW, True)(peak_over_weights, scenario) < 0.25


def inspections_and_module_walks(scenario):
    from replacements._model.modules import Modules

    trainer = training.build_trainer(scenario)
    trainer.train()  # The probes.
    with mock.patch.object(Modules, "__init__", autospec=True, side_effect=Modules.__init__) as walks:
        trainer.train()
    return sum(call.kwargs.get("inside_layers", True) for call in walks.call_args_list)


def test_the_modules_are_walked_once_in_a_run_that_leaves_them_alone(workers):
    scenario = Scenario(ONE_AT_A_TIME | {"max_steps": 3})
    assert workers(NEW, True)(inspections_and_module_walks, scenario, flags={"PATCHER_MAX_TOKENS": "1"}) == 1


def train_through_flash(scenario):
    from tests.support.flash import flash_on_a_cpu

    with flash_on_a_cpu() as launches:
        return training.train(scenario), launches


@pytest.mark.parametrize("checkpoints", [{}, NON_REENTRANT], ids=["plain", "checkpoints"])
def test_with_the_flash_kernel_attention_is_one_launch_a_layer(workers, release, checkpoints):
    config = ONE_AT_A_TIME | checkpoints | {"max_steps": 1}
    scenario = Scenario(config, "mistral", {"sliding_window": 5}, rewards="distinct")
    patched, launches = workers(release, True)(train_through_flash, scenario)
    assert_parity(patched, workers(release, False)(training.train, scenario))
    (tokens,) = patched.calls
    assert launches.count(tokens) == 2 * (2 if checkpoints else 1)


def plans_of(scenario):
    from replacements._scoring import features

    with mock.patch.object(features, "make_plan", wraps=features.make_plan) as plans:
        training.train(scenario)
    return plans.call_count


@pytest.mark.parametrize("micro_steps", [1, 2])
def test_a_step_of_one_chunk_is_planned_once(workers, micro_steps):
    assert workers(NEW, True)(plans_of, Scenario({"gradient_accumulation_steps": micro_steps, "max_steps": 3})) == 3
