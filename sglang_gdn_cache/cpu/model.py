"""Small seeded hybrid models with long memory.

A model with default initialisation forgets within a few tokens, so a wrong state would
give right answers.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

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
# Wide enough that a prefill's tokens outweigh its fixed costs, and with the heads of the real
# models, which FlashInfer's kernels need.
_WIDE: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.04,
}
_EXPERTS: dict[str, Any] = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_FAMILIES: dict[str, Any] = {
    name: _TEXT[name]
    for name in (
        *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"),
        *("max_position_embeddings", "initializer_range", "eos_token_id"),
    )
} | {"pad_token_id": None, "bos_token_id": None, "moe_intermediate_size": 64}
# Every token uses every expert, or rounding would sooner or later break a near tie between two.
_ALL_EXPERTS = 2
_PATCHES: dict[str, Any] = {"patch_size": 16, "temporal_patch_size": 2}
_MTP_EMBEDDING_GAIN = 30


def _qwen3_5() -> Any:
    return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_TEXT))


def _qwen3_5_wide(key_heads: int = 2, value_heads: int = 4) -> Any:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_TEXT | _WIDE | heads))


def _qwen3_5_deep() -> Any:
    layers = {"num_hidden_layers": 8, "layer_types": _TEXT["layer_types"] * 2}
    return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_TEXT | layers))


def _qwen3_5_moe() -> Any:
    config = transformers.Qwen3_5MoeTextConfig(**_TEXT, **_EXPERTS)
    return transformers.Qwen3_5MoeForCausalLM(config)


def _qwen3_next() -> Any:
    return transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**_TEXT, **_EXPERTS))


def _with_vision(text: dict[str, Any]) -> dict[str, Any]:
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    vision = {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [],
    }
    return {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": vision | _PATCHES,
        "image_token_id": SPECIAL_IDS["<|image_pad|>"],
        "video_token_id": SPECIAL_IDS["<|video_pad|>"],
        "vision_start_token_id": SPECIAL_IDS["<|vision_start|>"],
        "vision_end_token_id": SPECIAL_IDS["<|vision_end|>"],
    }


def _qwen3_5_vl() -> Any:
    config = transformers.Qwen3_5Config(**_with_vision(_TEXT))
    return transformers.Qwen3_5ForConditionalGeneration(config)


def _qwen3_5_moe_vl() -> Any:
    config = transformers.Qwen3_5MoeConfig(**_with_vision(_TEXT | _EXPERTS))
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def _qwen4_exp() -> Any:
    """Build a Qwen4-Exp with two PLE layers, whose attention is sparse past 1,024 tokens."""
    extras = {
        "num_experts": _ALL_EXPERTS,
        "output_gate_type": "sigmoid",
        "hc_count": 2,
        "hc_lowrank": 16,
        "ple_layer_ids": [2, 3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 1000,
        "split_ngram_parts": 2,
        # A block's score is a sum of ReLUs over these heads. With few, many blocks tie at zero.
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        # The least that SGLang takes.
        "indexer_budget": 1024,
        "indexer_compress_ratio": 2,
    }
    config = transformers.Qwen4ExpConfig(**_with_vision(_TEXT | _EXPERTS | extras))
    model = transformers.Qwen4ExpForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if name.endswith("ple.conv1d.weight"):
            weight.normal_(std=0.3)
        elif name.endswith("ngram_embedding.weight"):
            weight.normal_()
        elif name.endswith("self_attn.o_proj.weight"):
            weight.mul_(3)  # So that the choice of blocks shows in the logprobs.
    return model


def _with_mtp(model: Any) -> Any:
    """Make a model one that a draft can often predict, and give it an MTP head.

    Large embeddings let the last token decide the next about half of the time, and the head
    guesses from that token alone.
    """
    model.config.mtp_num_hidden_layers = 1
    model.model.embed_tokens.weight.mul_(_MTP_EMBEDDING_GAIN)
    # Large embeddings shrink the state's share of the logits. Sharper logits make up for that.
    model.lm_head.weight.mul_(4)
    width = model.config.hidden_size
    head = model.mtp = torch.nn.Module()
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    head.fc.weight.copy_(torch.eye(width, 2 * width) * _MTP_EMBEDDING_GAIN)
    head.layers = copy.deepcopy(model.model.layers[-1:])
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head.add_module(name, copy.deepcopy(model.model.norm))
    return model


def _qwen4_exp_mtp() -> Any:
    """Give a Qwen4-Exp a head like that of `_with_mtp`, in its own layout."""
    model = _qwen4_exp()
    text, config = model.model.language_model, model.config.text_config
    config.mtp_num_hidden_layers, width = 1, config.hidden_size
    text.embed_tokens.weight.mul_(_MTP_EMBEDDING_GAIN)
    model.lm_head.weight.mul_(4)
    head = model.mtp = torch.nn.Module()
    head.layers = copy.deepcopy(text.layers[-1:])
    head.hyper_connection_mixer = copy.deepcopy(text.hyper_connection_mixer)
    for name, gain, size in (("embedding", 3, width), ("hidden", 0, config.hc_count * width)):
        head.add_module(f"fc_{name}", fc := torch.nn.Linear(width, width, bias=False))
        head.add_module(f"pre_fc_norm_{name}", norm := torch.nn.RMSNorm(size))
        fc.weight.copy_(torch.eye(width) * gain)
        norm.weight.zero_()
    return model


def _nemotron_h() -> Any:
    """Build a Nemotron-H with every kind of layer, and the real Mamba2 chunks of 128 tokens."""
    config = transformers.NemotronHConfig(
        **_FAMILIES,
        hybrid_override_pattern="M-M*EM",
        num_key_value_heads=2,
        head_dim=32,
        mamba_num_heads=4,
        mamba_head_dim=32,
        ssm_state_size=16,
        n_groups=2,
        chunk_size=128,
        n_routed_experts=_ALL_EXPERTS,
        num_experts_per_tok=_ALL_EXPERTS,
        moe_shared_expert_intermediate_size=64,
        routed_scaling_factor=2.5,
        rescale_prenorm_residual=False,
    )
    config.mamba_n_groups = config.n_groups  # SGLang reads both names.
    model = transformers.NemotronHForCausalLM(config)
    for name, weight in model.named_parameters():
        # With small conv weights, the layer's skip connection would drown out the state.
        if ".conv1d." in name:
            weight.normal_(std=0.3 if name.endswith("weight") else 0.05)
    return model


def _kimi_linear() -> Any:
    """Build a Kimi Linear whose config has Moonshot's field names, which SGLang reads."""
    linear = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}
    config = transformers.KimiLinearConfig(
        **_FAMILIES,
        num_hidden_layers=4,
        linear_attn_config=linear | {"kda_layers": [1, 2, 4], "full_attn_layers": [3]},
        num_key_value_heads=_TEXT["num_attention_heads"],
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        num_local_experts=_ALL_EXPERTS,
        num_experts_per_tok=_ALL_EXPERTS,
        first_k_dense_replace=0,
        # SGLang norms KDA's output with this epsilon, whatever the config says.
        rms_norm_eps=1e-5,
    )
    model = transformers.KimiLinearForCausalLM(config)
    for name, weight in model.named_parameters():
        if name.endswith("f_b_proj.weight"):
            weight.mul_(4)  # So that a key's channels decay at rates of their own.
    return model


