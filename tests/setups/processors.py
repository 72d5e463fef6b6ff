"""Tiny vision-language models behind their real processors, on transformers 5. Pictures are noise of several sizes."""

import copy
import tempfile
from unittest import mock

import numpy as np

from tests.support.models import EOS, PAD, VOCABULARY, sharpen, tokenizer, with_lora, word
from tests.support.training import DEFAULTS, Replay, Scenario

_SPECIAL = ["<image>", "<video>", "<start>", "<end>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IMAGE, _VIDEO, _START, _END = range(VOCABULARY, VOCABULARY + 4)

_TEXT = {
    "vocab_size": VOCABULARY + len(_SPECIAL) + 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
_DELTA_RULE |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _TOWER | {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "temporal_patch_size": 2}
_QWEN = {
    "image_token_id": _IMAGE,
    "video_token_id": _VIDEO,
    "vision_start_token_id": _START,
    "vision_end_token_id": _END,
}
_SETTINGS = {
    # SmolVLM-256M is of this type.
    "idefics3": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT}
    | {"image_token_id": _IMAGE, "scale_factor": 2, "pad_token_id": PAD},
    "qwen2_5_vl": _QWEN
    | {"text_config": _TEXT | _AXES, "vision_config": _QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN
    | {"text_config": _TEXT | _AXES}
    | {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}},
    "qwen3_5": _QWEN
    | {"text_config": _TEXT | _AXES | _DELTA_RULE, "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}},
    "gemma3": {"text_config": _TEXT | _WINDOWS, "vision_config": _VIT | {"vision_use_head": False}}
    | {"mm_tokens_per_image": 4, "image_token_index": _IMAGE},
    "gemma4": {"image_token_id": _IMAGE, "video_token_id": _VIDEO}
    | {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}}
    | {
        "text_config": _TEXT
        | _WINDOWS
        | {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": _TEXT["vocab_size"]}
        | {"use_bidirectional_attention": "vision"}
    },
    "llava": {"text_config": _TEXT | {"model_type": "llama"}, "image_token_index": _IMAGE}
    | {"vision_config": _VIT | {"model_type": "clip_vision_model", "patch_size": 4}},
}
FAMILIES = tuple(_SETTINGS)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SETTINGS["qwen3_vl_moe"] = _SETTINGS["qwen3_vl"] | {"text_config": _TEXT | _AXES | _EXPERTS}
_TEMPLATE = (
    "{% for part in messages[0]['content'] %}{{ 'PICTURE' if part['type'] == 'image' else part['text'] }} {% endfor %}"
)


def picture(seed):
    from PIL import Image

    shape = 8 + 4 * (seed % 2), 8 + 4 * (seed % 3), 3
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8))


def model_of(family, **tower):
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = copy.deepcopy(_SETTINGS[family])
    settings["vision_config"] |= tower
    return sharpen(AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings)))


def processor_of(family):
    import transformers as hf

    words = tokenizer()
    words.add_tokens(_SPECIAL, special_tokens=True)
    names = {"image": "<image>", "video": "<video>", "boi": "<start>", "eoi": "<end>", "boa": "<start>", "eoa": "<end>"}
    names |= {"vision_start": "<start>", "vision_end": "<end>"}
    words._set_model_specific_special_tokens({f"{name}_token": token for name, token in names.items()})
    marker = "<start><image><end>" if "qwen" in family else "<start>" if family == "gemma3" else "<image>"
    parts = {"tokenizer": words, "chat_template": _TEMPLATE.replace("PICTURE", marker)}
    square = {"height": 8, "width": 8}
    # A video processor would need torchvision, and is never called.
    with mock.patch.object(hf.ProcessorMixin, "check_argument_for_proper_class"):
        if family == "idefics3":
            images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
            return hf.Idefics3Processor(images, **parts, image_seq_len=4)
        if family == "gemma3":
            return hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=square), **parts, image_seq_length=4)
        if family == "gemma4":
            images = hf.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
            return hf.Gemma4Processor(None, images, video_processor=None, **parts)
        if family == "llava":
            images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
            features = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            return hf.LlavaProcessor(images, **parts, patch_size=4, **features)
        images = hf.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
        return (hf.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else hf.Qwen3VLProcessor)(images, **parts)


def tower_of(model):
    return next(
        each for name, each in model.named_modules() if name.endswith(("visual", "vision_tower", "vision_model"))
    )


def picture_trainer(family, pictures, *, trains="all", tied=(), tower=None, **config):
    """One prompt for each entry of `pictures`, which holds seeds. Neighbours have the same text.

    `trains` is `all`, `lora` or `text`, which freezes the tower. Prompts whose numbers are in `tied` get equal rewards.
    """
    import torch
    from accelerate.state import AcceleratorState
    from datasets import Dataset, Features, Image, List, Value
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, number, **ignored):
        return [1.0 if at in tied else sum(ids) % 7 / 4 for ids, at in zip(completion_ids, number, strict=True)]

    if not torch.distributed.is_initialized():
        AcceleratorState._reset_state(reset_partial_state=True)
    texts = [" ".join(map(word, range(10, 13 + number // 2))) for number in range(len(pictures))]
    columns = {"prompt": [[{"role": "user", "content": text}] for text in texts], "number": range(len(texts))}
    columns["images"] = [list(map(picture, seeds)) for seeds in pictures]
    message = {"role": Value("string"), "content": Value("string")}
    dataset = Dataset.from_dict(columns, Features(prompt=List(message), number=Value("int64"), images=List(Image())))
    model, folder = model_of(family, **tower or {}), tempfile.TemporaryDirectory()
    tower_of(model).requires_grad_(trains != "text")
    arguments = GRPOConfig(folder.name, **DEFAULTS | {"pad_to_multiple_of": None} | config)
    trained = with_lora(model) if trains == "lora" else model
    trainer = GRPOTrainer(trained, reward, arguments, dataset, processing_class=processor_of(family))
    trainer.temporary_folder = folder
    trainer.processing_class.pad_token_id = PAD
    # TRL passes None for a row without pictures, which the processors do not take.
    images = trainer.processing_class.image_processor
    fetch = images.fetch_images
    images.fetch_images = lambda each: [] if each is None else fetch(each)
    trained.generate = Replay(Scenario(), trainer).generate
    return trainer
