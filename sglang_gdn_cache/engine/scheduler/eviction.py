"""SGLang's tree, whose locks and evictions reach the core.

SGLang's own walk runs after the policy's, so all that it counts as evictable does get evicted.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.hooked import HookedCache
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, RadixTree
from sglang_gdn_cache.engine.seams.shapes import Component, Locked, Receipt, Tracker


class EvictingCache(HookedCache):
    manager: Manager
    tree: RadixTree
    slots: PoolAllocator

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

    def trims_paths_on_insert(self) -> bool:
        return False

    def evict_leaf(self, node_id: int, tracker: Tracker) -> object:
        parent = self.tree.parent(node_id)
        assert parent is not None
        backup = super().evict_leaf(node_id, tracker)
        self.tree.leaf_left(node_id, parent)
        self.manager.victims.leaf_left(node_id, parent)
        return backup

    def evict_first(self, tracker: Tracker, lacks: Callable[[Component], bool]) -> bool:
        self.tree.tracker = tracker
        if self.slots.shares_memory or lacks(STATE):
            done = self.manager.victims.evict(lambda: (lacks(KV), lacks(STATE)))
        else:  # Each return of slots to the pool is a launch.
            with self.slots.gathering():
                done = self.manager.victims.evict(lambda: (lacks(KV), False))
        self.tree.tracker = defaultdict(int)
        # Running requests may hold all the KV of long chats, whose many states then stay guarded.
        if not done and (lacks(STATE) or self.full_evictable_size()):
            self.tree.guards.lift_all()
        return done

    def mamba_evictable_size(self, include_pinned: bool = True) -> int:
        return super().mamba_evictable_size(include_pinned) + self.tree.only_guarded()

    def mamba_protected_size(self) -> int:
        return super().mamba_protected_size() - self.tree.only_guarded()

    def sanity_check(self) -> None:
        """SGLang's check takes a lock on a state alone for a fault."""
        self.tree.guards.lift_all()
        super().sanity_check()
        self.tree.guards.restore()

    def _evict_leaf_unseen(self, node: int, tracker: Tracker) -> object:
        """For the core, which knows what it evicts."""
        return super().evict_leaf(node, tracker)