KINDS: dict[str, Callable[[], Any]] = {
    "qwen3_5": _qwen3_5,
    "qwen3_5_wide": _qwen3_5_wide,
    "qwen3_5_deep": _qwen3_5_deep,
    # A rank's heads of Qwen3.5-27B at TP 8, and those of Qwen3-Next.
    "qwen3_5_6_heads": lambda: _qwen3_5_wide(2, 6),
    "qwen3_5_32_heads": lambda: _qwen3_5_wide(16, 32),
    "qwen3_5_mtp": lambda: _with_mtp(_qwen3_5()),
    "qwen3_5_wide_mtp": lambda: _with_mtp(_qwen3_5_wide()),
    "qwen3_5_moe": _qwen3_5_moe,
    "qwen3_5_vl": _qwen3_5_vl,
    "qwen3_5_moe_vl": _qwen3_5_moe_vl,
    "qwen3_next": _qwen3_next,
    "qwen4_exp": _qwen4_exp,
    "qwen4_exp_mtp": _qwen4_exp_mtp,
    "nemotron_h": _nemotron_h,
    "kimi_linear": _kimi_linear,
}


def _lengthen_memory(model: Any) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-9, -4, weight.numel()).view_as(weight))
        elif name.endswith("dt_bias"):
            weight.fill_(1.0)
        elif name.endswith(("in_proj_b.weight", "in_proj_ba.weight")):
            weight.mul_(0.1)


