"""Tiny models with random weights, for the kinds of cache that SmolLM2 lacks."""

import torch
import transformers
from servers import MODEL

COMMON = {
    "vocab_size": 49152,  # That of the tokenizer.
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # With the usual small weights, the cache would hardly affect the output.
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
CONFIGS = {
    "mamba": lambda: transformers.GraniteMoeHybridConfig(
        **COMMON,
        layer_types=["mamba", "attention", "mamba", "mamba"],
        shared_intermediate_size=128,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_n_groups=1,
        mamba_d_state=32,
        mamba_chunk_size=32,
        position_embedding_type="nope",
        attention_multiplier=0.2,
    ),
    "window": lambda: transformers.Gemma2Config(
        **COMMON | {"tie_word_embeddings": True}, head_dim=32, sliding_window=64, query_pre_attn_scalar=32
    ),
}


def save(kind, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
