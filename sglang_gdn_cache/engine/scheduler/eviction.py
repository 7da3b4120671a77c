"""SGLang's tree, whose locks and evictions reach the core.

SGLang's own walk runs after the policy's, so all that it counts as evictable does get evicted.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.unified_cache.cache_action import MambaEvictExcessPathStates

from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, RadixTree
from sglang_gdn_cache.engine.seams.shapes import Component, Locked, Receipt, Tracker

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.shapes import TreeCache as UnifiedRadixCache
else:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class EvictingCache(UnifiedRadixCache):
    manager: Manager
    tree: RadixTree

    def lock(self, node_id: int, skip_lock_components: Sequence[Component] = ()) -> object:
        """A request's own lock covers its KV alone; only a pin keeps a checkpoint."""
        return super().lock(node_id, (STATE,) if self.tree.inserting else skip_lock_components)

    def inc_lock_ref(self, node_id: int, skip_lock_components: Sequence[Component] = ()) -> Locked:
        self.tree.count_lock(node_id, skip_lock_components, 1)
        return super().inc_lock_ref(node_id, skip_lock_components)

    def dec_lock_ref(self, node_id: int, params: Receipt, skip_swa: bool = False) -> object:
        self.tree.count_lock(node_id, params.skipped_lock_components, -1)
        self.manager.victims.unlocked(node_id)
        return super().dec_lock_ref(node_id, params, skip_swa)

    def _apply_cache_action(self, action: object) -> None:
        if not isinstance(action, MambaEvictExcessPathStates):
            super()._apply_cache_action(action)

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> object:
        parent = self.tree.parent(node_id)
        backup = super()._evict_device_leaf(node_id, tracker)
        self.manager.victims.leaf_left(node_id, parent)
        return backup

    def _evict_components(
        self,
        request_by_type: Tracker,
        tracker: Tracker,
        *,
        demand: Tracker | None = None,
        satisfied: Callable[[], bool] | None = None,
    ) -> None:
        def lacks(kind: Component) -> bool:
            if satisfied is not None:
                shared = self.token_to_kv_pool_allocator.pools_share_memory
                return (shared or tracker[kind] < request_by_type[kind]) and not satisfied()
            if demand is not None and kind in demand:
                return self._pool_available(kind) < demand[kind]
            return tracker[kind] < request_by_type[kind]

        self.tree.tracker = tracker
        done = self.manager.victims.evict(lambda: (lacks(KV), lacks(STATE)))
        self.tree.tracker = defaultdict(int)
        if not done:
            super()._evict_components(request_by_type, tracker, demand=demand, satisfied=satisfied)

    def _evict_leaf_unseen(self, node: int, tracker: Tracker) -> object:
        """For the core, which knows what it evicts."""
        return super()._evict_device_leaf(node, tracker)
