"""What each engine is compared with stock TRL on. The ranks always differ in prompts, lengths and rewards."""

import functools

import torch

from tests.features.test_probes import the_batchs_mean, with_branch
from tests.features.test_training import ADAMW, ONE_AT_A_TIME
from tests.generation.sampling import sampled
from tests.parity.scenarios import NON_REENTRANT, REENTRANT
from tests.support.training import Scenario

TIED = {"tie_word_embeddings": True}
_SHORT_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}


def _change_batches(trainer, change):
    generate = trainer._generate_and_score_completions

    def changed(inputs):
        batch = generate(inputs)
        change(batch, trainer.accelerator.process_index, trainer.state.global_step)
        return batch

    trainer._generate_and_score_completions = changed


def idle_in_turn(trainer):
    """The first rank has nothing to train, then the second, then neither has anything."""

    def change(batch, rank, step):
        batch["advantages"] *= step not in (rank, 2)

    _change_batches(trainer, change)


def half_idle(trainer):
    def change(batch, rank, step):
        batch["advantages"][rank::4] = batch["advantages"][2::4] = 0

    _change_batches(trainer, change)


def first_rank_truncates(trainer):
    """None of its completions ends, so all are masked, and it has nothing to score in any pass."""
    generate = trainer.model.generate

    def endless(input_ids, **others):
        tokens = generate(input_ids, **others)
        completions = tokens[:, input_ids.size(1) :]
        completions[completions < 3] = 7
        return tokens

    if trainer.accelerator.process_index == 0:
        trainer.model.generate = endless


def second_rank_has_a_hole(trainer):
    def change(batch, rank, step):
        if rank == 1 and step == 0:
            batch["prompt_mask"][:, -2] = 0

    _change_batches(trainer, change)


def second_rank_is_longer(trainer):
    def change(batch, rank, step):
        for name in ("prompt_ids", "prompt_mask"):
            batch[name] = batch[name][:, -2:] if rank == 0 else batch[name]

    _change_batches(trainer, change)


def second_rank_has_sampling_masks(trainer):
    """In the first step. Only TRL's own scoring takes them."""

    def change(batch, rank, step):
        if rank == 1 and step == 0:
            batch["sampling_mask"] = torch.stack([batch["completion_ids"], batch["completion_ids"] * 0 + 2], dim=2)

    _change_batches(trainer, change)


def first_rank_is_watched(trainer):
    """As by a logging tool. The hook on the head alone would not have made us step aside."""
    hook_the_head(trainer)
    if trainer.accelerator.process_index == 0:
        trainer.model.register_forward_hook(lambda *ignored: None)


def first_rank_hooks_a_layer(trainer):
    if trainer.accelerator.process_index == 0:
        trainer.model.model.layers[0].mlp.register_forward_hook(lambda *ignored: None)


def first_rank_has_a_callback(trainer):
    from transformers import TrainerCallback

    class Watch(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            pass

    if trainer.accelerator.process_index == 0:
        trainer.add_callback(Watch())


def first_rank_changes_its_model(trainer):
    """A logging tool hooks a layer after the first step. From the third, no rank may run a probe."""
    from transformers import TrainerCallback

    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, **ignored):
            if state.global_step == 1 and trainer.accelerator.process_index == 0:
                trainer.model.model.layers[0].mlp.register_forward_hook(lambda *ignored: None)

    def forbid_probes(embedding, arguments):
        if trainer.state.global_step >= 2 and not embedding.training:
            raise SystemError("a warm step ran a probe")

    trainer.add_callback(Change())
    trainer.model.get_input_embeddings().register_forward_pre_hook(forbid_probes)


def hook_the_head(trainer):
    trainer.model.get_output_embeddings().register_forward_hook(lambda *ignored: None)


def reading_its_mask(trainer):
    """The last layer fails on a packed row, which leaves the engine in the middle of a call."""

    def read(module, arguments, options):
        assert options["attention_mask"] is None or options["attention_mask"].ndim == 4

    trainer.model.model.layers[-1].self_attn.register_forward_pre_hook(read, with_kwargs=True)


def require_unrounded_scores(trainer):
    score = trainer._get_per_token_logps_and_entropies

    def checked(model, *args, **kwargs):
        assert model._get_fsdp_state()._mp_policy.output_dtype is torch.bfloat16
        scores = score(model, *args, **kwargs)
        assert not torch.equal(scores[0].bfloat16().float(), scores[0].float())
        return scores

    trainer._get_per_token_logps_and_entropies = checked


