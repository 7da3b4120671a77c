"""What a model's cache entries weigh."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_gdn_cache.replay import ReplayError

_MAX_CONFIG_BYTES = 16 << 20
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Geometry:
    state_bytes: int
    token_bytes: int


PRESETS = {
    "qwen3-next-80b": Geometry(77_266_944, 24_576),
    "qwen3.5-0.8b": Geometry(19_537_920, 12_288),
    "qwen3.5-27b": Geometry(153_944_064, 65_536),
    "qwen3.5-35b-a3b": Geometry(64_389_120, 20_480),
    "qwen3.5-397b-a17b": Geometry(192_061_440, 30_720),
    "kimi-linear": Geometry(43_417_600, 8_064),
    "nemotron-3-nano": Geometry(49_082_368, 6_144),
}


def load_geometry(model: str) -> Geometry:
    """`model` is a preset, a Hugging Face config.json, or its folder."""
    if model.lower() in PRESETS:
        return PRESETS[model.lower()]
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.is_file():
        raise ReplayError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)}).")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ReplayError(f"{path} is over {_MAX_CONFIG_BYTES >> 20} MiB, so not a config.json.")
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return _from_config(config | (config.get("text_config") or {}))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ReplayError(f"{path}: {error}") from error


def _size(config: dict[str, Any], *keys: str) -> int:
    """The product of these fields."""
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


def _from_config(config: dict[str, Any]) -> Geometry:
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
    elif isinstance(pattern := config.get("hybrid_override_pattern"), str):
        linear, full = pattern.count("M"), pattern.count("*")
        values = _size(config, "mamba_num_heads", "mamba_head_dim")
        ssm = values * _size(config, "ssm_state_size")
        channels = values + 2 * _size(config, "n_groups", "ssm_state_size")
        conv = channels * (_size(config, "conv_kernel") - 1)
    else:
        linear = full = 0
    if linear < 1 or full < 1:
        raise ValueError("this is not a hybrid model with both linear and full attention layers")
    half = _dtype_bytes(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    ssm_bytes = ssm * _dtype_bytes(config.get("mamba_ssm_dtype") or "float32")
    return Geometry(linear * (ssm_bytes + conv * half), full * _attention_width(config) * half)
