"""The sizes of a model's recurrent state and KV, from a preset or a config.json."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.objects import read_object

_LEAST_WEIGHT_BYTES = 1 << 17
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
KV_DTYPES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
SSM_DTYPES = _DTYPE_BYTES


@dataclass(frozen=True)
class Geometry:
    """The bytes of one state and of one token's KV, summed over one replica's GPUs."""

    state_bytes: int
    token_bytes: int


@dataclass(frozen=True)
class Model:
    """The elements in one state and in one token's KV, summed over all layers."""

    ssm: int
    conv: int
    kv: int
    kv_heads: int
    """The number of KV heads, or 1 for latent attention. Further ranks hold copies."""
    dtype_bytes: int = 2
    ssm_bytes: int = 4
    weight_bytes: int | None = field(default=None, compare=False)

    def geometry(
        self, tp_size: int = 1, kv_dtype: str = "auto", ssm_dtype: str | None = None
    ) -> Geometry:
        if max(tp_size, self.kv_heads) % min(tp_size, self.kv_heads):
            raise ReplayError(
                f"--tp-size {tp_size} must divide the model's {self.kv_heads} KV heads, "
                "or be a multiple of them."
            )
        ssm_bytes = SSM_DTYPES[ssm_dtype] if ssm_dtype else self.ssm_bytes
        kv_bytes = KV_DTYPES.get(kv_dtype, self.dtype_bytes)
        copies = max(1, tp_size // self.kv_heads)
        return Geometry(
            self.ssm * ssm_bytes + self.conv * self.dtype_bytes, self.kv * kv_bytes * copies
        )


def _preset(ssm: int, conv: int, kv: int, kv_heads: int, billions: float) -> Model:
    """Describe a preset, whose weights are `billions` of parameters at two bytes each."""
    return Model(ssm, conv, kv, kv_heads, weight_bytes=round(billions * 2e9))


PRESETS = {
    "qwen3-next-80b": _preset(18_874_368, 884_736, 12_288, 2, 80),
    "qwen3.5-0.8b": _preset(4_718_592, 331_776, 6_144, 2, 0.8),
    "qwen3.5-27b": _preset(37_748_736, 1_474_560, 32_768, 4, 27),
    "qwen3.5-35b-a3b": _preset(15_728_640, 737_280, 10_240, 2, 35),
    "qwen3.5-397b-a17b": _preset(47_185_920, 1_658_880, 15_360, 2, 397),
    "kimi-linear": _preset(10_485_760, 737_280, 4_032, 1, 48),
    "nemotron-3-nano": _preset(12_058_624, 423_936, 3_072, 2, 30),
}


def load_geometry(model: str) -> Geometry:
    """Return the sizes of `model` on one GPU, at the model's own dtypes."""
    return load_model(model).geometry()


def load_model(model: str) -> Model:
    """Load a model's sizes from a preset's name, a Hugging Face config.json, or its folder."""
    if model.lower() in PRESETS:
        return PRESETS[model.lower()]
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            path /= "config.json"
        is_file = path.is_file()
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ReplayError(f"--model {model!r} cannot be resolved: {cause}") from error
    if not is_file:
        raise ReplayError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)}).")
    try:
        config = read_object(path)
        weights = sum(file.stat().st_size for file in path.parent.glob("*.safetensors"))
        # Weights that Git LFS has not fetched are pointer files of some 130 bytes each.
        found = weights if weights > _LEAST_WEIGHT_BYTES else None
        text = config.get("text_config") or config.get("llm_config") or {}
        return _from_config(config | text, found)
    except (OSError, ValueError, TypeError) as error:
        raise ReplayError(f"{path}: {error}") from error


def _size(config: dict[str, Any], *keys: str) -> int:
    """Return the product of the fields `keys` of `config`, each a positive integer."""
    values = []
    for key in keys:
        value = config.get(key)
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if not isinstance(value, int | float) or not 0 < value < 1 << 31 or value % 1:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        values.append(int(value))
    return math.prod(values)


def _dtype_bytes(name: Any) -> int:
    if name not in _DTYPE_BYTES:
        raise ValueError(f"the dtype must be one of {', '.join(_DTYPE_BYTES)}, not {name!r}")
    return _DTYPE_BYTES[name]


def _attention_width(config: dict[str, Any]) -> int:
    if config.get("kv_lora_rank"):
        return _size(config, "kv_lora_rank") + _size(config, "qk_rope_head_dim")
    if config.get("head_dim"):
        return 2 * _size(config, "num_key_value_heads", "head_dim")
    width = _size(config, "num_key_value_heads", "hidden_size")
    return 2 * width // _size(config, "num_attention_heads")


def _nemotron_layers(config: dict[str, Any]) -> tuple[int, int]:
    """Count the Mamba2 and the attention layers, under each name that configs use for them."""
    kinds = config.get("layers_block_type") or config.get("hybrid_override_pattern")
    if not isinstance(kinds, list | str):
        raise ValueError("layers_block_type must be a list, or hybrid_override_pattern a string")
    return (
        sum(kind in ("M", "mamba", "linear_attention") for kind in kinds),
        sum(kind in ("*", "attention", "full_attention") for kind in kinds),
    )


def _from_config(config: dict[str, Any], weight_bytes: int | None) -> Model:
    ssm_dtype = config.get("mamba_ssm_dtype")
    if "linear_num_value_heads" in config:
        layers = _size(config, "num_hidden_layers")
        if not isinstance(config.get("layer_types") or [], list):
            raise ValueError("layer_types must be a list")
        if config.get("layer_types"):
            linear = config["layer_types"].count("linear_attention")
        else:
            linear = layers - layers // _size(config, "full_attention_interval")
        full = layers - linear
        values = _size(config, "linear_num_value_heads", "linear_value_head_dim")
        ssm = values * _size(config, "linear_key_head_dim")
        channels = values + 2 * _size(config, "linear_num_key_heads", "linear_key_head_dim")
        conv = channels * (_size(config, "linear_conv_kernel_dim") - 1)
    elif isinstance(kda := config.get("linear_attn_config"), dict):
        linear = len(kda.get("kda_layers", ()))
        full = _size(config, "num_hidden_layers") - linear
        ssm = _size(kda, "num_heads", "head_dim", "head_dim")
        conv = 3 * _size(kda, "num_heads", "head_dim") * (_size(kda, "short_conv_kernel_size") - 1)
        ssm_dtype = None  # SGLang does not read it from a KDA model's config.
    elif "mamba_num_heads" in config:
        linear, full = _nemotron_layers(config)
        values = _size(config, "mamba_num_heads", "mamba_head_dim")
        ssm = values * _size(config, "ssm_state_size")
        channels = values + 2 * _size(config, "n_groups", "ssm_state_size")
        conv = channels * (_size(config, "conv_kernel") - 1)
    else:
        linear = full = 0
    if linear < 1 or full < 1:
        raise ValueError("this is not a hybrid model with both linear and full attention layers")
    return Model(
        linear * ssm,
        linear * conv,
        full * _attention_width(config),
        1 if config.get("kv_lora_rank") else _size(config, "num_key_value_heads"),
        _dtype_bytes(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        _dtype_bytes(ssm_dtype or "float32"),
        weight_bytes,
    )
