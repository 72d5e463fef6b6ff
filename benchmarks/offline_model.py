"""A model with random weights and a tokenizer for the synthetic workloads, so that a benchmark needs no network."""

from benchmarks.workloads import WORDS

_VOCABULARY = ["<pad>", "<end>", "<unknown>", *WORDS]
SIZES = {
    # The shape of Qwen2.5-1.5B.
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
    # Like SmolLM2-135M, with fewer layers, and a number of heads that two ranks can share.
    "60M": {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "num_attention_heads": 8},
    "tiny": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4},
}


def word_tokenizer(words):
    """The first of `words` pads, the second ends a completion, and the third stands for any unknown word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[2]))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token=words[0], eos_token=words[1], padding_side="left"
    )


def tokenizer():
    return word_tokenizer(_VOCABULARY)


def qwen3(layers, hidden, mlp, heads, head_size):
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": 515}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": head_size}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(Qwen3Config(**sizes, pad_token_id=0, eos_token_id=1))


def launch_bound():
    """It has the operators of a 28-layer Qwen3, and next to no arithmetic."""
    return qwen3(layers=28, hidden=16, mlp=48, heads=2, head_size=8)


def save(folder, size, device):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(folder)
    config = LlamaConfig(
        **SIZES[size],
        vocab_size={"1.5B": 151_936, "60M": 49_152, "tiny": 64}[size],
        num_key_value_heads=2,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
