"""Tiny vision-language models, and a processor for them whose images are numbers that seed the pixels."""

import copy
import tempfile

import torch

from tests.support.models import EOS, PAD, VOCABULARY, sharpen, tokenizer, word
from tests.support.training import DEFAULTS, Replay, Scenario

FAMILIES = ("qwen2_5_vl", "gemma3", "llava")
# Past the words that prompts and completions are made of.
IMAGE, IMAGE_START, IMAGE_END, _VIDEO = range(VOCABULARY, VOCABULARY + 4)

_TEXT = {"vocab_size": VOCABULARY + 4, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": PAD, "eos_token_id": EOS}
_TEXT |= {"bos_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "temporal_patch_size": 1, "window_size": 8, "fullatt_block_indexes": [1]}
_SETTINGS = {
    "qwen2_5_vl": {
        "text_config": _TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": _QWEN_TOWER,
        "image_token_id": IMAGE,
        "video_token_id": _VIDEO,
        "vision_start_token_id": IMAGE_START,
        "vision_end_token_id": IMAGE_END,
    },
    "gemma3": {
        "text_config": _TEXT
        | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "patch_size": 4},
        "image_token_index": IMAGE,
    },
}


def vision_model(family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(family, **copy.deepcopy(_SETTINGS[family]))
    return sharpen(AutoModelForImageTextToText.from_config(config))


def encode(family, prompts, images):
    """What the family's processor returns, unpadded. Each prompt gets its images in front."""
    from transformers import __version__

    rows, pixels, grids = [], [], []
    for prompt, seeds in zip(prompts, images, strict=True):
        rows.append([])
        for seed in seeds:
            grids.append([1, 2 + 2 * (seed % 2), 4 + 2 * (seed % 3)])
            patches = grids[-1][1] * grids[-1][2]
            shape, tokens = ((patches, 12), patches // 4) if family == "qwen2_5_vl" else ((1, 3, 8, 8), 4)
            pixels.append(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))
            rows[-1] += [IMAGE_START, *[IMAGE] * tokens, IMAGE_END]
        rows[-1] += prompt
    result = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
    types = [[int(token == IMAGE) for token in row] for row in rows]
    if family == "gemma3":
        result["token_type_ids"] = types
    elif family == "qwen2_5_vl" and not __version__.startswith("4."):
        result["mm_token_type_ids"] = types
    if pixels:
        result["pixel_values"] = torch.cat(pixels)
        if family == "qwen2_5_vl":
            result["image_grid_thw"] = torch.tensor(grids)
    return result


def as_tensors(encoded):
    def padded(rows):
        return torch.tensor([[PAD] * (max(map(len, rows)) - len(row)) + row for row in rows])

    return {name: padded(value) if isinstance(value, list) else value for name, value in encoded.items()}


def processor(family):
    """The real ones need torchvision."""
    from transformers import BatchFeature, ProcessorMixin

    class Processor(ProcessorMixin):
        def __init__(self):
            self.tokenizer, self.chat_template = tokenizer(), "{{ messages }}"

        def __call__(self, text, images=None, return_tensors=None, **ignored):
            seeds = [each or [] for each in images or [None] * len(text)]
            encoded = encode(family, self.tokenizer(text)["input_ids"], seeds)
            return BatchFeature(as_tensors(encoded) if return_tensors else encoded)

        def apply_chat_template(self, conversation, tokenize=False, **ignored):
            if not tokenize:
                return " ".join(_parts(conversation, "text"))
            return self(
                [self.apply_chat_template(each) for each in conversation],
                [_parts(each, "image") for each in conversation],
            )

    return Processor()


def _parts(messages, kind):
    content = messages[0]["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [part[kind] for part in parts if part["type"] == kind]


def vision_trainer(family, images=((1,),) * 4, **config):
    """One prompt for each entry of `images`. Neighbours have the same text."""
    from accelerate.state import AcceleratorState
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **ignored):
        return [sum(ids) % 3 / 2 for ids in completion_ids]

    AcceleratorState._reset_state(reset_partial_state=True)
    texts = [" ".join(map(word, range(10, 13 + number // 2))) for number in range(len(images))]
    prompts = [[{"role": "user", "content": text}] for text in texts]
    dataset = Dataset.from_dict({"prompt": prompts, "images": [list(each) for each in images]})
    folder = tempfile.TemporaryDirectory()
    arguments = GRPOConfig(folder.name, **DEFAULTS | config)
    trainer = GRPOTrainer(vision_model(family), reward, arguments, dataset, processing_class=processor(family))
    trainer.temporary_folder = folder
    trainer.processing_class.pad_token_id = PAD
    trainer.model.generate = Replay(Scenario(), trainer).generate
    return trainer
