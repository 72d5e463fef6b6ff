"""Packing and sharing on many kinds of model: exact, or off with the reason."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scoring.test_models import errors_and_status
from tests.support.batches import ROWS, padded
from tests.support.cleanup import after_the_call
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_update
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW, OLD

_PROMPT = list(range(10, 70))
# Past every window below, and far past what the first-use probe reaches.
LONG_ROWS = [*ROWS, (_PROMPT, list(range(70, 110))), (_PROMPT, [5, 6, 7]), ([*_PROMPT[:30], 4], list(range(3, 90)))]


def stand_in_for_flash_attention(trainer):
    """Flash attention's calling convention, without the package: no mask for unpadded rows, the window by name."""
    from transformers import AttentionInterface

    def attend(module, query, key, value, mask, scaling=None, sliding_window=None, **ignored):
        distance = torch.arange(query.size(2)).unsqueeze(1) - torch.arange(key.size(2))
        distance = distance.to(query.device)
        visible = (distance >= 0) & (distance < (sliding_window or 10**9))
        visible = visible if mask is None else visible & (mask[:, None, None] | (distance == 0))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key, value, visible, scale=scaling, enable_gqa=True).transpose(1, 2), None

    after_the_call.enter_context(mock.patch.dict(AttentionInterface._global_mapping, flash_attention_2=attend))
    trainer.model.config._attn_implementation_internal = "flash_attention_2"


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
PACKED = {
    "sdpa": Scenario(),
    "eager": Scenario(model={"attention": "eager"}),
    "flash attention": Scenario(customise=stand_in_for_flash_attention),
    "no grouped keys": Scenario(model={"num_key_value_heads": 4}),
    "a window": Scenario(family="mistral", model={"sliding_window": 40}),
    "a window, eager": Scenario(family="mistral", model={"sliding_window": 40, "attention": "eager"}),
    "a window, flash": Scenario(family="mistral", model={"sliding_window": 40}, customise=stand_in_for_flash_attention),
    "a window in some layers": Scenario(family="qwen3", model={"use_sliding_window": True, **_ALTERNATING}),
    "an attention soft cap": Scenario(family="gemma2", model=_ALTERNATING),
    "sinks and experts": Scenario(family="gpt_oss"),
    "fused projections": Scenario(family="phi3"),
    "dynamic rope, within its limit": Scenario(model={"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
}


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.usefixtures("trusted")
def test_packed_and_shared_rows_equal_each_row_alone(workers, release, name):
    errors, status = workers(release, True)(errors_and_status, PACKED[name], LONG_ROWS)
    assert status.features["packing"].active
    assert status.features["sharing"].active
    assert max(errors.values()) < 2e-5, errors


def test_absolute_positions_are_packed(workers):
    errors, status = workers(NEW, True)(errors_and_status, Scenario(family="gpt2"), LONG_ROWS)
    assert status.features["sharing"].active
    assert max(errors.values()) < 2e-5, errors


@pytest.mark.parametrize("window", [40, None])
def test_a_row_of_several_query_blocks(workers, window):
    scenario = Scenario(family="mistral", model={"sliding_window": window, "max_position_embeddings": 2048})
    rows = [(_PROMPT, [3 + n * n % 100 for n in range(1100)]), (_PROMPT, [3 + n % 90 for n in range(600)])]
    errors, status = workers(NEW, True)(errors_and_status, scenario, rows)
    assert status.features["sharing"].active
    assert max(errors.values()) < 2e-5, errors


def leak_faintly(trainer):
    """Far too little to show in the values."""
    norm = trainer.model.model.norm
    norm.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1e-9 * inputs[0].cumsum(1))


_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
NOT_PLAIN = {
    "convolution": (Scenario(family="lfm2", model=_CONVOLUTION), {NEW: "forked state"}),
    "recurrence": (Scenario(family="mamba"), {NEW: "unpacked mixers", OLD: "unpacked mixers"}),
    "alibi": (Scenario(family="bloom"), {}),
    "positions that start after the pad token": (Scenario(family="roberta"), {}),
    "a faint leak": (Scenario(customise=leak_faintly), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_PLAIN)
@pytest.mark.usefixtures("trusted")
def test_other_models_share_by_another_route(workers, release, name):
    scenario, routes = NOT_PLAIN[name]
    if (release, name) == (OLD, "recurrence"):
        scenario = Scenario(family="rwkv")  # Its Mamba imports the environment's `kernels`, which is too new for it.
    errors, status = workers(release, True)(errors_and_status, scenario)
    assert status.features["head"].active
    assert status.features["sharing"][:2] == (True, f"route: {routes.get(release, 'distinct tokens')}")
    assert ("position-wise modules, since the model" in status.features["packing"].reason) == (release not in routes)
    assert max(errors.values()) < 2e-5, errors


def tune_prompts(trainer):
    from peft import PrefixTuningConfig, get_peft_model

    torch.manual_seed(0)
    tuned = get_peft_model(trainer.model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    tuned.generate = trainer.model.generate
    trainer.model = trainer.model_wrapped = tuned.to(trainer.model.device)


def reading_hidden_states(base):
    class Regularising(base):
        def _compute_loss(self, model, inputs):
            seen = []
            with self.model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output)):
                loss = super()._compute_loss(model, inputs)
            mask = inputs["completion_mask"]
            return loss + (seen[-1][:, -mask.size(1) :].mean(-1) * mask).sum()

    return Regularising


_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0}
_LONGROPE["original_max_position_embeddings"] = 10
_DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 10}
AS_TRL_PADDED = {
    "longrope": (NEW, Scenario(model={"rope_scaling": _LONGROPE}), "rotary frequencies"),
    "dynamic rope": (OLD, Scenario(model=_DYNAMIC), "rotary frequencies"),
    "prefix tuning": (OLD, Scenario(customise=tune_prompts), "prompt learning"),
    "neftune": (NEW, Scenario({"neftune_noise_alpha": 5.0}), "NEFTune"),
    "layerdrop": (
        NEW,
        Scenario(family="opt", model={"layerdrop": 0.3, "dropout": 0.0}, prompt_lengths=(4, 4)),
        "OPTDecoder draws noise once for each call",
    ),
    "separate experts": (OLD, Scenario(family="mixtral", model={"num_local_experts": 32}), "zero or absent"),
}


