"""Builds any causal language model of transformers tiny, by shrinking its default config."""

import re

import torch

from tests.support.models import EOS, PAD, VOCABULARY, sharpen

MOST_PARAMETERS = 20_000_000
_LAYERS = 4
_WINDOW = 40  # Past what the first-use probes reach, and short of the sweep's rows.

# A setting gets the value of the first pattern that matches its whole name.
_SIZES = {
    r"(encoder_|decoder_|text_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|embed_dim|embedding_(size|dim)|dim|word_embed_proj_dim": 32,
    r"adapter_(in_dim|out_dim|input_size)|lru_width|attention_hidden_size|(in|out)put_embedding_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|n_inner|d_inner|dim_ff|feed_forward_size": 48,
    r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers|num_blocks": _LAYERS,
    r"(swa_)?num_attention_heads|num_heads|n_heads?|(num_)?(en|de)coder_attention_heads": 4,
    r"(swa_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads": 2,
    r"(swa_|global_|attention_)?(v_)?head_dim|d_head|dim_head|kv_channels|qk_(rope|nope)_head_dim": 8,
    r"qk_head_dim|.*lora_rank|index_head_dim|hidden_size_per_layer_input": 16,
    r"rotary_dim": 4,
    # With few heads, many of an indexer's scores are 0, and torch breaks such ties by the row's padded length.
    r"index_n_heads": 32,
    r"num_(local_|routed_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_?groups|first_k_dense_replace": 1,
    r"linear_(key_|value_)?head_dim|(mamba_|ssm_)?(d_state|state_size)": 8,
    r"linear_num_(key_|value_)?heads|mamba_(n|num)_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_?dim)|(mamba_)?chunk_size": 16,
    r"mamba_d_ssm": 64,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|index_topk|keep_window_size": _WINDOW,
    r"num_nextn_predict_layers": 0,
    r"depth|layers": 1,
}
# These are set even where the default is None.
_ALWAYS = {
    r"pad_token_id": PAD,
    r"eos_token_id|bos_token_id|decoder_start_token_id": EOS,
    r"is_decoder": True,
    r"logit_scale|lm_head_multiplier|output_multiplier": 0.6,
    r"logits_scaling|logits_mup_width_multiplier": 1.7,
    r"final_logit_softcapping|logits_soft_cap|output_logit_soft_cap": 5.0,
    r"num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok": 2,
    r"num_key_value_heads": 2,
}
_NOISE = r".*(dropout|pdrop|jitter|layerdrop|drop_path).*"
_DERIVED = ("model_type", "transformers_version", "_name_or_path", "per_layer_config")

# What the patterns cannot know. A dictionary goes to the nested config of that name.
_HEAD = {"head_dim": 8}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_DOTS3 = {"per_layer_config": {}, "head_dim": 16}
_INDEXED = {"layer_types": ["full_attention", "indexed_attention"] * 2}
_GEMMA4 = {"global_head_dim": 16}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": _WINDOW}
_INDEXER["indexer_compress_ratio"] = 4
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16, "num_key_value_heads": 4}
_ZAMBA["layers_block_type"] = ["linear_attention", "hybrid"] * 2
_FAMILIES = {
    # At the default scale, a change in the last bit of its sharp weights moves its own gradient by nearly 1e-4.
    "bailing_hybrid": {"num_expert_group": 1, "layer_group_size": 2, "routed_scaling_factor": 1.0},
    "blt": {"encoder_hash_byte_group_vocab": 50, "encoder_config": {"hidden_size_global": 32}}
    | {"decoder_config": {"hidden_size_global": 32}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    # Its scales are stored in units of this. The default would make sharp weights magnify rounding a hundredfold.
    "dory": {"initializer_range": 0.2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _DOTS3, "vision_config": {"per_layer_config": {}}},
    "dots3_note_text": _DOTS3,
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_num_local_tokens": 8}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"head_dim": 16},
    # Its scale is dim_model_base / hidden_size. The default would leave no entropy to compare.
    "minicpm3": {"dim_model_base": 12},
    "minimax_m3_vl_text": _INDEXED | {"index_n_heads": 2, "index_block_size": 8, "index_topk_blocks": 5},
    "ministral": _HEAD,
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}

# The structure of published checkpoints, where the default config lacks it or has it only at a greater depth.
_REUSED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_GEMMA4_E2B = _REUSED_KEYS | {"use_double_wide_mlp": True}
_GEMMA4_12B = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_26B = _GEMMA4_12B | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA4_26B |= {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
_MOSTLY_WINDOWS = {"layer_types": ["full_attention", *["sliding_attention"] * 3]}
_AS_RELEASED = {
    "bamba": {"attn_layer_indices": [2]},
    "gemma3n_text": _REUSED_KEYS,
    "gemma4": {"text_config": _GEMMA4 | _GEMMA4_26B},
    "gemma4_text": _GEMMA4_E2B,
    "gemma4_unified": {"text_config": _GEMMA4 | _GEMMA4_12B},
    "gemma4_unified_text": _GEMMA4_12B,
    "granitemoehybrid": {"layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
    | {"position_embedding_type": "nope"},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "ministral": _MOSTLY_WINDOWS,
    "phi3": {"sliding_window": _WINDOW},
    "starcoder2": {"sliding_window": _WINDOW},
}


class TooLarge(Exception):
    pass


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return dict(sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()))


def shrunken_config(family, **settings):
    from transformers import AutoConfig

    return _shrunken(AutoConfig.for_model(family), _FAMILIES.get(family, {}) | _AS_RELEASED.get(family, {}) | settings)


def shrunken_model(family, attention=None, **settings):
    from transformers import AutoModelForCausalLM

    def build():
        config = shrunken_config(family, **settings)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)

    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MOST_PARAMETERS:
        raise TooLarge(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = sharpen(build())
    # A state that decays within a token would hide a fault in how it is handed on.
    for rates in (parameter for name, parameter in model.named_parameters() if name.endswith("A_log")):
        rates.data -= rates.mean() + 3
    return model


def _shrunken(config, overrides):
    from transformers import PretrainedConfig

    defaults = {name: value for name, value in config.to_dict().items() if name not in _DERIVED}
    nested = {name: value for name, value in vars(config).items() if isinstance(value, PretrainedConfig)}
    settings = {}
    for name, default in defaults.items():
        if name in nested:
            settings[name] = _shrunken(nested[name], overrides.get(name, {})).to_dict()
        elif (value := _small(name, default)) is not None:
            settings[name] = value
    if "qk_rope_head_dim" in settings:  # Latent attention has a key for each head.
        settings["num_key_value_heads"] = 4
    settings |= _fewer_layers(config, defaults)
    return type(config)(**settings | {name: value for name, value in overrides.items() if name not in nested})


def _small(name, default):
    if isinstance(default, float | int) and not isinstance(default, bool) and re.fullmatch(_NOISE, name):
        return type(default)(0)
    patterns = _ALWAYS | (_SIZES if type(default) is int and default > 0 else {})
    return next((value for pattern, value in patterns.items() if re.fullmatch(pattern, name)), None)


def _fewer_layers(config, defaults):
    """Cuts every list that has an entry for each layer, keeping each kind of layer."""
    count = getattr(config, "num_hidden_layers", None)
    lists = {name: value for name, value in defaults.items() if isinstance(value, list) and len(value) == count}
    kinds = [str(each) for each in zip(*lists.values(), strict=True)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    kept = sorted([*firsts, *(layer for layer in range(len(kinds)) if layer not in firsts)][:_LAYERS])
    return {name: [_small(name, value[layer]) or value[layer] for layer in kept] for name, value in lists.items()}
