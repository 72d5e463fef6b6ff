"""Whatever a model does around its last layer, the scores are those of its own logits."""

import copy
import functools

import pytest
import torch

from tests.support.batches import ROWS, errors_against_rows_alone, padded
from tests.support.comparing import active_features, assert_our_scorer_ran, assert_same_logs, assert_same_update
from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW, OLD, WorkerError


def errors_and_status(scenario, rows=ROWS):
    import patcher

    return errors_against_rows_alone(build_trainer(scenario), rows), patcher.status()


def edit_logits(trainer, edit):
    """As a model with code of its own would: no config says anything about it."""
    model = trainer.model
    forward = model.forward

    @functools.wraps(forward)
    def edited(*args, **kwargs):
        output = forward(*args, **kwargs)
        if hasattr(output, "logits"):
            output.logits = edit(output.logits, model)
        return output

    model.forward = edited


def cap_only_in_code(trainer):
    edit_logits(trainer, lambda logits, model: 900 * torch.tanh(logits / 400))


def device_hook(trainer):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(trainer.model.lm_head, AlignDevicesHook("cpu", io_same_device=True))


def resize(trainer):
    trainer.model.resize_token_embeddings(150)


FUSED = {
    "absolute positions": Scenario(family="gpt2"),
    "extra layers in the head": Scenario(family="roberta"),
    "soft cap, then temperature": Scenario({"temperature": 0.6}, "gemma2"),
    "a wide soft cap that is only in code": Scenario(customise=cap_only_in_code),
    "accelerate's device hook": Scenario(customise=device_hook),
    "resized vocabulary": Scenario(model={"tie_word_embeddings": True}, customise=resize),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.usefixtures("trusted")
def test_scores_equal_each_row_alone(workers, release, name):
    errors, status = workers(release, True)(errors_and_status, FUSED[name])
    assert status.features["head"].active
    assert max(errors.values()) < 1e-5, errors


def mask_some_logits(trainer):
    edit_logits(trainer, lambda logits, model: logits.index_fill(-1, torch.tensor([2]), -1e9))


def slice_the_vocabulary(trainer):
    resize(trainer)
    edit_logits(trainer, lambda logits, model: logits[..., :140])


def clamp_far_out(trainer):
    edit_logits(trainer, lambda logits, model: logits.clamp(min=-200))


def learn_a_scale(trainer):
    trainer.model.gain = torch.nn.Parameter(torch.ones(()))
    edit_logits(trainer, lambda logits, model: logits * model.gain)


def hook_the_head(trainer):
    trainer.model.lm_head.register_forward_hook(lambda module, arguments, output: output)


def replace_the_heads_forward(trainer):
    head = trainer.model.lm_head
    head.forward = lambda hidden: hidden @ head.weight.T


def hook_the_model(trainer):
    trainer.model.register_forward_hook(lambda module, arguments, output: output)


def hook_the_reference(trainer):
    trainer.ref_model.lm_head.register_forward_hook(lambda module, arguments, output: output)


def widen_the_head_alone(trainer):
    trainer.model.lm_head.float()


_COMPILED = {"torch_compile": True, "torch_compile_backend": "eager", "num_iterations": 3, "max_steps": 1}
_FRESH_LORA_ON_THE_HEAD = {"target_modules": ["q_proj", "lm_head"], "fresh": True}
SMALL_CHUNKS = {"PATCHER_CHUNK_MB": "0.002"}  # Four tokens.
OWN_LOGITS = {
    "masked logits": (Scenario(customise=mask_some_logits), "more than a scale and a soft cap"),
    "sliced vocabulary": (Scenario(customise=slice_the_vocabulary), "not the output of one call"),
    "a clamp that no real logit reaches": (Scenario(customise=clamp_far_out), "more than a scale"),
    "a learned scale": (Scenario({"temperature": 0.7}, customise=learn_a_scale), "trainable parameters after its head"),
    "a hook": (Scenario(family="gpt2", customise=hook_the_head), "head has hooks"),
    "another forward": (Scenario(customise=replace_the_heads_forward), "was replaced"),
}


@pytest.mark.parametrize(("scenario", "reason"), OWN_LOGITS.values(), ids=OWN_LOGITS)
@pytest.mark.usefixtures("trusted")
def test_another_head_has_its_own_logits_scored(workers, release, scenario, reason):
    errors, status = workers(release, True)(errors_and_status, scenario, flags=SMALL_CHUNKS)
    assert status.features["head"].active
    assert "own logits are scored in chunks" in status.features["head"].reason
    assert reason in status.features["head"].reason
    assert status.features["sharing"].active or scenario.family == "gpt2"
    assert status.backend is not None
    assert max(errors.values()) < 1e-5, errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario({"beta": 0.1}, lora=_FRESH_LORA_ON_THE_HEAD),
        Scenario({"max_steps": 4}, lora={"modules_to_save": ["lm_head"]}),
        Scenario(lora=_FRESH_LORA_ON_THE_HEAD, rewards="equal"),
        Scenario({"beta": 0.1}, customise=hook_the_reference),
    ],
    ids=["a fresh adapter", "modules_to_save", "nothing to train", "the reference model alone"],
)
@pytest.mark.usefixtures("trusted")
def test_another_head_trains_as_in_trl(train_both, scenario):
    patched, stock = train_both(OLD, scenario, **SMALL_CHUNKS)
    assert_our_scorer_ran(patched, stock)
    assert "sharing" in active_features(patched)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)


