"""The host port, over SGLang's host pools and its controller's transfers."""

from collections.abc import Container
from typing import cast

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.core import Node
from sglang_gdn_cache.engine.scheduler.ranks import Ranks
from sglang_gdn_cache.engine.scheduler.tiers.tree_core import TieredTreeCore, tokens_in
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, RadixTree
from sglang_gdn_cache.engine.seams import uses


class HostTier:
    def __init__(self, cache: UnifiedRadixCache, tree: RadixTree, ranks: Ranks) -> None:
        """SGLang must have built the host's pools."""
        self._cache, self._core, self._tree = cache, cast(TieredTreeCore, cache.tree_core), tree
        pools = cast(HostPoolGroup, cache.host_pool_group)
        self._kv, self._states = pools.get_pool(PoolName.KV), pools.get_pool(PoolName.MAMBA)
        self.tokens, self.slots = self._kv.size, self._states.size
        self.agreed_tokens = int(ranks.first(self.tokens))
        self.wanted: Node | None = None
        """The latest match on the host. SGLang evicts for a request before it locks that."""
        self.to_store: list[Node] = []
        self.spare((), ())

    @property
    def free_tokens(self) -> int:
        return self._kv.available_size()

    @property
    def free_slots(self) -> int:
        return self._states.available_size()

    @property
    def state_tokens(self) -> float:
        return self._states.size_per_token / self._kv.size_per_token

    @property
    def stores(self) -> bool:
        controller = self._cache.cache_controller
        assert controller is not None
        return self._cache.enable_storage and controller.write_policy != "write_back"

    @property
    def blocks(self) -> bool:
        cache = self._cache
        return bool(cache.enable_storage or cache.token_to_kv_pool_allocator.pools_share_memory)

    def clear(self) -> None:
        self.wanted = None
        self.to_store.clear()

    def take_losses(self) -> list[Node]:
        """The nodes that may have lost a state on the host since the last call."""
        losses, self._core.left_host = self._core.left_host, []
        return losses

    def take_fetched(self) -> Node | None:
        """The node to which the latest fetch has brought a state, if it has."""
        node, self._core.fetched = self._core.fetched, None
        return node if node is not None and self.has_state(node) else None

    def store(self, node: Node) -> None:
        self.to_store.append(node)

    @uses(UnifiedRadixCache, "_queue_write_through_backup")
    def queue_stores(self, is_open: bool) -> None:
        """Have SGLang copy each node of `to_store` to storage with its path, beside the steps."""
        nodes, self.to_store = self.to_store if is_open else [], []
        for found in filter(None, map(self._core.find, nodes)):
            if _awaits_a_copy(found):
                self.to_store.append(found.id)  # SGLang follows one copy of a node at a time.
            elif not self._tree.lacks_state(found.id):
                self._cache._queue_write_through_backup(BackupKV([found.id]))

    def has_state(self, node: Node) -> bool:
        found = self._core.find(node)
        return found is not None and found.component_data[STATE].host_value is not None

    def is_device_leaf(self, node: Node) -> bool:
        return self._core.find(node) in self._core.evictable_device_leaves

    def is_evictable(self, node: Node) -> bool:
        found = self._core.find(node)
        return found is not None and not (found.evicted or found.component_data[KV].lock_ref)

    def leaf_after(self, node: Node, leaving: Container[Node]) -> Node | None:
        parent = cast(UnifiedTreeNode, self._core.node_by_id(node).parent)
        if parent.id in leaving or not self.is_evictable(parent.id):
            return None
        is_leaf = all(child.evicted or child.id in leaving for child in parent.children.values())
        return parent.id if is_leaf else None

    def tokens_in(self, node: Node) -> int:
        return tokens_in(self._core.node_by_id(node))

    def has_copy_at_or_below(self, node: Node) -> bool:
        children = self._core.node_by_id(node).children.values()
        return self.has_state(node) or any(child.backuped for child in children)

    def is_held(self, node: Node) -> bool:
        return node == self.wanted or _is_busy(self._core.node_by_id(node))

    def is_needed(self, node: Node) -> bool:
        found = self._core.node_by_id(node)
        return bool(found.children) or _has_any_state(found) or _is_busy(found)

    def uncopied(self, node: Node, span: int = 1) -> int:
        found, tokens = self._core.node_by_id(node), 0
        while span > 0:
            tokens += 0 if found.backuped else tokens_in(found)
            span -= tokens_in(found)
            found = cast(UnifiedTreeNode, found.parent)
        return tokens

    def spare(self, states: Container[Node], kv: Container[Node]) -> None:
        self._spared_states, self._spared_kv = states, kv

    @uses(UnifiedRadixCache, "_execute_and_commit_kv_backup")
    def copy(self, node: Node, with_kv: bool, with_state: bool) -> None:
        """Queue the copy without a lock. Whatever frees the node's place must `_settle` first."""
        core, found = self._core, self._core.node_by_id(node)
        with_kv, with_state = (
            with_kv and not found.backuped,
            with_state and not (self.has_state(node) or self._tree.lacks_state(node)),
        )
        if with_kv or with_state:
            self._settle(node)  # SGLang follows one copy of a node at a time.
            core.copies_kv, core.copies_state = with_kv, with_state
            self._cache._execute_and_commit_kv_backup(BackupKV([node]), write_back=True)
            core.copies_kv = core.copies_state = True
            core.copied(found)

    @uses(UnifiedRadixCache, "_can_fence_write_back_on_streams", "_fence_write_back_on_streams")
    def finish_copies(self) -> None:
        """Fence the streams behind the copies where SGLang can, and else wait for them."""
        cache = self._cache
        if not cache.ongoing_write_through:
            return
        if cache._can_fence_write_back_on_streams():
            cache._fence_write_back_on_streams()
        else:
            cache.writing_check(write_back=True)

    @uses(UnifiedRadixCache, "_demote")
    def move_down(self, node: Node) -> None:
        """Copy a leaf to the host, and then free it on the device."""
        self.copy(node, with_kv=True, with_state=True)
        if self._settle(node).backuped:
            self._cache._demote(node, self._tree.tracker)

    def move_state_down(self, node: Node) -> None:
        self.copy(node, with_kv=False, with_state=True)
        self.drop_device_state(node)

    def drop_device_state(self, node: Node) -> None:
        # A copy of the KV alone does not read the slot.
        found = self._settle(node) if self.has_state(node) else self._core.node_by_id(node)
        self._free_device(self._core.drop_state(found, on_host=False))

    def drop_leaf(self, node: Node) -> None:
        self._free_device(self._core.drop_leaf(self._settle(node)))

    def drop_from_host(self, node: Node) -> None:
        found = self._core.node_by_id(node)
        self._cache._apply_eviction_result(self._core.drop_state(found, on_host=True))
        self._prune(found)

    def drop_bare_leaves(self, tokens: int) -> None:
        while self._core.bare_leaves and self.free_tokens < tokens:
            self._prune(self._core.bare_leaves.popitem()[0])

    def drop_kv_copies(self, tokens: int, spared: Node | None) -> bool:
        path, copies, lacking = set(), [], tokens - self.free_tokens
        for copy in self._core.kv_copies():
            while spared is not None:  # Walked only once there is a copy to drop.
                path.add(spared)
                spared = self._tree.parent(spared)
            if copy.id not in path and copy.id not in self._spared_kv:
                copies.append(copy)
                if (lacking := lacking - tokens_in(copy)) <= 0:
                    break
        for copy in copies:
            self._cache._apply_eviction_result(self._core.drop_kv_copy(copy))
        return bool(copies)

    def drop_a_state_copy(self) -> bool:
        for found in self._core.state_copies():
            if not (_is_busy(found) or found.write_back_queued or found.id in self._spared_states):
                self._cache._apply_eviction_result(self._core.drop_state(found, on_host=True))
                return True
        return False

    def _settle(self, node: Node) -> UnifiedTreeNode:
        """Order any reuse of the place of `node` on the device behind a copy that reads it."""
        found = self._core.node_by_id(node)
        if found.write_through_pending_id is not None:
            self.finish_copies()
        return found

    def _prune(self, node: UnifiedTreeNode) -> None:
        while node in self._core.evictable_host_leaves and not _has_any_state(node):
            self._cache._apply_eviction_result(self._core.drop_leaf(node))
            node = cast(UnifiedTreeNode, node.parent)

    def _free_device(self, freed: BaseEvictionResult) -> None:
        for component, count in freed.tracker.items():
            self._tree.tracker[component] += count
        self._cache._apply_eviction_result(freed)


def _awaits_a_copy(node: UnifiedTreeNode) -> bool:
    """Whether a copy is under way of `node`, or of a node above whose KV the host still lacks."""
    above = node.parent
    while above is not None and (above.backuped or above.write_through_pending_id is None):
        above = above.parent
    return above is not None or node.write_through_pending_id is not None


def _has_any_state(node: UnifiedTreeNode) -> bool:
    state = node.component_data[STATE]
    return state.value is not None or state.host_value is not None


def _is_busy(node: UnifiedTreeNode) -> bool:
    """Whether a transfer reads or writes its place on the host, or a fetch will add below it."""
    locked = any(each.host_lock_ref for each in node.component_data)
    return locked or node.write_through_pending_id is not None
