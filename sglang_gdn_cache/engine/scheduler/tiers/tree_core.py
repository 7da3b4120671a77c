"""SGLang's Python tree core, which here also drops a named node or state from either tier.

The Rust core lets go of the host in its own order only.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.unified_cache.components.base import EvictLayer
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from torch import Tensor

from sglang_gdn_cache.core.slots import Node
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE
from sglang_gdn_cache.engine.seams.tier_shapes import (
    Freed,
    HostInsert,
    Key,
    TreeComponent,
    TreeNode,
)

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.tier_shapes import PythonTreeCore as UnifiedTreeCore
else:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

BACKEND = "gdn-tiers"


class TieredTreeCore(UnifiedTreeCore):
    copies_kv: bool = True
    """False while a state alone moves down."""

    def reset(self) -> None:
        self.bare_leaves: dict[TreeNode, None] = {}
        """The host's leaves that were last seen with no state, which spares a search."""
        self._state_copies: dict[TreeNode, None] = {}
        """Likewise the nodes that were last seen with a state in both tiers."""
        super().reset()
        self.left_host: list[Node] = []
        """The nodes whose states the host has let go, until the cache takes note."""
        self.fetched: Node | None = None
        """Where the latest fetch ended."""

    @property
    def is_write_back(self) -> bool:
        """Whatever the write policy, an insert copies nothing, and a copy needs none above it."""
        return True

    @is_write_back.setter
    def is_write_back(self, value: bool) -> None:
        pass

    def is_write_through_compatible(self) -> bool:
        return True

    def find(self, node: Node) -> TreeNode | None:
        return self._node_arena.get(node)

    def drop_state(self, node: TreeNode, on_host: bool) -> Freed:
        freed: Freed = BaseEvictionResult()
        layer = EvictLayer.HOST if on_host else EvictLayer.DEVICE
        state = self.components_by_type[STATE]
        self._evict_component_and_detach_lru(node, state, *_lists(freed), layer, freed.tracker)
        return freed

    def drop_leaf(self, node: TreeNode) -> Freed:
        """From both tiers. The tracker counts for the device, if the node was there."""
        freed: Freed = BaseEvictionResult()
        if node.evicted:
            self._evict_host_leaf(node, freed.tracker, *_lists(freed))
            return freed
        if node.backuped:
            self._release_full_host_duplicate(node, freed.tracker, *_lists(freed))
            freed.tracker.clear()
        self._delete_unbacked_device_leaf(node, freed.tracker, *_lists(freed))
        return freed

    def kv_copies(self) -> Iterator[TreeNode]:
        """The nodes whose KV the host could drop, as the device has it too. The newest first."""
        for node in reversed(self.full_host_duplicates.values()):
            if self._can_reclaim_full_host_duplicate(node) and not node.write_back_queued:
                yield node

    def state_copies(self) -> Iterator[TreeNode]:
        return iter(self._state_copies)

    def drop_kv_copy(self, node: TreeNode) -> Freed:
        freed: Freed = BaseEvictionResult()
        self._release_full_host_duplicate(node, freed.tracker, *_lists(freed))
        return freed

    def insert_host(self, node_id: int, key: Key, *args: object, **kwargs: object) -> HostInsert:
        """SGLang would discard a fetched state whose KV is all on the device."""
        result = super().insert_host(node_id, key, *args, **kwargs)
        if result.inserted_host_node is None and len(key):
            node = self.node_by_id(node_id)
            while len(key):
                node = node.children[key.child_key(self.page_size)]
                key = key[len(node.key) :]
            result.inserted_host_node = node.id
        self.fetched = result.inserted_host_node
        return result

    def _build_backup_spec(self, node: TreeNode) -> tuple[Tensor, object]:
        kv, states = super()._build_backup_spec(node)
        return kv if self.copies_kv else kv[:0], states

    def _update_evictable_leaf_sets(self, node: TreeNode) -> None:
        """SGLang calls this whenever a node is unlocked, as it is after each transfer."""
        super()._update_evictable_leaf_sets(node)
        state = node.component_data[STATE]
        if state.host_value is None:
            if node in self.evictable_host_leaves:
                self.bare_leaves[node] = None
        elif state.value is not None:
            self._state_copies[node] = None

    def _evict_component_and_detach_lru(
        self,
        node: TreeNode,
        comp: TreeComponent,
        device_frees: object,
        host_frees: object,
        cache_actions: object,
        target: EvictLayer = EvictLayer.DEVICE,
        tracker: object = None,
    ) -> object:
        if comp.component_type != KV:
            self._state_copies.pop(node, None)
            if EvictLayer.HOST in target:
                self.left_host.append(node.id)
        else:
            self.full_host_duplicates.pop(node.id, None)  # SGLang would leave it for a later scan.
            self.bare_leaves.pop(node, None)
        return super()._evict_component_and_detach_lru(
            node, comp, device_frees, host_frees, cache_actions, target, tracker
        )


def _lists(freed: Freed) -> tuple[object, object, object]:
    return freed.device_frees, freed.host_frees, freed.cache_actions


register_tree_core_backend(BACKEND, TieredTreeCore)
