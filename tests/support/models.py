"""Tiny models with sharp random weights. A fresh model is nearly uniform, and hides a wrong scale."""

import os

import torch

VOCABULARY = 131  # A prime: no multiple of any tile or vector.
PAD, EOS = 0, 1
DEVICE = os.environ.get("GRPO_TEST_DEVICE", "cpu")  # Where the parity tests train.

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "bos_token_id": None,
}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_FAMILIES = {
    "cohere": {"logit_scale": 0.6},
    "gemma2": {
        "head_dim": 8,
        "final_logit_softcapping": 5.0,
        "attn_logit_softcapping": 3.0,
        "attention": "eager",
    },
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_oss": {"head_dim": 8, "sliding_window": 5, "attention": "eager", **_EXPERTS},
    "granite": {"logits_scaling": 1.7},
    "mixtral": _EXPERTS,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "roberta": {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def tiny_model(family="llama", seed=0, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _SIZES | _FAMILIES.get(family, {}) | overrides
    attention = settings.pop("attention", None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), attn_implementation=attention)
    return sharpen(model, seed)


def sharpen(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim <= 1:
                parameter.copy_(parameter.mean().round() + 0.2 * noise)
            else:
                parameter.copy_(noise * (0.5 if len(parameter) == VOCABULARY else 0.2))
    return model


def with_lora(model, seed=0, fresh=False, **settings):
    """Unless `fresh`, the adapter starts away from zero, so that both its halves get a gradient."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_A" in name or ("lora_B" in name and not fresh):
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def word(token):
    return f"<{token}>"


def tokenizer(pad_is_eos=False):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word(index): index for index in range(VOCABULARY)}, unk_token=word(2)))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token=word(EOS if pad_is_eos else PAD),
        eos_token=word(EOS),
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
