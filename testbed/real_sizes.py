"""A model with the layers of Qwen3.5-4B, for timing. Serve it with `--load-format dummy`."""

from pathlib import Path

import transformers

from sglang_gdn_cache.cpu.tokenizer import CONTEXT, SPECIAL_IDS, VOCAB_SIZE, build_tokenizer


def write_qwen3_5_4b(path: Path) -> Path:
    """Write its config and the generated tokenizer, whose vocabulary it has, and no weights."""
    transformers.Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        dtype="bfloat16",
        hidden_size=2560,
        intermediate_size=9216,
        num_hidden_layers=32,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 8,
        full_attention_interval=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=CONTEXT,
        eos_token_id=SPECIAL_IDS["<|im_end|>"],
    ).save_pretrained(path)
    build_tokenizer().save_pretrained(path)
    return path
