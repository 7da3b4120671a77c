"""The shapes of SGLang's settings, and of what a scheduler builds its cache from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Protocol

from sglang_gdn_cache.engine.seams.client_shapes import Tokenizer
from sglang_gdn_cache.engine.seams.shapes import (
    CacheParams,
    KvAllocator,
    LayerState,
    shape_of,
)

if TYPE_CHECKING:
    import torch


@shape_of("server_args.ServerArgs")
class ServerArgs(Protocol):
    """Also the shape of a view of them, and of the groups that a server publishes."""

    attn_cp_size: int | None
    attn_dp_size: int | None
    chat_template: str | None
    dcp_size: int
    device: str | None
    disable_mamba_decode_tracking: bool
    disable_overlap_schedule: bool
    disable_radix_cache: bool
    disaggregation_mode: str
    dp_size: int
    enable_cache_report: bool
    enable_deterministic_inference: bool
    enable_hierarchical_cache: bool
    enable_linear_replayssm_spec: bool
    enable_lora: bool | None
    enable_mixed_chunk: bool
    enable_streaming_session: bool
    enable_unified_memory: bool
    hicache_host_memory_mode: str
    hicache_storage_backend: str | None
    hicache_write_policy: str
    hybrid_cache_checkpoints_level: int
    linear_attn_backend: str
    linear_attn_decode_backend: str | None
    linear_attn_prefill_backend: str | None
    linear_attn_verify_backend: str | None
    lora_paths: object
    mamba_max_states_per_path: int | None
    mamba_radix_cache_strategy: str
    max_running_requests: int | None
    optimistic_prefill_attempts: int
    page_size: int | None
    pp_size: int
    radix_cache_backend: str | None
    radix_eviction_policy: str
    speculative_algorithm: str | None
    strip_thinking_cache: bool
    tp_size: int

    def check_server_args(self) -> None: ...


class Variable(Protocol):
    def get(self) -> object: ...


@shape_of("environ.Envs")
class Environment(Protocol):
    SGLANG_MAMBA_CONV_DTYPE: Variable
    SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT: Variable
    SGLANG_RUST_SERVER: Variable


class PretrainedConfig(Protocol):
    architectures: Sequence[str]


@shape_of("configs.model_config.ModelConfig")
class ModelConfig(Protocol):
    hf_config: PretrainedConfig
    hf_text_config: PretrainedConfig
    dtype: torch.dtype
    is_hybrid_swa: bool


@shape_of("layers.attention.linear.utils.LinearAttnBackends")
class LinearKernels(Protocol):
    prefill: Enum
    decode: Enum


@shape_of("mem_cache.memory_pool.MambaPool")
class StatePool(Protocol):
    mamba_cache: LayerState
    """With the layers as each tensor's first dimension."""


@shape_of("mem_cache.kv.state_storage.StateStorage")
class StateStorage(Protocol):
    pool: StatePool
    layer_map: Mapping[int, int]
    own_state: object


class HybridAllocator(KvAllocator, Protocol):
    state: StateStorage


@shape_of("model_executor.model_runner.ModelRunner")
class ModelRunner(Protocol):
    max_running_requests: int


@shape_of("managers.tp_worker.TpModelWorker")
class Worker(Protocol):
    tokenizer: Tokenizer | None
    model_runner: ModelRunner


@shape_of("mem_cache.registry.TreeCacheBuildContext")
class BuildContext(Protocol):
    params: CacheParams
    is_hybrid_ssm: bool
    model_config: ModelConfig
    tp_worker: Worker