REFUSED = {
    "a hook that may read logits": (OLD, Scenario(customise=hook_the_model), "may read its logits"),
    "only the training pass is compiled": (OLD, Scenario(_COMPILED, "gpt2"), "torch.compile"),
    "a model that cannot run alone": (NEW, Scenario(dtype="bfloat16", customise=widen_the_head_alone), "fails on the"),
    "activated lora": (
        NEW,
        Scenario(lora={"task_type": "CAUSAL_LM", "alora_invocation_tokens": [3]}),
        "activated LoRA",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("version", "scenario", "reason"), REFUSED.values(), ids=REFUSED)
@pytest.mark.usefixtures("trusted")
def test_otherwise_trl_runs_with_one_warning(train_both, version, scenario, reason):
    patched, stock = train_both(version, scenario)
    assert patched.stock_scoring_calls == stock.stock_scoring_calls
    (warning,) = patched.warnings
    assert reason in warning
    assert reason in patched.status.features["head"].reason
    assert not any(feature.active for feature in patched.status.features.values())
    assert_same_update(patched, stock, tolerance=0)
    assert_same_logs(patched, stock)


def score_with_images():
    import patcher

    trainer = build_trainer(Scenario())
    seen = []
    trainer.model.register_forward_pre_hook(lambda model, args, kwargs: seen.extend(kwargs), with_kwargs=True)
    images = {"pixel_values": torch.zeros(len(ROWS) + 1, 3, 2, 2), "num_images": [1] * len(ROWS)}
    trainer._get_per_token_logps_and_entropies(trainer.model, *padded(), **images)
    return seen, patcher.status().features["head"]


@pytest.mark.usefixtures("trusted")
def test_images_in_an_unknown_layout_reach_the_model_through_trls_code(workers, release):
    seen, head = workers(release, True)(score_with_images)
    assert "pixel_values" in seen
    assert head[:2] == (False, "the batch's pixel_values has 6 entries, which we cannot match to its rows")


@pytest.mark.usefixtures("trusted")
def test_strict_raises_instead(workers, release):
    with pytest.raises(WorkerError, match=r"FallbackError: PATCHER_STRICT .* cannot match to its rows"):
        workers(release, True)(score_with_images, flags={"PATCHER_STRICT": "1"})


def train_at(temperature):
    build_trainer(Scenario({"temperature": temperature})).train()


@pytest.mark.parametrize("temperature", [0.0, -1.0])
def test_a_temperature_that_is_not_positive_is_an_error(workers, release, temperature):
    with pytest.raises(WorkerError, match="ValueError: temperature must be positive"):
        workers(release, True)(train_at, temperature)


def snapshot(model):
    """Everything that hangs on the model's modules and configs."""
    hooks = ("_forward_hooks", "_forward_pre_hooks")
    return [
        {name: list(value) if name in hooks else id(value) for name, value in vars(owner).items()}
        for owner in [*model.modules(), model.config]
    ]


def check_model_is_left_alone(fail):
    trainer = build_trainer(Scenario(model={"attention_dropout": 0.0}))
    model = trainer.model.train()
    ids, mask, width = padded()
    logits = model(input_ids=ids, attention_mask=mask).logits

    def break_real_batches(module, arguments):
        if fail and module.training:
            raise KeyboardInterrupt

    model.model.norm.register_forward_pre_hook(break_real_batches)
    before, random_state = snapshot(model), torch.get_rng_state()
    if fail:
        with pytest.raises(KeyboardInterrupt):
            trainer._get_per_token_logps_and_entropies(model, ids, mask, width)
    else:
        copy.copy(trainer._get_per_token_logps_and_entropies(model, ids, mask, width))
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.is_grad_enabled()
    assert torch.equal(model.eval()(input_ids=ids, attention_mask=mask).logits, logits)


@pytest.mark.parametrize("fail", [False, True])
def test_scoring_leaves_the_model_as_it_was(workers, release, fail):
    workers(release, True)(check_model_is_left_alone, fail)


def score_with_a_hole():
    trainer = build_trainer(Scenario())
    ids, mask, width = padded()
    mask[1, -5] = mask[0, 2] = 0
    with torch.no_grad():
        return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, width)[0] * mask[:, -width:]


def test_a_mask_with_holes_scores_as_in_trl(workers, release):
    torch.testing.assert_close(*(workers(release, patched)(score_with_a_hole) for patched in (True, False)))