@pytest.mark.parametrize(
    ("version", "scenario", "reason"),
    AS_TRL_PADDED.values(),
    ids=[f"{case[0]}-{name}" for name, case in AS_TRL_PADDED.items()],
)
def test_where_padding_matters_it_stays_as_trl_has_it(train_both, version, scenario, reason):
    patched, stock = train_both(version, scenario)
    assert_our_scorer_ran(patched, stock)
    assert not {"packing", "sharing", "skipping", "batching", "merging"} & active_features(patched)
    assert reason in patched.status.features["packing"].reason
    assert_same_update(patched, stock)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.all = self.attention = self.host_reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        self.all += 1
        self.host_reads += name in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        self.attention += name.startswith("_scaled_dot_product") and "backward" not in name
        return function(*args, **(kwargs or {}))


def operators_run(layers, groups, longest=10):
    trainer = build_trainer(Scenario(model={"num_hidden_layers": layers}))
    lengths = [[2 + (37 * group + 11 * member) % (longest - 1) for member in range(2)] for group in range(groups)]
    batch = padded(
        [([3 + group] * 20, [5 + at] * length) for group in range(groups) for at, length in enumerate(lengths[group])]
    )
    trainer._get_per_token_logps_and_entropies(trainer.model, *batch)  # The probes.
    tolist = mock.Mock(side_effect=torch.Tensor.tolist)
    with Operators() as seen, mock.patch.object(torch.Tensor, "tolist", lambda self: tolist(self)):
        trainer._get_per_token_logps_and_entropies(trainer.model, *batch)[0].sum().backward()
    return seen.all, seen.attention, seen.host_reads + tolist.call_count


def test_operators_and_host_reads_do_not_grow_with_the_rows(workers):
    run = workers(NEW, True)
    operators, attention, reads = run(operators_run, layers=1, groups=2)
    assert attention == 1
    assert run(operators_run, layers=1, groups=32) == (operators, 1, reads)
    assert run(operators_run, layers=4, groups=2)[1:] == (4, reads)
    assert run(operators_run, layers=1, groups=64, longest=450)[1] <= 8


def test_a_loss_that_hooks_the_model_for_its_hidden_states_gets_trls_calls(train_both):
    patched, stock = train_both(NEW, Scenario(subclass=reading_hidden_states))
    assert_same_update(patched, stock, tolerance=0)
    assert "has the hook" in patched.status.features["packing"].reason
