"""The sizes of a model's recurrent state and KV, from a preset or a config.json."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.objects import read_object

_LEAST_WEIGHT_BYTES = 1 << 17
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_ID_BYTES = 8
KV_DTYPES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
SSM_DTYPES = _DTYPE_BYTES


@dataclass(frozen=True)
class Geometry:
    """The bytes of one state and of one token's KV, summed over one replica's GPUs."""

    state_bytes: int
    token_bytes: int


class Replicated(NamedTuple):
    """What Qwen4 adds to a state and to a token, and every rank holds whole."""

    windows: int = 0
    """The elements in the conv windows of the per-layer embeddings."""
    ngram: int = 0
    """The token ids that a state keeps."""
    index_keys: int = 0
    """The elements for each token in the index of one layer's sparse attention."""


class Work(NamedTuple):
    """What the time of a forward depends on."""

    parameters: float
    active_parameters: float
    """Those that one token uses."""
    layers: int
    query_width: int
    """The elements of one token's queries, summed over the attention layers."""


@dataclass(frozen=True)
class Model:
    """The elements in one state and in one token's KV, summed over all layers."""

    ssm: int
    conv: int
    kv: int
    kv_heads: int
    """The number of KV heads, or 1 for latent attention. Further ranks hold copies."""
    attention_layers: int
    dtype_bytes: int = 2
    ssm_bytes: int = 4
    replicated: Replicated = field(default_factory=Replicated)
    weight_bytes: int | None = field(default=None, compare=False)
    work: Work | None = field(default=None, compare=False)
    """None if the config lacks the sizes."""

    def geometry(
        self,
        tp_size: int = 1,
        kv_dtype: str = "auto",
        ssm_dtype: str | None = None,
        has_draft: bool = False,
        index_dtype: str = "auto",
    ) -> Geometry:
        """Return the sizes on `tp_size` ranks. An MTP draft has the KV of one more layer."""
        if max(tp_size, self.kv_heads) % min(tp_size, self.kv_heads):
            raise ReplayError(
                f"--tp-size {tp_size} must divide the model's {self.kv_heads} KV heads, "
                "or be a multiple of them."
            )
        ssm_bytes = SSM_DTYPES[ssm_dtype] if ssm_dtype else self.ssm_bytes
        kv_bytes = KV_DTYPES.get(kv_dtype, self.dtype_bytes)
        copies = max(1, tp_size // self.kv_heads)
        kv = self.kv + has_draft * self.kv // self.attention_layers
        windows, ngram, index_keys = (tp_size * each for each in self.replicated)
        index = (self.attention_layers + has_draft) * index_keys * KV_DTYPES.get(index_dtype, 2)
        return Geometry(
            self.ssm * ssm_bytes + (self.conv + windows) * self.dtype_bytes + ngram * _ID_BYTES,
            kv * kv_bytes * copies + index,
        )


def _preset(
    elements: tuple[int, int, int],
    heads: tuple[int, int],
    layers: tuple[int, int],
    *billions: float,
) -> Model:
    """Describe a preset, whose weights take two bytes each.

    `heads` are the KV heads and one layer's query width, `layers` counts those with attention and
    all, and `billions` the parameters and, with experts, the active ones.
    """
    work = Work(billions[0] * 1e9, billions[-1] * 1e9, layers[1], layers[0] * heads[1])
    return Model(*elements, heads[0], layers[0], weight_bytes=round(billions[0] * 2e9), work=work)


PRESETS = {
    "qwen3-next-80b": _preset((18_874_368, 884_736, 12_288), (2, 4096), (12, 48), 80, 3),
    "qwen3.5-0.8b": _preset((4_718_592, 331_776, 6_144), (2, 2048), (6, 24), 0.8),
    "qwen3.5-27b": _preset((37_748_736, 1_474_560, 32_768), (4, 6144), (16, 64), 27),
    "qwen3.5-35b-a3b": _preset((15_728_640, 737_280, 10_240), (2, 4096), (10, 40), 35, 3),
    "qwen3.5-397b-a17b": _preset((47_185_920, 1_658_880, 15_360), (2, 8192), (15, 60), 397, 17),
    # Its n-gram table has 51 billion more, which SGLang keeps on the host by default.
    "qwen3.8-flash-next": replace(
        _preset((28_311_552, 1_105_920, 12_288), (2, 6144), (12, 48), 125, 6),
        replicated=Replicated(92_160, 2, 32),
    ),
    "kimi-linear": _preset((10_485_760, 737_280, 4_032), (1, 5120), (7, 27), 48, 3),
    "nemotron-3-nano": _preset((12_058_624, 423_936, 3_072), (2, 4096), (6, 52), 30, 3),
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


def _work(config: dict[str, Any], linear: int, full: int, channels: int) -> Work:
    """Estimate the parameters from the sizes of the projections, apart from the embeddings."""
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    queries = heads * _size(config, "head_dim") if config.get("head_dim") else hidden
    # A linear layer's gate and output are together about as wide as its conv.
    mixers = hidden * (linear * 2 * channels + full * (3 * queries + _attention_width(config)))
    layers = mlps = linear + full
    matrices = 3
    if "mamba_num_heads" in config:  # Its MLPs are layers of their own, and have no gate.
        layers = len(config.get("layers_block_type") or config["hybrid_override_pattern"])
        mlps, matrices = layers - mlps, 2
    if experts := next(filter(config.get, ("num_experts", "n_routed_experts")), None):
        chosen = (
            "num_experts_per_token" if "linear_attn_config" in config else "num_experts_per_tok"
        )
        # One more expert is shared.
        counts, width = (
            (_size(config, experts) + 1, _size(config, chosen) + 1),
            "moe_intermediate_size",
        )
    else:
        counts, width = (1, 1), "intermediate_size"
    stored, active = (mixers + n * mlps * matrices * hidden * _size(config, width) for n in counts)
    return Work(max(stored, active), active, layers, full * queries)


def _replicated(config: dict[str, Any]) -> Replicated:
    windows = ngram = index_keys = 0
    if layers := config.get("ple_layer_ids"):
        if not isinstance(layers, list) or not all(isinstance(each, int) for each in layers):
            raise ValueError("ple_layer_ids must be a list of integers")
        ngram = _size(config, "ngram_size") - 1
        taps = (_size(config, "ple_conv_kernel_size") - 1) * (ngram + 1)
        windows = len(set(layers)) * _size(config, "hidden_size", "hc_count") * taps
    if config.get("indexer_compress_ratio"):
        keys = _size(config, "indexer_kv_heads", "indexer_head_dim")
        index_keys = keys // _size(config, "indexer_compress_ratio")
    return Replicated(windows, ngram, index_keys)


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
        channels = 3 * _size(kda, "num_heads", "head_dim")
        conv = channels * (_size(kda, "short_conv_kernel_size") - 1)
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
    replicated, work = _replicated(config), None
    with suppress(ValueError):
        work = _work(config, linear, full, channels)
    return Model(
        linear * ssm,
        linear * conv,
        full * _attention_width(config),
        1 if config.get("kv_lora_rank") else _size(config, "num_key_value_heads"),
        full,
        _dtype_bytes(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        _dtype_bytes(ssm_dtype or "float32"),
        replicated,
        None if replicated.ngram else weight_bytes,
        work,
    )
