"""What each engine is compared with stock TRL on. The ranks always differ in prompts, lengths and rewards."""

import torch

from tests.features.test_training import ADAMW, ONE_AT_A_TIME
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


def hook_the_head(trainer):
    trainer.model.get_output_embeddings().register_forward_hook(lambda *ignored: None)


def reading_its_mask(trainer):
    """The last layer fails on a packed row, which leaves the engine in the middle of a call."""

    def read(module, arguments, options):
        assert options["attention_mask"] is None or options["attention_mask"].ndim == 4

    trainer.model.model.layers[-1].self_attn.register_forward_pre_hook(read, with_kwargs=True)


_DISTINCT = {"rewards": "distinct"}
EVERY_FEATURE = {
    "full": Scenario({"gradient_accumulation_steps": 1, "max_steps": 3, "num_iterations": 2}, evaluate=True),
    "tied, batch 1": Scenario(ONE_AT_A_TIME | NON_REENTRANT | {"max_steps": 1}, model=TIED),
    "lora, tied": Scenario(REENTRANT | {"temperature": 0.7}, model=TIED, lora={}),
    "biased head": Scenario(family="phi"),
    "nothing to train": Scenario(ADAMW | {"max_steps": 3}, prompts=12, customise=idle_in_turn, **_DISTINCT),
    "half idle": Scenario(NON_REENTRANT, lora={}, customise=half_idle, **_DISTINCT),
}
_KL = {"beta": 0.1}
WITH_A_REFERENCE = {
    "reference model": Scenario(_KL | NON_REENTRANT, model=TIED, prompts=4, evaluate=True),
    "adapter off": Scenario(_KL, lora={}),
    "nothing to score": Scenario(_KL | {"mask_truncated_completions": True}, customise=first_rank_truncates),
}
ONE_RANK_OBJECTS = {
    "a hole": Scenario({"max_steps": 1}, prompt_lengths=(5, 9), customise=second_rank_has_a_hole),
    "a hole at first": Scenario(prompt_lengths=(5, 9), customise=second_rank_has_a_hole),
    "dynamic rope": Scenario(model=_SHORT_ROPE, prompt_lengths=(15, 20), customise=second_rank_is_longer),
    "sampling masks": Scenario(customise=second_rank_has_sampling_masks),
}
OTHERS = {
    "a probe fails midway": Scenario(customise=reading_its_mask),
    "full logits": Scenario(customise=hook_the_head),
    "router loss": Scenario(family="mixtral"),
    "bfloat16": Scenario({"bf16": True, "max_steps": 1}, model=TIED),
}
SCENARIOS = EVERY_FEATURE | WITH_A_REFERENCE | ONE_RANK_OBJECTS | OTHERS
