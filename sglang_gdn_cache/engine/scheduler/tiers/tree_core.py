"""SGLang's Python tree core, which here also drops a named node or state from either tier.

The Rust core lets go of the host in its own order only.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from sglang.srt.mem_cache.base_prefix_cache import InsertResult
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.components.base import EvictLayer, TreeComponent
from sglang.srt.mem_cache.unified_cache.tree_core_registry import register_tree_core_backend
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore, UnifiedTreeNode
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from torch import Tensor
from typing_extensions import override

from sglang_gdn_cache.core import Node
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, RadixTree
from sglang_gdn_cache.engine.seams import uses

BACKEND = "gdn-tiers"


class TieredTreeCore(UnifiedTreeCore):
    copies_kv: bool = True
    copies_state: bool = True
    """One of the two is False while a copy takes only the other part of a node."""

    @override
    def reset(self) -> None:
        """Empty our indexes of the host along with the tree."""
        self.bare_leaves: dict[UnifiedTreeNode, None] = {}
        """The host's leaves that were last seen with no state, which spares a search."""
        self._state_copies: dict[UnifiedTreeNode, None] = {}
        """Likewise the nodes that were last seen with a state in both tiers."""
        super().reset()
        self.left_host: list[Node] = []
        """The nodes whose states the host has let go, until the cache takes note."""
        self.fetched: Node | None = None
        """Where the latest fetch ended."""

    @property
    @override
    def is_write_back(self) -> bool:
        """Under every write policy, copy nothing at an insert, and copy a node without its path."""
        return True

    @is_write_back.setter
    def is_write_back(self, value: bool) -> None:
        pass

    @override
    def is_write_through_compatible(self) -> bool:
        """Let SGLang change its write policy at any time, since the tree does not depend on it."""
        return True

    @uses(UnifiedTreeCore, "_node_arena")
    def find(self, node: Node) -> UnifiedTreeNode | None:
        """The node with this id, or None if it has left the tree."""
        return self._node_arena.get(node)

    def drop_state(self, node: UnifiedTreeNode, on_host: bool) -> BaseEvictionResult:
        freed = BaseEvictionResult()
        layer = EvictLayer.HOST if on_host else EvictLayer.DEVICE
        state = self.components_by_type[STATE]
        self._evict_component_and_detach_lru(node, state, *_lists(freed), layer, freed.tracker)
        return freed

    @uses(UnifiedTreeCore, "_evict_host_leaf", "_delete_unbacked_device_leaf")
    def drop_leaf(self, node: UnifiedTreeNode) -> BaseEvictionResult:
        """Drop a leaf from both tiers. The tracker counts for the device, if the node was there."""
        freed = BaseEvictionResult()
        if node.evicted:
            self._evict_host_leaf(node, freed.tracker, *_lists(freed))
            return freed
        if node.backuped:
            self._release_full_host_duplicate(node, freed.tracker, *_lists(freed))
            freed.tracker.clear()
        self._delete_unbacked_device_leaf(node, freed.tracker, *_lists(freed))
        return freed

    @uses(UnifiedTreeCore, "_can_reclaim_full_host_duplicate")
    def kv_copies(self) -> Iterator[UnifiedTreeNode]:
        """The nodes whose KV the host could drop, as the device has it too. The newest first."""
        for node in reversed(self.full_host_duplicates.values()):
            if self._can_reclaim_full_host_duplicate(node) and not node.write_back_queued:
                yield node

    def state_copies(self) -> Iterator[UnifiedTreeNode]:
        return iter(self._state_copies)

    def copied(self, node: UnifiedTreeNode) -> None:
        """Index a node that was copied without a lock, and so will not be unlocked."""
        self._update_evictable_leaf_sets(node)

    @uses(UnifiedTreeCore, "_release_full_host_duplicate")
    def drop_kv_copy(self, node: UnifiedTreeNode) -> BaseEvictionResult:
        """Drop the host's copy of KV that the device has too."""
        freed = BaseEvictionResult()
        self._release_full_host_duplicate(node, freed.tracker, *_lists(freed))
        return freed

    @override
    def insert_host(self, node_id: int, key: RadixKey, *args: Any, **kwargs: Any) -> InsertResult:
        """Keep a fetched state whose KV is all on the device, which SGLang would discard."""
        result = super().insert_host(node_id, key, *args, **kwargs)
        if result.inserted_host_node is None and len(key):
            node = self.node_by_id(node_id)
            while len(key):
                node = node.children[key.child_key(self.page_size)]
                key = key[tokens_in(node) :]
            result = replace(result, inserted_host_node=node.id)
        self.fetched = result.inserted_host_node
        return result

    @override
    def _build_backup_spec(self, node: UnifiedTreeNode) -> tuple[Tensor, object]:
        """Leave out of a copy the part of the node that is not to move."""
        kv, states = super()._build_backup_spec(node)
        return kv if self.copies_kv else kv[:0], states if self.copies_state else {}

    @override
    def _update_evictable_leaf_sets(self, node: UnifiedTreeNode) -> None:
        """Index a node whenever it is unlocked, as it is after each transfer."""
        super()._update_evictable_leaf_sets(node)
        state = node.component_data[STATE]
        if state.host_value is None:
            if node in self.evictable_host_leaves:
                self.bare_leaves[node] = None
        elif state.value is not None:
            self._state_copies[node] = None

    @override
    def _evict_component_and_detach_lru(
        self,
        node: UnifiedTreeNode,
        comp: TreeComponent,
        device_frees: Any,
        host_frees: Any,
        cache_actions: Any,
        target: EvictLayer = EvictLayer.DEVICE,
        tracker: Any = None,
    ) -> tuple[int, int]:
        """Take a node out of our indexes, and note a state that leaves the host."""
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


class TieredTree(RadixTree):
    """The tree port over that core, which needs neither our count of children nor guards."""

    def children(self, node: Node) -> int:
        return len(cast(TieredTreeCore, self._core).node_by_id(node).children)

    def leaf_left(self, node: Node, parent: Node) -> None:
        pass

    def _inserted(self, node: Node, is_new: bool) -> None:
        pass


def tokens_in(node: UnifiedTreeNode) -> int:
    return len(node.key or ())


def _lists(freed: BaseEvictionResult) -> tuple[Any, Any, Any]:
    return freed.device_frees, freed.host_frees, freed.cache_actions


register_tree_core_backend(BACKEND, TieredTreeCore)
