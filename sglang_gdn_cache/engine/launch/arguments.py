"""The fields of SGLang's `ServerArgs` that we read. SGLang adds them too late for mypy to see."""

from typing import Protocol


class Arguments(Protocol):
    """The settings as the operator gave them, or a view of them as SGLang resolves them."""

    attn_cp_size: int | None
    attn_dp_size: int | None
    dcp_size: int
    device: str | None
    disable_overlap_schedule: bool
    disable_radix_cache: bool
    disaggregation_mode: str
    dp_size: int
    enable_deterministic_inference: bool
    enable_hi_engram: bool
    enable_hierarchical_cache: bool
    enable_linear_replayssm_spec: bool
    enable_lora: bool | None
    enable_mixed_chunk: bool
    enable_paged_experts: bool
    enable_streaming_session: bool
    enable_unified_memory: bool
    hicache_host_memory_mode: str
    hicache_storage_backend: str | None
    hicache_write_policy: str
    kt_weight_path: str | None
    linear_attn_backend: str
    load_balance_method: str
    lora_paths: object
    mamba_full_memory_ratio: float | None
    mamba_max_states_per_path: int | None
    mamba_radix_cache_strategy: str
    max_mamba_cache_size: int | None
    max_running_requests: int | None
    max_total_tokens: int | None
    offload_group_size: int
    optimistic_prefill_attempts: int
    page_size: int | None
    pp_size: int
    radix_cache_backend: str | None
    radix_eviction_policy: str
    speculative_algorithm: str | None
    tp_size: int
