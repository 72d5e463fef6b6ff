"""Trains a small chat model with GRPO and LoRA to answer sums. Only the first import is grpo-patcher's."""

import patcher  # isort: skip

import argparse
import random
import re
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def questions(count):
    rng = random.Random(0)
    pairs = [(rng.randint(2, 30), rng.randint(2, 30)) for _ in range(count)]
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b} for a, b in pairs]
    )


def correct(completions, answer, **other_columns):
    """1 if the last number in the reply is the answer."""
    numbers = [re.findall(r"\d+", reply[0]["content"]) for reply in completions]
    return [float(found[-1:] == [str(expected)]) for found, expected in zip(numbers, answer, strict=True)]


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "reward" in logs:
            print(
                f"step {state.global_step:>3}/{state.max_steps}   correct {logs['reward']:4.0%}   "
                f"entropy {logs['entropy']:.2f}   gradient norm {logs['grad_norm']:.3f}   "
                f"model calls {logs.get('patcher/model_calls', 'not counted')}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the trained adapter")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=8,
            num_generations=8,
            max_completion_length=20,
            learning_rate=3e-4,
            use_cpu=not on_gpu,
            bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        torch.manual_seed(config.seed)
        trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
            processing_class=AutoTokenizer.from_pretrained(options.model, padding_side="left"),
            reward_funcs=correct,
            args=config,
            train_dataset=questions(1000),
            peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Progress()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if options.save:
            trainer.save_model(options.save)
    print(patcher.status())


if __name__ == "__main__":
    main()