def _speak_in_words(model: Any) -> None:
    """Keep greedy replies to tokens that a chat's next turn encodes to the same ids."""
    silent = torch.ones(VOCAB_SIZE, dtype=torch.bool)
    silent[WORD_IDS] = False
    model.lm_head.weight[silent] = 0


def _processor(tokenizer: Any) -> Any:
    size = {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, **_PATCHES),
        video_processor=transformers.Qwen3VLVideoProcessor(**_PATCHES),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    )


def build_model(path: str | Path, kind: str = "qwen3_5") -> Path:
    """Write a seeded model and its tokenizer to the folder `path`, and return that path.

    Every call gives the same model. It has a context of 65,536 tokens, and by default three linear
    layers and one of attention. Its gates are set so that a wrong state still moves the logprobs a
    hundred tokens later. The tokenizer has one token per character, and a ChatML template in the
    manner of Qwen3.5's. `kind` is one of these, and any other raises ValueError:

    - `qwen3_5`: Qwen3_5ForCausalLM.
    - `qwen3_5_wide`: the same, with a hidden size of 384 and heads of 128.
    - `qwen3_5_6_heads`, `qwen3_5_32_heads`: the wide model, with the value heads of one rank of
      Qwen3.5-27B at TP 8, or of Qwen3-Next.
    - `qwen3_5_deep`: the default with eight layers, for two pipeline stages.
    - `qwen3_5_mtp`, `qwen3_5_wide_mtp`: the default or the wide model, with an MTP head that is
      often right. testbed/drafts.py writes a DFLASH or DSPARK draft for the first.
    - `qwen3_5_moe`: Qwen3_5MoeForCausalLM.
    - `qwen3_5_vl`: Qwen3_5ForConditionalGeneration.
    - `qwen3_5_moe_vl`: Qwen3_5MoeForConditionalGeneration.
    - `qwen3_next`: Qwen3NextForCausalLM.
    - `qwen4_exp`: Qwen4ExpForConditionalGeneration, with per-layer embeddings and sparse attention.
    - `qwen4_exp_mtp`: the same, with an MTP head.
    - `nemotron_h`: NemotronHForCausalLM, with Mamba2 chunks of 128 tokens, MLPs and experts.
    - `kimi_linear`: KimiLinearForCausalLM, with KDA layers, latent attention and experts.
    """
    if kind not in KINDS:
        raise ValueError(f"Unknown model kind {kind!r}; choose from {', '.join(KINDS)}.")
    path = Path(path)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = KINDS[kind]()
        _lengthen_memory(model)
        _speak_in_words(model)
    model.save_pretrained(path)
    tokenizer = build_tokenizer()
    tokenizer.save_pretrained(path)
    if hasattr(model.config, "vision_config"):
        _processor(tokenizer).save_pretrained(path)
    return path


def build_adapter(path: str | Path, seed: int = 0) -> Path:
    """Write a seeded LoRA adapter for the `qwen3_5` kind to the folder `path`, and return it.

    The adapter changes the recurrent states, so a checkpoint made without it gives wrong answers.
    """
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    rank, hidden, inner = 8, _TEXT["hidden_size"], _TEXT["intermediate_size"]
    shapes = {
        "gate_proj": (hidden, inner),
        "up_proj": (hidden, inner),
        "down_proj": (inner, hidden),
    }
    generator = torch.Generator().manual_seed(seed)
    factors = {}
    for layer in range(_TEXT["num_hidden_layers"]):
        for module, (inputs, outputs) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.mlp.{module}"
            for factor, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
                factors[f"{name}.{factor}.weight"] = torch.randn(shape, generator=generator) / 8
    save_file(factors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes)}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return path
