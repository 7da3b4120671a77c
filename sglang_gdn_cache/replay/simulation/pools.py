"""SGLang's own pools and allocators, sized for a model but holding next to no bytes."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.environ import envs
from sglang.srt.mem_cache.allocation import alloc_token_slots
from sglang.srt.mem_cache.kv.build import UnifiedBuildContext, build_unified_pools
from sglang.srt.mem_cache.kv.decl import MHAGeometry, StateGeometry, kv_layer_decls
from sglang.srt.mem_cache.kv.sizing import KVSizingInputs
from sglang.srt.mem_cache.kv.state_policy import StateSlotStrategy
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool
from sglang.srt.runtime_context import (
    get_exec,
    get_memory,
    get_schedule,
    get_server_args,
    mamba_cache_chunk_size,
)

from sglang_gdn_cache.engine.hooks.sizing import stocks_slots_per_request
from sglang_gdn_cache.engine.launch import settings, split
from sglang_gdn_cache.engine.launch.split import Split
from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import Geometry
from sglang_gdn_cache.replay.results import Setup
from sglang_gdn_cache.replay.simulation.allocators import CountedTokens, SharedBudget
from sglang_gdn_cache.replay.traces.trace import MAX_REQUEST_TOKENS

# The smallest entry that SGLang's unified arena lays out: one head of 8 halves, K and V.
_TOKEN_BYTES = 32


@dataclass(frozen=True)
class Pools:
    requests: Any
    allocator: Any
    max_running: int
    max_request_tokens: int

    def grow(self, cache: Any, start: int, count: int) -> torch.Tensor:
        """Allocate KV for `count` more tokens of a sequence that has `start` tokens."""
        page = cache.page_size
        need = (start + count - 1) // page * page - (start - 1) // page * page
        tokens = alloc_token_slots(cache, need) if need else None
        return torch.ones(count, dtype=torch.int64) if tokens is None or page > 1 else tokens


def build_pools(setup: Setup, memory: int, rows: int, longest: int, arena: bool = False) -> Pools:
    """Spend `memory` bytes on KV and states, as the published server arguments ask.

    With `arena`, unified memory is SGLang's own, compaction included: far slower on a CPU.
    """
    mamba = get_exec().mamba
    strategy = StateSlotStrategy(
        extra_buffer=mamba.enable_mamba_extra_buffer,
        overlap=get_schedule().launches_before_result,
        lazy=mamba.enable_mamba_extra_buffer_lazy,
        skip_decode_lock=envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get(),
    )
    width = longest + 8 + get_schedule().page_size
    if arena and get_memory().enable_unified_memory:
        return _arena(setup.geometry, memory, rows, width, strategy)
    return _counted(setup, memory, rows, width, strategy)


def _too_small(geometry: Geometry) -> ReplayError:
    return ReplayError(
        f"The memory cannot hold one request: a state takes {geometry.state_bytes:,} bytes, "
        "and a request up to five. Give a larger --memory."
    )


def state_params(state_floats: int) -> Any:
    shape = Mamba2StateShape(
        conv=[(8, 1)],
        temporal=(1, 1, state_floats - 8),
        **dict.fromkeys(("intermediate_size", "conv_dim", "ssm_state_size", "num_heads"), 1),
        **dict.fromkeys(("head_dim", "state_size", "conv_kernel"), 1),
    )
    dtype = Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
    return Mamba2CacheParams(shape=shape, layers=[0], dtype=dtype)


def empty_kv_pool(requests: Any, page: int, tokens: int | None = None) -> Any:
    """Build a KV pool, by default of one page, which is enough since no forward reads it."""
    return HybridLinearKVPool(
        size=tokens or page,
        dtype=torch.float16,
        page_size=page,
        head_num=1,
        head_dim=8,
        full_attention_layer_ids=[1],
        device="cpu",
        mamba_pool=requests.mamba_pool,
    )


def _separate(setup: Setup, memory: int, per_request: int) -> Split:
    """Size separate pools as SGLang does, or as our cache does where no size is named."""
    schedule, geometry, drafts = get_schedule(), setup.geometry, setup.drafts
    chooses = settings.enabled() and split.names_no_size(get_server_args())
    per_request = stocks_slots_per_request() if chooses else per_request
    ratio, states = schedule.mamba_full_memory_ratio, memory / geometry.state_bytes
    slots = int((states * ratio / (1 + ratio) - 1 - drafts) / (1 + drafts / per_request))
    asked = schedule.max_running_requests
    sizes = Split(slots, min(asked or slots, slots // per_request))
    if not chooses or slots < 1:
        return sizes
    per_slot = split.tokens_per_slot(MAX_REQUEST_TOKENS, setup.has_host)
    wanted = per_slot * geometry.token_bytes / geometry.state_bytes
    return split.choose(sizes, states - _states_in(sizes, drafts), wanted, asked, bool(drafts))


def _states_in(sizes: Split, drafts: int) -> int:
    """A verify keeps a state for each draft and row. One slot and one row are padding."""
    return sizes.slots + 1 + drafts * (sizes.running + 1)


def _counted(setup: Setup, memory: int, rows: int, width: int, strategy: Any) -> Pools:
    per_request, page = strategy.slots_per_request(), get_schedule().page_size
    geometry, drafts = setup.geometry, setup.drafts
    if shared := get_memory().enable_unified_memory:
        running = get_schedule().max_running_requests or rows
        memory -= _states_in(Split(0, running), drafts) * geometry.state_bytes
        slots = memory // geometry.state_bytes
        tokens = (memory - per_request * geometry.state_bytes) // geometry.token_bytes
    else:
        slots, running = sizes = _separate(setup, memory, per_request)
        tokens = (memory - _states_in(sizes, drafts) * geometry.state_bytes) // geometry.token_bytes
    if slots < per_request or tokens < 4 * page:
        raise _too_small(geometry)
    rows = min(rows, running, slots)
    requests = HybridReqToTokenPool(
        size=rows,
        mamba_size=slots,
        mamba_spec_state_size=rows,
        row_width=width,
        device="cpu",
        enable_memory_saver=False,
        cache_params=state_params(16),
        mamba_layer_ids=[0],
        enable_mamba_extra_buffer=strategy.extra_buffer,
        enable_mamba_extra_buffer_lazy=strategy.lazy,
        enable_overlap_schedule=strategy.overlap,
    )
    kv = empty_kv_pool(requests, page)
    if shared:
        allocator: CountedTokens = SharedBudget(geometry, memory, slots, kv, requests)
    else:
        allocator = CountedTokens(tokens, kv, page)
    assert requests.state is not None
    requests.state.bind_routes(kv.layer_router)
    allocator.state = requests.state
    return Pools(requests, allocator, rows, tokens - 2 * page)


def _arena(geometry: Geometry, memory: int, rows: int, width: int, strategy: Any) -> Pools:
    # Shrinking both entries by one factor keeps every allocation decision.
    state_tokens = max(2, round(geometry.state_bytes / geometry.token_bytes))
    params = state_params(state_tokens * _TOKEN_BYTES // 4)
    floor = strategy.slots_per_request()
    tokens = memory // geometry.token_bytes - (floor + 1) * state_tokens
    if tokens < state_tokens:
        raise _too_small(geometry)
    storage = build_unified_pools(
        decls=kv_layer_decls(
            full_layer_ids=[1],
            full_geometry=MHAGeometry(
                head_num=1, head_dim=8, v_head_dim=8, kv_cache_dtype=torch.float16
            ),
            state_layer_ids=[0],
            state_geometry=StateGeometry.of(params),
            checkpoint_interval=mamba_cache_chunk_size(),
        ),
        page_size=1,
        sizing=KVSizingInputs(
            budget_bytes=memory * _TOKEN_BYTES // geometry.token_bytes
            + (rows + 1) * (4 * width + 4 + 8 * strategy.tracking_slots),
            req_to_token_row_width=width,
            state_strategy=strategy,
        ),
        ctx=UnifiedBuildContext(
            device="cpu",
            start_layer=0,
            end_layer=2,
            enable_memory_saver=False,
            need_sort=False,
            max_num_reqs=rows,
            state_cache_params=params,
        ),
    )
    assert storage.allocator.state is not None
    storage.allocator.state.bind_routes(storage.allocator.get_kvcache().layer_router)
    return Pools(
        storage.requests, storage.allocator, storage.sized.max_running_requests, tokens - 2
    )
