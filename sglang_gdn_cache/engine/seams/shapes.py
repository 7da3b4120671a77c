"""The SGLang objects that the scheduler side touches, each with just the members that it uses.

mypy holds our code to these, and `check` holds SGLang to them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from array import array

    from torch import Tensor
    from torch.distributed import ProcessGroup

SHAPES: dict[type, tuple[str, ...]] = {}
"""Each protocol, with the classes of SGLang that must fit it."""

_T = TypeVar("_T", bound=type)


def shape_of(*classes: str) -> Callable[[_T], _T]:
    def register(protocol: _T) -> _T:
        SHAPES[protocol] = tuple(f"sglang.srt.{name}" for name in classes)
        return protocol

    return register


Component = int
"""A member of SGLang's `ComponentType`."""
Tracker = dict[Component, int]


class Event(Protocol): ...


class Stream(Protocol):
    def wait_event(self, event: Event) -> None: ...
    def wait_stream(self, stream: Stream) -> None: ...


@shape_of("sampling.sampling_params.SamplingParams")
class SamplingParams(Protocol):
    max_new_tokens: int
    custom_params: object


@shape_of("managers.req.ReqKvInfo")
class ReqKv(Protocol):
    req_pool_idx: int
    kv_committed_len: int
    cache_protected_len: int
    holds_kv: bool
    holds_mamba: bool
    mamba_pool_idx: Tensor | None
    mamba_cow_src_index: Tensor | None
    mamba_needs_clear: bool
    mamba_next_track_idx: int | None


@shape_of("observability.req_time_stats.SchedulerReqTimeStats")
class TimeStats(Protocol):
    wait_queue_entry_time: float


@shape_of("session.session_controller.Session")
class Session(Protocol):
    streaming: bool

    def finish_req(self, req: Req) -> None: ...
    def abort_req(self) -> None: ...


@shape_of("managers.req.Req")
class Req(Protocol):
    rid: str
    origin_input_ids: array[int]
    full_untruncated_fill_ids: array[int]
    sampling_params: SamplingParams
    extra_key: str | None
    cache_salt: str | None
    _user_cache_salt: str | None
    lora_id: str | None
    kv: ReqKv
    seqlen: int
    prefix_len: int
    host_hit_length: int
    last_node: int
    lock: object
    retracted_stain: bool
    return_logprob: bool
    logprob_start_len: int
    skip_radix_cache_insert: bool
    bidir_prefix_len: int
    beam_group: object
    output_ids: array[int]
    priority: int
    time_stats: TimeStats
    session: Session | None
    inherits_session_context: bool
    finished_reason: object

    def finished(self) -> bool: ...
    def owned_kv_len(self) -> int: ...
    def refresh_fill_ids(self) -> None: ...
    def needs_host_load_back(self) -> bool: ...
    def init_next_round_input(
        self, tree_cache: object, cow_mamba: bool | None = None, *, defer_cow_slot: bool
    ) -> None: ...


@shape_of("model_executor.forward_batch_info.ForwardMode")
class ForwardMode(Protocol):
    def is_decode(self) -> bool: ...
    def is_target_verify(self) -> bool: ...


@shape_of("managers.schedule_batch.ScheduleBatch")
class Batch(Protocol):
    reqs: list[Req]
    tree_cache: object
    forward_mode: ForwardMode
    prefix_lens: list[int]
    extend_lens: list[int]
    req_pool_indices: Tensor
    mamba_cow_src_indices: Tensor | None
    mamba_cow_dst_indices: Tensor | None
    mamba_clear_indices: Tensor | None
    mamba_track_mask: Tensor | None
    mamba_track_indices: Tensor | None
    mamba_track_seqlens: Tensor | None
    mamba_track_seqlens_cpu: list[int] | None
    mamba_prefill_track_mask_cpu: list[bool] | None


@shape_of("mem_cache.memory_pool.HybridReqToTokenPool", "mem_cache.kv.requests.RequestTable")
class RequestTable(Protocol):
    device: str
    state_sub_pool: str
    enable_mamba_extra_buffer: bool
    req_index_to_mamba_index_mapping: Tensor
    req_index_to_mamba_ping_pong_track_buffer_mapping: Tensor


@shape_of("mem_cache.allocator.mamba.MambaSlotAllocator")
class StateSlots(Protocol):
    size: int

    def alloc(self, need_size: int) -> Tensor | None: ...
    def free(self, free_index: Tensor) -> None: ...
    def slots_fit(self, count: int) -> bool: ...
    def available_size(self) -> int: ...
    def schedulable_available_size(self) -> int: ...


