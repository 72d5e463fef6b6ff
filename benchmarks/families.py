"""Hybrids, a mixture of experts and Gemma 4, with random weights and the structure of their published checkpoints."""

_WINDOW = 512


def _every(period, layers, rare, common):
    return [rare if number % period == period - 1 else common for number in range(layers)]


def _delta_rule(width, layers, head):
    settings = {"layer_types": _every(4, layers, "full_attention", "linear_attention"), "head_dim": head}
    settings |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
    settings |= {"linear_num_key_heads": width // head, "linear_num_value_heads": width // head}
    return "qwen3_5_text", settings


def _convolution(width, layers, head):
    return "lfm2", {"layer_types": _every(4, layers, "full_attention", "conv"), "block_auto_adjust_ff_dim": False}


def _state_space(width, layers, head):
    settings = {"layer_types": _every(8, layers, "full_attention", "linear_attention")}
    settings |= {"mamba_d_head": head, "mamba_n_heads": 2 * width // head, "mamba_d_state": head}
    # Granite 4's dense checkpoints. Their chunks of 256 take torch's own scan gigabytes, and would flatter us.
    settings |= {"num_local_experts": 0, "shared_intermediate_size": 3 * width, "position_embedding_type": "nope"}
    return "granitemoehybrid", settings | {"mamba_chunk_size": head}


def _experts(width, layers, head):
    settings = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 3 * width // 4}
    return "qwen3_moe", settings | {"head_dim": head}


def _gemma4(width, layers, head):
    settings = {"layer_types": _every(4, layers, "full_attention", "sliding_attention"), "sliding_window": _WINDOW}
    settings |= {"num_kv_shared_layers": layers // 2, "use_double_wide_mlp": True}
    settings |= {"hidden_size_per_layer_input": width // 4, "final_logit_softcapping": 30.0}
    return "gemma4_text", settings | {"head_dim": head, "global_head_dim": 2 * head}


FAMILIES = {
    "delta-rule": _delta_rule,
    "convolution": _convolution,
    "state-space": _state_space,
    "experts": _experts,
    "gemma4": _gemma4,
}


def model_of(family, *, launch_bound):
    """A launch-bound one has a real model's depth and operators, and next to no arithmetic."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    width, layers, head, vocabulary = (16, 24, 8, 515) if launch_bound else (256, 8, 64, 8192)
    model_type, settings = FAMILIES[family](width, layers, head)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": width // head, "num_key_value_heads": width // head // 2}
    tokens = {"vocab_size": vocabulary, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    tokens |= {"vocab_size_per_layer_input": vocabulary} if family == "gemma4" else {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **tokens, **settings))
    # Gemma 4 learns its attention's scale in these weights. At 1, each step would magnify the last one's rounding.
    for name, weight in model.named_parameters() if family == "gemma4" else ():
        if name.endswith("q_norm.weight"):
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    return model
