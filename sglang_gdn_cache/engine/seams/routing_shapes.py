"""The shapes of what KV events and the choice of a data-parallel rank use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Protocol

from sglang_gdn_cache.engine.seams.shapes import TreeCore, shape_of

if TYPE_CHECKING:
    from array import array


@shape_of("disaggregation.kv_events.BlockStored")
class StoredBlocks(Protocol):
    block_hashes: list[int]
    token_ids: list[int]
    block_size: int
    medium: str | None
    session_id: str | None
    mm_routing_spans: object
    ownership: str | None


@shape_of("mem_cache.events.KVCacheEventRecorder")
class Recorder(Protocol):
    enabled: bool
    dynamo_format: bool

    def enqueue(self, event: object) -> None: ...
    def take(self) -> list[object]: ...


@shape_of("mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface")
class EventCore(TreeCore, Protocol):
    kv_events: Recorder

    def get_last_hash_value(self, node_id: int) -> str | None: ...
    def storage_event_metadata(self, node_id: int) -> Mapping[str, StoredBlocks]: ...


@shape_of("mem_cache.unified_radix_cache.UnifiedRadixCache")
class EventCache(Protocol):
    page_size: int
    tree_core: EventCore
    take_events: Callable[[], list[object]]


@shape_of("server_args.ServerArgs")
class RoutingArgs(Protocol):
    disaggregation_mode: str
    kv_events_config: str | None
    load_balance_method: str


@shape_of("managers.io_struct.TokenizedGenerateReqInput")
class Tokenized(Protocol):
    input_ids: array[int] | None
    cache_salt: str | None
    extra_key: str | None
    lora_id: str | None
    routed_dp_rank: int | None


@shape_of("managers.data_parallel_controller.DPBudget")
class RankLoads(Protocol):
    total_requests: list[int]


@shape_of("managers.data_parallel_controller.DataParallelController")
class Controller(Hashable, Protocol):
    server_args: RoutingArgs
    """As the operator gave them."""
    dp_budget: RankLoads
    round_robin_counter: int

    def refresh_load_budget(self) -> None: ...
    def _routable_workers(self) -> list[int]: ...
