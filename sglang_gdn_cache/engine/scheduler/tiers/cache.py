"""SGLang's tree with a host tier and storage, whose loads, fetches and losses reach the core."""

import copy
import logging
from typing import TYPE_CHECKING, cast

from sglang.srt.runtime_context import get_memory, get_server_args
from torch import Tensor

from sglang_gdn_cache.core.eviction.tiers import TieredVictims
from sglang_gdn_cache.core.reporting.reasons import Loss, Reason, Tier
from sglang_gdn_cache.engine.launch import modes
from sglang_gdn_cache.engine.launch.settings import Settings
from sglang_gdn_cache.engine.scheduler.eviction import EvictingCache
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.scheduler.tiers.host import HostTier
from sglang_gdn_cache.engine.scheduler.tiers.storage import Storage, install_backends
from sglang_gdn_cache.engine.scheduler.tiers.tree_core import BACKEND, TieredTreeCore
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE
from sglang_gdn_cache.engine.seams.shapes import CacheParams, Component, Req
from sglang_gdn_cache.engine.seams.tier_shapes import Fetch, Handle, HostMatch, TreeChoice

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.tier_shapes import HostCache
else:
    HostCache = object

logger = logging.getLogger(__name__)


class TieredCache(EvictingCache, HostCache):
    """Without a host tier, it changes nothing."""

    requests: Requests
    settings: Settings
    host: HostTier | None = None
    _matched: Req | None = None
    """The latest request to be matched. SGLang names it to a fetch by its id alone."""

    def __init__(self, params: CacheParams) -> None:
        if get_memory().enable_hierarchical_cache:
            params = copy.copy(params)
            cast(TreeChoice, params).tree_core_backend = BACKEND
            install_backends()
        super().__init__(params)
        self.storage = Storage(self)

    def init_hicache(self, server_args: object, params: CacheParams) -> None:
        assert self.host is not None
        if self.slots.shares_memory and get_memory().hicache_size:
            # SGLang divides `--hicache-size` as if each pool had all the device's memory.
            storage = self.kv_storage()
            kv, states = (storage.view(each.name) for each in storage.sub_pools())
            states.host_capacity_bytes = kv.host_capacity_bytes // self.settings.host_kv_ratio
        super().init_hicache(server_args, params)
        self.manager.policy.host_state_tokens = self.host.tokens / self.host.slots
        logger.info(
            "GDN cache, host: %d tokens of KV and %d states. The eviction policy chooses what "
            "moves there, and --hicache-write-policy only when storage is written.",
            self.host.tokens,
            self.host.slots,
        )

    def attach_storage_backend(
        self, storage_backend: str, *args: object, **kwargs: object
    ) -> tuple[bool, str]:
        if refusal := modes.storage_refusal(get_server_args(), storage_backend):
            return False, refusal
        return super().attach_storage_backend(storage_backend, *args, **kwargs)

    def open_host(self) -> HostTier | None:
        if isinstance(self.tree_core, TieredTreeCore):
            self.host = HostTier(self, self.tree_core, self.tree)
        return self.host

    def matched(self, req: Req, match: HostMatch) -> None:
        if self.host is not None:
            self._matched = req
            self.host.wanted = match.best_match_node if match.mamba_host_hit_length else None

    def left_below(self, req: Req) -> Loss | None:
        """A deeper checkpoint that a lower tier had for a request which now starts."""
        if self.host is None:
            return None
        failure = self.storage.failure(req, req.prefix_len)
        wanted, self.host.wanted = self.host.wanted, None
        entry = None if wanted is None else self.manager.catalog.entries.get(wanted)
        if failure is None and entry is not None and entry.tier is not Tier.DEVICE:
            return Loss(entry.trace.prefix.depth, Reason.NOT_LOADED, entry.tier)
        return failure

    def evict_host(self, num_tokens: int, component_type: Component = KV) -> int:
        """SGLang asks this for a copy or a fetch of its own."""
        host, victims = self.host, self.manager.victims
        assert host is not None and isinstance(victims, TieredVictims)
        if component_type == KV:
            victims.free_host((before := host.free_tokens) + num_tokens, 0)
            return host.free_tokens - before
        victims.free_host(0, (before := host.free_slots) + num_tokens)
        return host.free_slots - before

    def flush_pending_backups(self) -> None:
        if self.host is not None and self.host.to_store:
            self.host.queue_stores(self.storage.open())
        super().flush_pending_backups()

    def write_backup_storage(self, node_id: int) -> None:
        if self.storage.open():
            super().write_backup_storage(node_id)

    def is_backuped(self, node_id: int) -> bool:
        """SGLang fetches only below such a node, but storage keeps what the host has let go."""
        return self.enable_storage or super().is_backuped(node_id)

    def prefetch_from_storage(self, request: Handle, *args: object, **kwargs: object) -> object:
        req = self._matched
        if req is None or req.rid != request.rid or not self.storage.open():
            return None
        earlier = self.ongoing_prefetch.get(request)
        decision = super().prefetch_from_storage(request, *args, **kwargs)
        if earlier is None and (ongoing := self.ongoing_prefetch.get(request)) is not None:
            vars(ongoing.operation)["gdn"] = self.requests.of(req)
            self.storage.fetching(req, ongoing.operation)
        return decision

    def _handle_prefetch_result(self, operation: Fetch) -> None:
        assert self.host is not None
        super()._handle_prefetch_result(operation)
        if (node := self.host.take_fetched()) is not None:
            depth = operation.storage_start + operation.completed_tokens
            self.manager.catalog.fetched(vars(operation)["gdn"], node, depth)
            # The fetch began before a weight update.
            is_outdated = self.storage.is_mixed and self.tree.lacks_state(node)
            if is_outdated and not self.host.is_held(node):
                self.host.drop_from_host(node)

    def _drain_host_frees(self, host_frees: object) -> None:
        super()._drain_host_frees(host_frees)
        if self.host is not None:
            for node in self.host.take_losses():
                self.manager.catalog.left_host(node)

    def _commit_load_back(
        self, node_id: int, device_indices: Tensor, kv_xfer: object, comp_xfers: object
    ) -> None:
        brings_state = self.tree.lacks_state(node_id)
        super()._commit_load_back(node_id, device_indices, kv_xfer, comp_xfers)
        index = self.tree_core.get_component_device_value(node_id, STATE)
        if brings_state and index is not None:
            self.manager.catalog.loaded(node_id, self.slots.id_of(index))