def _small(config=None, model=None, **others):
    """One layer: an engine's cost goes by the number of modules."""
    return Scenario(config or {}, model={"num_hidden_layers": 1} | (model or {}), **others)


_ONE_STEP, _KL = {"max_steps": 1}, {"beta": 0.1}
_LORA = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
_REENTRANT_UNDER_DDP = REENTRANT | {"ddp_find_unused_parameters": False}
_REUSED = {"gradient_accumulation_steps": 1, "max_steps": 3, "num_iterations": 2}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
_LONG_PROMPTS = {"prompt_lengths": (14, 30), "completion_lengths": (1, 8), "customise": half_idle}
EVERY_FEATURE = {
    "biased head, old policy, evaluation": _small(_REUSED, family="phi", prompts=4, evaluate=True),
    "tied, batch 1": Scenario(ONE_AT_A_TIME | NON_REENTRANT | _ONE_STEP, model=TIED),
    "lora, tied": Scenario(_REENTRANT_UNDER_DDP | {"temperature": 0.7}, model=TIED, lora=_LORA),
    "nothing to train": _small(ADAMW | {"max_steps": 3}, prompts=12, rewards="distinct", customise=idle_in_turn),
    "a change on one rank": _small(REENTRANT | {"max_steps": 5}, customise=first_rank_changes_its_model),
    "half idle": _small(NON_REENTRANT, lora=_LORA, rewards="distinct", customise=half_idle),
}
WITH_A_REFERENCE = {
    "reference model": _small(_KL | NON_REENTRANT, TIED, prompts=4, evaluate=True),
    "nothing to score": _small(
        _KL | {"mask_truncated_completions": True}, lora=_LORA, rewards="distinct", customise=first_rank_truncates
    ),
}
SCENARIOS = EVERY_FEATURE | WITH_A_REFERENCE
SCENARIOS |= {
    "long prompts": _small(
        ONE_AT_A_TIME | _ONE_STEP | {"num_generations": 8}, prompt_lengths=(100, 100), rewards="distinct"
    ),
    "one rank idle": _small(_ONE_STEP, completion_lengths=(9, 12), rewards="distinct", customise=idle_in_turn),
    "a hole": _small(_ONE_STEP, prompt_lengths=(5, 9), customise=second_rank_has_a_hole),
    "a hole at first": _small(prompt_lengths=(5, 9), customise=second_rank_has_a_hole),
    "dynamic rope": _small(_ONE_STEP, _SHORT_ROPE, prompt_lengths=(15, 20), customise=second_rank_is_longer),
    "sampling masks": _small(customise=second_rank_has_sampling_masks),
    "a probe fails midway": _small(customise=reading_its_mask),
    "watched": _small(_ONE_STEP, customise=first_rank_is_watched),
    "a callback": _small(_ONE_STEP, customise=first_rank_has_a_callback),
    "a mixing adapter": Scenario(adapt=functools.partial(with_branch, the_batchs_mean)),
    "hooked head": _small(customise=hook_the_head),
    "router loss": _small(_ONE_STEP, family="mixtral"),
    "a hybrid": Scenario(_ONE_STEP | NON_REENTRANT, family="lfm2", model=_CONVOLUTION, **_LONG_PROMPTS),
    "position biases": Scenario(_ONE_STEP | NON_REENTRANT, family="bloom", **_LONG_PROMPTS),
    "bfloat16": _small(_ONE_STEP | {"bf16": True}, TIED),
}
SAMPLED = {
    "sampled, with evaluation": sampled(NON_REENTRANT, model={"num_hidden_layers": 1}, prompts=4, evaluate=True),
    "sampled, with LoRA": sampled(model={"num_hidden_layers": 1}, lora=_LORA),
    "sampled, with a hook on one rank": sampled(_ONE_STEP, customise=first_rank_hooks_a_layer),
}
SCENARIOS |= SAMPLED

_TWO_PROMPTS_EACH = {"family": "qwen2_5_vl", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
PICTURES = {
    "a tower that trains": _TWO_PROMPTS_EACH | {"pictures": [[1, 2], [3], [4], [4, 2, 5]], "tied": [0, 1]},
    "a frozen tower": _TWO_PROMPTS_EACH | {"pictures": [[1], [1], [3], [4, 2]], "trains": "text"},
    "rows without a picture": _TWO_PROMPTS_EACH | {"pictures": [[1], [], [3], [4, 2]], "tied": [0]},
}
# Stock TRL hangs unless each micro-batch has a picture.
PICTURES["rows without a picture"] |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
