"""Small seeded hybrid models with long memory.

A model with default initialisation forgets within a few tokens, so a wrong state would
give right answers.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from sglang_gdn_cache.cpu.tokenizer import (
    CONTEXT,
    SPECIAL_IDS,
    VOCAB_SIZE,
    WORD_IDS,
    build_tokenizer,
)

_TEXT: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.08,
    "eos_token_id": SPECIAL_IDS["<|im_end|>"],
}


def _qwen3_5() -> Any:
    return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_TEXT))


KINDS = {"qwen3_5": _qwen3_5}


def _lengthen_memory(model: Any) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-9, -4, len(weight)))
        elif name.endswith("dt_bias"):
            weight.fill_(1.0)
        elif name.endswith(("in_proj_b.weight", "in_proj_ba.weight")):
            weight.mul_(0.1)


def _speak_in_words(model: Any) -> None:
    """Keep greedy replies to tokens that a chat's next turn encodes to the same ids."""
    silent = torch.ones(VOCAB_SIZE, dtype=torch.bool)
    silent[WORD_IDS] = False
    model.lm_head.weight[silent] = 0


def build_model(path: str | Path, kind: str = "qwen3_5") -> Path:
    """Write a model and its tokenizer to the folder `path`. Every call gives the same one."""
    if kind not in KINDS:
        raise ValueError(f"Unknown model kind {kind!r}; choose from {', '.join(KINDS)}.")
    path = Path(path)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = KINDS[kind]()
        _lengthen_memory(model)
        _speak_in_words(model)
    model.save_pretrained(path)
    build_tokenizer().save_pretrained(path)
    return path