class SubPool(Protocol):
    entry_bytes: int

    def allocated_count(self) -> int: ...


class IdSpace(Protocol):
    def ids(self, ids: Tensor, /) -> Tensor: ...


@shape_of("mem_cache.allocator.TokenToKVPoolAllocator")
class KvAllocator(Protocol):
    size: int
    state_slots: StateSlots
    pools_share_memory: bool
    page_size: int

    def available_size(self) -> int: ...
    def state_ids(self, sub_pool: str) -> IdSpace: ...


@shape_of("mem_cache.memory_pool.HybridLinearKVPool")
class KvPool(Protocol):
    def get_kv_size_bytes(self) -> int | tuple[int, int]: ...


class SeparateAllocator(KvAllocator, Protocol):
    def get_kvcache(self) -> KvPool: ...


class UnifiedAllocator(KvAllocator, Protocol):
    mamba_allocator: SubPool
    full_attn_allocator: SubPool

    def state_slots_fit_in_place(self, count: int) -> bool: ...


@shape_of("mem_cache.cache_init_params.CacheInitParams")
class CacheParams(Protocol):
    page_size: int
    req_to_token_pool: RequestTable
    token_to_kv_pool_allocator: KvAllocator


@shape_of("mem_cache.base_prefix_cache.MatchPrefixParams")
class MatchParams(Protocol):
    key: Sequence[int]
    req: Req | None
    cow_mamba: bool


@shape_of("mem_cache.base_prefix_cache.MatchResult")
class MatchResult(Protocol):
    full_kv_hit_length: int


@shape_of("mem_cache.base_prefix_cache.InsertParams")
class InsertParams(Protocol):
    key: Sized
    mamba_value: Tensor | None
    allow_missing_mamba: bool


@shape_of("mem_cache.base_prefix_cache.InsertResult")
class InsertResult(Protocol):
    mamba_exist: bool
    prefix_len: int


@shape_of("mem_cache.base_prefix_cache.DecLockRefParams")
class Receipt(Protocol):
    skipped_lock_components: Sequence[Component]


@shape_of("mem_cache.base_prefix_cache.IncLockRefResult")
class Locked(Protocol):
    def to_dec_params(self) -> Receipt: ...


@shape_of("mem_cache.unified_cache.unified_tree_core_interface.TreePathNodeInfo")
class PathNode(Protocol):
    node_id: int
    num_children: int


@shape_of("mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface")
class TreeCore(Protocol):
    def get_parent_node_id(self, node_id: int) -> int | None: ...
    def get_component_device_value(
        self, node_id: int, component_type: Component
    ) -> Tensor | None: ...
    def collect_path_info(self, end_node_ids: list[int]) -> Sequence[Sequence[PathNode]]: ...
    def inc_lock_ref(self, node_id: int, skip_lock_components: Sequence[Component]) -> Locked: ...
    def dec_lock_ref(self, node_id: int, params: Receipt) -> object: ...
    def evict_excess_path_states(
        self, tail_node_id: int, device_frees: object, host_frees: object, cache_actions: object
    ) -> None: ...


@shape_of("mem_cache.unified_cache.components.mamba.MambaComponent")
class StateComponent(Protocol):
    prepare_for_caching_req: Callable[..., int]
    cleanup_after_caching_req: Callable[..., None]
    _free_mamba_value: Callable[[Tensor], None]


@shape_of("mem_cache.l2_transfer.L2TransferEngine")
class TransferEngine(Protocol):
    host_to_device_stream: Stream


@shape_of("managers.cache_controller.HiCacheAck")
class Ack(Protocol):
    finish_event: Event


@shape_of("mem_cache.pool_host.group.HostPoolGroup")
class HostPools(Protocol):
    size: int


@shape_of("managers.cache_controller.HiCacheController")
class CacheController(Protocol):
    mem_pool_host: HostPools
    l2_transfer_engine: TransferEngine


@shape_of("mem_cache.unified_radix_cache.UnifiedRadixCache")
class RankGroups(Protocol):
    tp_group: ProcessGroup | None
    tp_world_size: int
    pp_group: ProcessGroup | None
    pp_rank: int
    pp_size: int
    pp_sync_window: int
    """How many steps a pipeline stage may have under way."""


