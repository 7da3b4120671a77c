"""DFLASH and DSPARK drafts for the `qwen3_5_mtp` model, whose last token often decides the next."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

_MASK_TOKEN = 0
_HEAD = 32
_GAIN = 1e6


def build_draft(path: Path, target: Path, algorithm: str) -> Path:
    """Write a draft of one layer. It guesses from the block's first token alone."""
    weights = load_file(target / "model.safetensors")
    embeddings = next(w for name, w in weights.items() if name.endswith("embed_tokens.weight"))
    vocabulary, width = embeddings.shape
    config: dict[str, Any] = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "float32",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": width // _HEAD,
        "num_key_value_heads": width // _HEAD,
        "head_dim": _HEAD,
        "max_position_embeddings": 65536,
        "block_size": 4,
        "num_target_layers": 4,
        "dflash_config": {"mask_token_id": _MASK_TOKEN, "target_layer_ids": [1]},
    }
    draft = _backbone(width)
    if algorithm == "DFLASH":
        # Attention is even and the context has no values, so each mask becomes the first token.
        mask = F.normalize(embeddings[_MASK_TOKEN], dim=0)
        draft["layers.0.self_attn.v_proj.weight"] = torch.eye(width) - mask.outer(mask)
        draft["layers.0.self_attn.o_proj.weight"] = torch.eye(width) * _GAIN
    else:
        # Its Markov head guesses each token from the one before.
        config |= {"architectures": ["DSparkDraftModel"], "enable_confidence_head": False}
        config |= {"markov_rank": width, "markov_head_type": "vanilla"}
        draft["markov_head.markov_w1.weight"] = embeddings * _GAIN
        draft["markov_head.markov_w2.weight"] = weights["lm_head.weight"]
    path.mkdir(parents=True, exist_ok=True)
    save_file(draft, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def _backbone(width: int) -> dict[str, torch.Tensor]:
    """A layer that adds nothing to its input."""
    matrices = ["fc", *(f"layers.0.self_attn.{name}_proj" for name in "qkvo")]
    matrices += [f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = ["norm", "hidden_norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    return (
        {f"{name}.weight": torch.zeros(width, width) for name in matrices}
        | {f"{name}.weight": torch.ones(width) for name in norms}
        | {f"layers.0.self_attn.{name}_norm.weight": torch.ones(_HEAD) for name in "qk"}
    )
