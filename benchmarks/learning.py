"""A small model learns to count by GRPO, with real generation: stock and patched, from one seed.

The prompt ends in a digit, and the right completion is the next five, wrapping from 9 to 0.
"""

import contextlib
import io
import itertools
import os
import random
import tempfile

import torch

import patcher

_DIGITS = [str(digit) for digit in range(10)]
_WORDS = ["<pad>", "<end>", "please", "now", "count", "on", "from", *_DIGITS]
_LENGTH = 5


def _reward(prompts, completions, **ignored):
    """The share of the completion's places whose digit follows the one before it."""

    def share(prompt, completion):
        pairs = itertools.pairwise([prompt[-1], *completion.split()])
        return sum(before in _DIGITS and word == str((int(before) + 1) % 10) for before, word in pairs) / _LENGTH

    return list(map(share, prompts, completions))


def rewards_by_step(patched, steps):
    """It needs a process of its own, in which TRL has not been imported."""
    os.environ |= {"PATCHER_STRICT": "1", "PATCHER_DISABLE": str(not patched)}
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.offline_model import word_tokenizer

    rng = random.Random(0)
    openings = ["count on from", "please count on from", "now please count on from"]
    dataset = Dataset.from_dict({"prompt": [f"{rng.choice(openings)} {rng.choice(_DIGITS)}" for _ in range(4096)]})
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(_WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **tokens))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=64,
            gradient_accumulation_steps=2,
            num_generations=16,
            max_completion_length=_LENGTH,
            max_steps=steps,
            learning_rate=1e-3,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(model, _reward, config, dataset, processing_class=word_tokenizer(_WORDS))
        trainer.train()
    if patched and (off := [name for name, feature in patcher.status().features.items() if not feature.active]):
        raise RuntimeError(f"{', '.join(off)} did not run:\n{patcher.status()}")
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
