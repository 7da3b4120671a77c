"""The cache with a host tier and storage, whose loads, fetches and losses reach the manager."""

import logging
import time
from dataclasses import replace
from typing import Any

from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.base_prefix_cache import (
    CacheRequestHandle,
    MatchPrefixParams,
    MatchResult,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import PrefetchOperation
from sglang.srt.mem_cache.kv.layout.state import StateView
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_memory, get_server_args
from torch import Tensor
from typing_extensions import override

from sglang_gdn_cache.core import Match
from sglang_gdn_cache.core.ports import Host
from sglang_gdn_cache.engine.launch import modes
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.tiers.host import HostTier
from sglang_gdn_cache.engine.scheduler.tiers.storage import Storage, install_backends
from sglang_gdn_cache.engine.scheduler.tiers.tree_core import BACKEND, TieredTree
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, Tracker
from sglang_gdn_cache.engine.seams import uses, writes

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.001


class TieredCache(GdnRadixCache):
    """The class of the cache under `--enable-hierarchical-cache`."""

    tree_class = TieredTree
    _ends_an_eviction = False

    def __init__(self, params: CacheInitParams) -> None:
        install_backends()
        super().__init__(replace(params, tree_core_backend=BACKEND))
        self.storage = Storage(self)
        self._matched: Req | None = None
        """The latest request to be matched. SGLang names it to a fetch by its id alone."""

    @override
    @writes(StateView, "host_capacity_bytes")
    def init_hicache(self, server_args: Any, params: CacheInitParams) -> None:
        """Under unified memory, divide the host between KV and states by our own ratio."""
        if self.slots.shares_memory and get_memory().hicache_size:
            # SGLang divides `--hicache-size` as if each pool had all the device's memory.
            storage = self.kv_storage()
            states: StateView
            kv, states = (storage.view(each.name) for each in storage.sub_pools())
            states.host_capacity_bytes = kv.host_capacity_bytes // self.settings.host_kv_ratio
        super().init_hicache(server_args, params)

    def _open_host(self) -> Host:
        self.host = HostTier(self, self.tree, self.ranks)
        logger.info(
            "GDN cache, host: %d tokens of KV and %d states. The eviction policy chooses what "
            "moves there, and --hicache-write-policy only when storage is written.",
            self.host.tokens,
            self.host.slots,
        )
        return self.host

    @override
    def reset(self) -> None:
        """At a flush, also forget what was on its way to storage."""
        super().reset()
        if self._has_started:
            self.host.clear()
            self.storage.flushed()

    @override
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Keep the checkpoint that a request matched on the host, until the request has it."""
        result = super().match_prefix(params)
        if params.req is not None:
            self._matched = params.req
            self.host.wanted = result.best_match_node if result.mamba_host_hit_length else None
        return result

    def _match_of(self, req: Req, take_over: bool) -> Match:
        match = super()._match_of(req, take_over)
        wanted, self.host.wanted = self.host.wanted, None
        return match._replace(on_host=wanted, failed_fetch=self.storage.failure(req, match.depth))

    # The host.

    @override
    def evict_host(self, num_tokens: int, component_type: ComponentType = KV) -> int:
        """Let our policy make the room that SGLang needs on the host for a copy or a fetch."""
        if component_type == KV:
            self.manager.free_host((before := self.host.free_tokens) + num_tokens, 0)
            return self.host.free_tokens - before
        self.manager.free_host(0, (before := self.host.free_slots) + num_tokens)
        return self.host.free_slots - before

    @override
    def _evict_components(self, *args: Any, **kwargs: Any) -> None:
        """Note that SGLang is about to end this eviction with a wait, as it does for write_back."""
        super()._evict_components(*args, **kwargs)
        assert self.cache_controller is not None
        self._ends_an_eviction = self.cache_controller.write_policy == "write_back"

    @override
    def writing_check(self, write_back: bool = False, finish_count: int | None = None) -> None:
        """Skip that wait. The victims' copies are done, and the others are those of later ones."""
        skips, self._ends_an_eviction = self._ends_an_eviction and write_back, False
        if not skips:
            super().writing_check(write_back, finish_count)

    @override
    def _evict_device_walk(self, *args: Any, **kwargs: Any) -> None:
        """Finish our copies, which hold no lock, before SGLang frees nodes of its own choosing."""
        self.host.finish_copies()
        super()._evict_device_walk(*args, **kwargs)

    @override
    def _drain_host_frees(self, host_frees: dict[ComponentType, list[Tensor]]) -> None:
        """Tell the core of the states that have left the host."""
        super()._drain_host_frees(host_frees)
        for node in self.host.take_losses():
            self.manager.left_host(node)

    @override
    def _commit_load_back(self, node_id: int, *args: Any, **kwargs: Any) -> None:
        """Tell the core of a state that the host is bringing back to the device."""
        brings_state = self.tree.lacks_state(node_id)
        super()._commit_load_back(node_id, *args, **kwargs)
        index = self.tree_core.get_component_device_value(node_id, STATE)
        if brings_state and index is not None:
            self.manager.loaded(node_id, self.slots.adopt(index))

    # Storage.

    @override
    @uses(UnifiedRadixCache, "_abandon_attempt", "_raise_if_storage_workers_died")
    def _drop_subtree_no_host(self, node_id: int, tracker: Tracker) -> bool:
        """End storage's holds below a device leaf that has no room on the host, so that it can go.

        Admission has counted that leaf as evictable, so the scheduler would run out of memory.
        """
        if super()._drop_subtree_no_host(node_id, tracker):
            return True
        for request in list(self.ongoing_prefetch):
            self._abandon_attempt(request)
        while self.ongoing_backup:
            time.sleep(_POLL_SECONDS)
            self._raise_if_storage_workers_died()
            self.drain_storage_control_queues()
        return super()._drop_subtree_no_host(node_id, tracker)

    @override
    def attach_storage_backend(
        self, storage_backend: str, *args: Any, **kwargs: Any
    ) -> tuple[bool, str]:
        """Refuse on a running server the storage that start-up refuses."""
        if refusal := modes.storage_refusal(get_server_args(), storage_backend):
            return False, refusal
        return super().attach_storage_backend(storage_backend, *args, **kwargs)

    @override
    def flush_pending_backups(self) -> None:
        """Queue the copies of the checkpoints that the core has chosen to store or to evict."""
        if self.host.to_store:
            self.host.queue_stores(self.storage.open())
        super().flush_pending_backups()
        if self.manager.write_ahead():
            super().flush_pending_backups()

    @override
    def write_backup_storage(self, node_id: int) -> None:
        """Write to storage only while the weights have a known identity."""
        if self.storage.open():
            super().write_backup_storage(node_id)

    @override
    def is_backuped(self, node_id: int) -> bool:
        """Let SGLang fetch below any node, since storage keeps what the host has let go."""
        return self.enable_storage or super().is_backuped(node_id)

    @override
    def prefetch_from_storage(
        self, request: CacheRequestHandle, *args: Any, **kwargs: Any
    ) -> bool | None:
        """Fetch only while the weights have a known identity, and note whom a fetch is for."""
        req = self._matched
        if req is None or req.rid != request.rid or not self.storage.open():
            return None
        if self.requests.of(req).guess is not None:  # A chunk runs at once, or not at all.
            return None
        earlier = self.ongoing_prefetch.get(request)
        decision = super().prefetch_from_storage(request, *args, **kwargs)
        if earlier is None and (ongoing := self.ongoing_prefetch.get(request)) is not None:
            vars(ongoing.operation)["gdn"] = self.requests.of(req)
            self.storage.fetching(req, ongoing.operation)
        return decision

    @override
    def _handle_prefetch_result(self, operation: PrefetchOperation) -> None:
        """Tell the core of a state that storage has brought to the host."""
        super()._handle_prefetch_result(operation)
        if (node := self.host.take_fetched()) is not None:
            depth = operation.storage_start + operation.completed_tokens
            self.manager.fetched(vars(operation)["gdn"], node, depth)
            # The fetch began before a weight update.
            is_outdated = self.storage.is_mixed and self.tree.lacks_state(node)
            if is_outdated and not self.host.is_held(node):
                self.host.drop_from_host(node)