@shape_of("mem_cache.unified_radix_cache.UnifiedRadixCache")
class TreeCache(RankGroups, Protocol):
    page_size: int
    tree_core: TreeCore
    components: Mapping[Component, StateComponent]
    req_to_token_pool: RequestTable
    token_to_kv_pool_allocator: KvAllocator
    cache_controller: CacheController | None
    linker: object
    session: object
    ongoing_load_back: Mapping[int, object]
    _fenced_write_acks: Sequence[Ack]
    enable_storage: bool

    def __init__(self, params: CacheParams) -> None: ...
    def reset(self) -> None: ...
    def match_prefix(self, params: MatchParams) -> MatchResult: ...
    def checkpoint_into_tree(self, req: Req, *, up_to: int) -> None: ...
    def claim_kv_row(self, req: Req) -> bool: ...
    def is_root(self, node_id: int) -> bool: ...
    def lock(self, node_id: int, skip_lock_components: Sequence[Component] = ()) -> object: ...
    def unlock(self, lock: object) -> None: ...
    def inc_lock_ref(
        self, node_id: int, skip_lock_components: Sequence[Component] = ()
    ) -> Locked: ...
    def dec_lock_ref(self, node_id: int, params: Receipt, skip_swa: bool = False) -> object: ...
    def evict(self, params: object) -> object: ...
    def sanity_check(self) -> None: ...
    def full_evictable_size(self) -> int: ...
    def mamba_evictable_size(self, include_pinned: bool = True) -> int: ...
    def mamba_protected_size(self) -> int: ...
    def _pool_available(self, component_type: Component) -> int: ...
    def _apply_cache_action(self, action: object) -> None: ...
    def _apply_eviction_result(self, result: object) -> None: ...
    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> object: ...
    def _evict_components(
        self,
        request_by_type: Tracker,
        tracker: Tracker,
        *,
        demand: Tracker | None = None,
        satisfied: Callable[[], bool] | None = None,
    ) -> None: ...


@shape_of("mem_cache.prefill_budget.PrefillBudget")
class Budget(Protocol):
    def state_slots_fit(self, state_slots: int) -> bool: ...


@shape_of("managers.scheduler_components.prefill_admission.PrefillAdder")
class Adder(Protocol):
    page_size: int
    can_run_list: list[Req]
    new_chunked_req: Req | None
    memory_budget: Budget
    waiting_queue_len: int

    def add_one_req(
        self, req: Req, has_chunked_req: bool, truncation_align_size: int | None
    ) -> object: ...
    def add_chunked_req(self, req: Req, truncation_align_size: int | None = None) -> Req | None: ...
    def budget_state(self) -> object: ...
    def batch_is_full_after_rejection(self, req: Req) -> bool: ...
    def floor_chunked_tokens(self, trunc_len: int, remaining: int) -> int: ...
    def _state_slots_for_req(self, req: Req, *, include_host_hit: bool = False) -> int: ...


@shape_of("managers.scheduler.Scheduler")
class Scheduler(Protocol):
    tree_cache: object
    schedule_stream: Stream
    forward_stream: Stream


@shape_of("model_executor.forward_batch_info.ForwardBatch")
class ForwardBatch(Protocol):
    forward_mode: ForwardMode
    extend_seq_lens_cpu: Sequence[int]


@shape_of("layers.radix_linear_attention.RadixLinearAttention")
class LinearLayer(Protocol):
    layer_id: int


@shape_of("mem_cache.memory_pool.MambaPool.State")
class LayerState(Protocol):
    conv: Sequence[Tensor]
    temporal: Tensor


@shape_of("layers.attention.mamba.mamba2_metadata.ForwardMetadata")
class ForwardMetadata(Protocol):
    mamba_cache_indices: Tensor


@shape_of("layers.attention.linear.gdn_prefill_graph.GDNPrefillGraphMetadata")
class GraphMetadata(Protocol):
    num_tokens: int
    cache_indices: Tensor


@shape_of("layers.attention.linear.gdn_backend.GDNKernelDispatcher")
class ScanKernels(Protocol):
    extend_uses_state_checkpoints: bool


@shape_of("layers.attention.linear.gdn_backend.GDNAttnBackend")
class GdnBackend(Protocol):
    is_draft_worker: bool
    forward_metadata: ForwardMetadata
    prefill_graph_metadata: GraphMetadata | None
    kernel_dispatcher: ScanKernels

    def state_layer_cache(self, layer_id: int) -> LayerState: ...
