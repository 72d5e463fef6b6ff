"""Trains SmolVLM with GRPO and LoRA to name a shape's colour in one word. Only the first import is grpo-patcher's."""

import patcher  # isort: skip

import argparse
import random
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]


def questions(count):
    rng = random.Random(0)

    def question():
        colour, background = rng.sample(COLOURS, 2)
        picture = Image.new("RGB", (64, 64), background)
        ImageDraw.Draw(picture).ellipse((16, 16, 48, 48), colour)
        return {"prompt": [{"role": "user", "content": "Describe the circle."}], "image": picture, "answer": colour}

    return Dataset.from_list([question() for _ in range(count)])


def right_and_brief(completions, answer, **other_columns):
    """1 for the colour alone, and less for each further character."""
    replies = [reply[0]["content"].strip().lower() for reply in completions]
    return [
        (colour in reply) - 0.01 * abs(len(reply) - len(colour)) for reply, colour in zip(replies, answer, strict=True)
    ]


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "reward" in logs:
            print(
                f"step {state.global_step:>3}/{state.max_steps}   reward {logs['reward']:5.2f}   "
                f"gradient norm {logs['grad_norm']:.3f}   tokens saved {logs.get('patcher/tokens_saved', 0):.0%}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the trained adapter")
    options = parser.parse_args()

    processor = AutoProcessor.from_pretrained(options.model, padding_side="left")
    processor.image_processor.do_image_splitting = False  # One tile is enough for so small a picture.
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=12,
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
            model=AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32),
            processing_class=processor,
            reward_funcs=right_and_brief,
            args=config,
            train_dataset=questions(200),
            # No adapter in the vision tower: it then needs no backward pass.
            peft_config=LoraConfig(r=8, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM"),
            callbacks=[Progress()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if options.save:
            trainer.save_model(options.save)
    print(patcher.status())


if __name__ == "__main__":
    main()
