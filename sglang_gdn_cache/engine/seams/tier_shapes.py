"""The shapes of what the host tier and storage use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from sglang_gdn_cache.engine.seams.shapes import (
    Ack,
    CacheController,
    CacheParams,
    Component,
    Tracker,
    TreeCache,
    shape_of,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_CORE = "mem_cache.unified_cache.unified_tree_core"


@shape_of("mem_cache.radix_cache.RadixKey")
class Key(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, idx: slice) -> Key: ...
    def child_key(self, page_size: int) -> object: ...


@shape_of("mem_cache.unified_cache.components.base.ComponentData")
class NodeData(Protocol):
    value: Tensor | None
    host_value: Tensor | None
    host_lock_ref: int


@shape_of(f"{_CORE}.UnifiedTreeNode")
class TreeNode(Protocol):
    id: int
    key: Key
    parent: TreeNode
    children: Mapping[object, TreeNode]
    component_data: Sequence[NodeData]
    evicted: bool
    backuped: bool
    write_back_queued: bool
    write_through_pending_id: int | None


@shape_of("mem_cache.unified_cache.components.mamba.MambaComponent")
class TreeComponent(Protocol):
    component_type: Component


@shape_of("mem_cache.unified_cache.unified_tree_core_interface.BaseEvictionResult")
class Freed(Protocol):
    device_frees: object
    host_frees: object
    cache_actions: object
    tracker: Tracker


@shape_of("mem_cache.base_prefix_cache.InsertResult")
class HostInsert(Protocol):
    inserted_host_node: int | None


class PythonTreeCore(Protocol):
    """Its methods are in the table of seams."""

    page_size: int
    components_by_type: Mapping[Component, TreeComponent]
    evictable_device_leaves: set[TreeNode]
    evictable_host_leaves: set[TreeNode]
    full_host_duplicates: dict[int, TreeNode]
    _node_arena: Mapping[int, TreeNode]

    def reset(self) -> None: ...
    def node_by_id(self, node_id: int) -> TreeNode: ...
    def insert_host(self, node_id: int, key: Key, *args: object, **more: object) -> HostInsert: ...
    def _build_backup_spec(self, node: TreeNode) -> tuple[Tensor, object]: ...
    def _update_evictable_leaf_sets(self, node: TreeNode) -> None: ...
    def _can_reclaim_full_host_duplicate(self, node: TreeNode) -> bool: ...
    def _release_full_host_duplicate(self, node: TreeNode, *results: object) -> None: ...
    def _evict_host_leaf(self, node: TreeNode, *results: object) -> None: ...
    def _delete_unbacked_device_leaf(self, node: TreeNode, *results: object) -> None: ...
    def _evict_component_and_detach_lru(
        self,
        node: TreeNode,
        comp: TreeComponent,
        device_frees: object,
        host_frees: object,
        cache_actions: object,
        target: int = ...,
        tracker: object = None,
    ) -> object: ...


@shape_of("mem_cache.base_prefix_cache.MatchResult")
class HostMatch(Protocol):
    best_match_node: int
    mamba_host_hit_length: int


@shape_of("managers.cache_controller.HiCacheAck")
class WriteAck(Ack, Protocol):
    node_ids: Sequence[int]


@shape_of("mem_cache.pool_host.base.HostKVCache")
class HostPool(Protocol):
    size: int
    size_per_token: int
    page_size: int
    layout: str
    dtype: object
    storage_format_tag: str | None

    def available_size(self) -> int: ...


@shape_of("mem_cache.pool_host.mamba.MambaPoolHost")
class StatePool(Protocol):
    temporal_dtype: object
    temporal_state_shape: object
    conv_state_shapes: object


@shape_of("mem_cache.pool_host.group.PoolEntry")
class PoolEntry(Protocol):
    name: str
    host_pool: HostPool


@shape_of("mem_cache.pool_host.group.HostPoolGroup")
class PoolGroup(Protocol):
    entries: Sequence[PoolEntry]

    def get_pool(self, name: str) -> HostPool: ...


@shape_of("managers.cache_controller.HiCacheController")
class StorageController(CacheController, Protocol):
    write_policy: str
    storage_backend: object


@shape_of("mem_cache.base_prefix_cache.CacheRequestHandle")
class Handle(Protocol):
    rid: str


@shape_of("mem_cache.hybrid_cache.hybrid_cache_controller.PrefetchOperation")
class Fetch(Protocol):
    all_hash_values: list[str] | None
    storage_start: int
    storage_hit_count: int
    completed_tokens: int


@shape_of("mem_cache.unified_radix_cache._OngoingPrefetch")
class OngoingFetch(Protocol):
    operation: Fetch


@shape_of("mem_cache.kv.layout.state.StateView")
class PoolView(Protocol):
    host_capacity_bytes: int


@shape_of("mem_cache.kv.storage.StorageSubPool")
class NamedPool(Protocol):
    name: str


@shape_of("mem_cache.kv.storage.KVStorage")
class UnifiedStorage(Protocol):
    def view(self, sub_pool: str) -> PoolView: ...
    def sub_pools(self) -> Sequence[NamedPool]:
        """The KV first."""


class HostCache(TreeCache, Protocol):
    """Its methods are in the table of seams."""

    cache_controller: StorageController
    host_pool_group: PoolGroup
    prefetch_threshold: int
    ongoing_write_through: Mapping[int, object]
    ongoing_prefetch: Mapping[Handle, OngoingFetch]
    _fenced_write_acks: Sequence[WriteAck]

    def init_hicache(self, server_args: object, params: CacheParams) -> None: ...
    def attach_storage_backend(
        self, storage_backend: str, *args: object, **more: object
    ) -> tuple[bool, str]: ...
    def kv_storage(self) -> UnifiedStorage: ...
    def is_backuped(self, node_id: int) -> bool: ...
    def flush_pending_backups(self) -> None: ...
    def writing_check(self, write_back: bool) -> None: ...
    def write_backup_storage(self, node_id: int) -> None: ...
    def prefetch_from_storage(self, request: Handle, *args: object, **more: object) -> object: ...
    def _handle_prefetch_result(self, operation: Fetch) -> None: ...
    def _execute_and_commit_kv_backup(self, action: object, write_back: bool) -> int | None: ...
    def _queue_write_through_backup(self, action: object) -> None: ...
    def _can_fence_write_back_on_streams(self) -> bool: ...
    def _fence_write_back_on_streams(self) -> None: ...
    def _demote(self, node_id: int, tracker: Tracker) -> None: ...
    def _drain_host_frees(self, host_frees: object) -> None: ...
    def _commit_load_back(
        self, node_id: int, device_indices: Tensor, kv_xfer: object, comp_xfers: object
    ) -> None: ...


@shape_of("mem_cache.hicache_storage.PoolTransferResult")
class Found(Protocol):
    kv_hit_pages: int


@shape_of("mem_cache.hicache_storage.PoolTransfer")
class Transfer(Protocol):
    name: str
    keys: Sequence[str] | None


@shape_of(
    "mem_cache.storage.file.lru_file_evictor.LRUFileEvictor",
    "mem_cache.storage.fast_file.lru_file_evictor.LRUFileEvictor",
)
class FileEvictor(Protocol):
    min_free_bytes: int

    def reserve(self, suffixed_key: str, value_bytes: int) -> bool: ...
    def commit(self, suffixed_key: str) -> None: ...
    def abort(self, suffixed_key: str) -> None: ...
    def touch(self, suffixed_key: str, tensor_path: str) -> None: ...


@shape_of("mem_cache.hicache_storage.MetadataCache")
class KnownFiles(Protocol):
    def remove(self, key: str) -> None: ...


@shape_of("mem_cache.hicache_storage.HiCacheFile")
class FileBackend(Protocol):
    file_path: str
    config_suffix: str
    tp_config_suffix: str
    metadata_cache: KnownFiles | None
    _evictor: FileEvictor

    def __init__(self, storage_config: object) -> None: ...
    def exists(self, key: str) -> bool: ...
    def get(self, key: str, target_location: Tensor) -> object: ...
    def set(self, key: str, value: Tensor) -> bool: ...
    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: object, extra_info: object
    ) -> Found: ...
    def batch_set_v2(
        self, transfers: Sequence[Transfer], extra_info: object
    ) -> Mapping[str, Sequence[bool]]: ...
    def _get_suffixed_key(self, key: str) -> str: ...


@shape_of("mem_cache.storage.fast_file.fast_file_store.HiCacheFastFile")
class FastBackend(Protocol):
    storage_root: str

    def __init__(self, storage_config: object, mem_pool_host: object) -> None: ...
    def _read_page_buffers(self, key: str, buffers: Sequence[memoryview]) -> bool: ...
    def _write_page_buffers(self, key: str, buffers: Sequence[memoryview]) -> tuple[bool, int]: ...


class MooncakeClient(Protocol):
    def get_size(self, key: str) -> int: ...
    def remove(self, key: str, force: bool) -> int: ...


@shape_of("mem_cache.storage.mooncake_store.mooncake_store.MooncakeStore")
class MooncakeBackend(Protocol):
    store: MooncakeClient

    def __init__(self, storage_config: object, mem_pool: object) -> None: ...
    def register_buffer(self, tensor: Tensor) -> None: ...
    def _tag_keys(self, keys: Sequence[str]) -> list[str]: ...
    def _put_batch_zero_copy_impl(
        self,
        key_strs: Sequence[str],
        buffer_ptrs: Sequence[Sequence[int]],
        buffer_sizes: Sequence[Sequence[int]],
        group_ids: Sequence[str] | None,
        session_ids: Sequence[str] | None,
    ) -> list[int]: ...
    def _get_batch_zero_copy_impl(
        self,
        key_strs: Sequence[str],
        buffer_ptrs: Sequence[Sequence[int]],
        buffer_sizes: Sequence[Sequence[int]],
    ) -> list[int]: ...


@shape_of("lora.lora_registry.LoRARef")
class Adapter(Protocol):
    lora_id: str
    lora_path: str


@shape_of("lora.lora.LoRALayer")
class AdapterLayer(Protocol):
    weights: Mapping[str, Tensor]


@shape_of("lora.lora.LoRAAdapter")
class LoadedAdapter(Protocol):
    scaling: float
    layers: Sequence[AdapterLayer]
    embedding_layers: Mapping[str, Tensor]
    added_tokens_embeddings: Mapping[str, Tensor]


@shape_of("lora.lora_manager.LoRAManager")
class AdapterManager(Protocol):
    loras: Mapping[str, LoadedAdapter]


class ConfigFile(Protocol):
    def to_dict(self) -> dict[str, object]: ...


class DescribedModel(Protocol):
    hf_config: ConfigFile
    dtype: object


@shape_of("model_executor.model_runner.ModelRunner")
class LoadedRunner(Protocol):
    model: Module
    model_config: DescribedModel
    device: str
    lora_manager: AdapterManager


@shape_of("managers.tp_worker.TpModelWorker")
class LoadedWorker(Protocol):
    model_runner: LoadedRunner


@shape_of("server_args.ServerArgs")
class WeightPlaces(Protocol):
    kt_weight_path: str | None
    enable_paged_experts: bool
    offload_group_size: int


class PauseState(Protocol):
    paused: bool


@shape_of("managers.scheduler.Scheduler")
class UpdatedScheduler(Protocol):
    tree_cache: object
    pause_state: PauseState
    weight_updater: Updater


@shape_of("managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager")
class Updater(Protocol):
    scheduler: UpdatedScheduler
    tp_worker: LoadedWorker
    offload_tags: set[str]
    flush_cache: Callable[..., bool]
    is_fully_idle: Callable[..., bool]
    _session: object

    def _select_runners(self) -> Sequence[tuple[str, LoadedRunner]]: ...


@shape_of("managers.io_struct.CheckWeightsReqInput")
class WeightCheck(Protocol):
    action: str


@shape_of("mem_cache.radix_cache.RadixKey")
class NamespacedKey(Protocol):
    extra_key: str | None


class TreeChoice(CacheParams, Protocol):
    tree_core_backend: str | None
