"""The tree port, over SGLang's radix tree, and the state component's part in inserts and frees."""

# mypy: disable-error-code="method-assign"

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import cast

import torch
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, InsertResult, TreeLock
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sglang_gdn_cache.core import Node, Request, SlotId, StateError
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.guards import Guards
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams import uses, writes

KV, STATE = ComponentType.FULL, ComponentType.MAMBA

Tracker = dict[ComponentType, int]
"""Tokens of KV and state slots, as SGLang counts them in an eviction."""


class RadixTree:
    """Where the cache overrides a method, this calls SGLang's, so the core is not entered again."""

    def __init__(
        self,
        cache: UnifiedRadixCache,
        requests: Requests,
        allocator: PoolAllocator,
        freed: Callable[[SlotId], None],
    ) -> None:
        self._cache, self._core = cache, cache.tree_core
        self._requests, self._allocator, self._freed = requests, allocator, freed
        self.inserting = False
        self.tracker: Tracker = defaultdict(int)
        """Where SGLang counts what the eviction under way has freed."""
        self._state: tuple[torch.Tensor, int] | None = None
        """The slot and the depth of the state, if any, that the insert under way is to store."""
        self._accepted = False
        self._receipts: dict[Node, TreeLock | None] = {}
        # The tree core does not say which nodes are locked, so every lock is counted here too.
        self._kv_locks: dict[Node, int] = {}
        self._state_locks: dict[Node, int] = {}
        self._children: dict[Node, int] = {}
        """The tree core tells these only by whole paths. A node that a split has made has one."""
        self.guards = Guards(self._core)
        self._own_the_states(cast(MambaComponent, cache.components[STATE]))

    @writes(MambaComponent, "prepare_for_caching_req", "cleanup_after_caching_req")
    @writes(MambaComponent, "_free_mamba_value")
    def _own_the_states(self, component: MambaComponent) -> None:
        """Give inserts our slots, and see each leave. A subclass would lose the Rust core."""
        component.prepare_for_caching_req = self.prepare_for_caching_req
        component.cleanup_after_caching_req = self.cleanup_after_caching_req
        component._free_mamba_value = self.freed_by_tree

    def clear(self) -> None:
        for each in self._receipts, self._kv_locks, self._state_locks, self._children, self.guards:
            each.clear()

    def node_of(self, request: Request) -> Node:
        return self._requests.running[request].last_node

    def catch_up(self, request: Request) -> None:
        req = self._requests.running[request]
        req.refresh_fill_ids()
        request.tokens = req.full_untruncated_fill_ids

    def insert(self, request: Request, depth: int, slot: SlotId) -> Node | None:
        req = self._requests.running[request]
        self._state = self._allocator.indices[slot], depth
        self._insert_tokens(req, depth)
        return req.last_node if self._accepted else None

    def insert_kv(self, request: Request, depth: int) -> None:
        req = self._requests.running[request]
        if depth > req.kv.cache_protected_len:
            self._insert_tokens(req, depth)

    @writes(Req, "lock")
    def lock_only_kv(self, request: Request) -> None:
        """Exchange the lock that SGLang took at admission for one that leaves the state out."""
        req = self._requests.running[request]
        held, req.lock = req.lock, self._cache.lock(req.last_node, (STATE,))
        self._cache.unlock(held)

    def lock(self, node: Node) -> None:
        self._receipts[node] = self._cache.lock(node)

    def unlock(self, node: Node) -> None:
        self._cache.unlock(self._receipts.pop(node))

    def count_lock(self, node: Node, skipped: Sequence[ComponentType], change: int) -> None:
        for locks in (self._kv_locks,) if STATE in skipped else (self._kv_locks, self._state_locks):
            if (count := locks.get(node, 0) + change) > 0:
                locks[node] = count
            else:
                locks.pop(node, None)

    def only_guarded(self) -> int:
        """How many states the tree core counts as protected, although they may be evicted."""
        held = self.guards.held
        return len(held) - sum(map(held.__contains__, self._state_locks))

    def is_locked(self, node: Node) -> bool:
        return node in self._kv_locks

    def state_is_locked(self, node: Node) -> bool:
        return node in self._state_locks

    def parent(self, node: Node) -> Node | None:
        return self._core.get_parent_node_id(node)

    def children(self, node: Node) -> int:
        return self._children.get(node, 1)

    def lacks_state(self, node: Node) -> bool:
        return self._core.get_component_device_value(
            node, STATE
        ) is None and not self._cache.is_root(node)

    def evict_leaf(self, node: Node) -> Node:
        parent = self._core.get_parent_node_id(node)
        assert parent is not None
        self.guards.lift(node)
        UnifiedRadixCache._evict_device_leaf(self._cache, node, self.tracker)
        self.leaf_left(node, parent)
        return parent

    def leaf_left(self, node: Node, parent: Node) -> None:
        del self._children[node]
        self._children[parent] = self._children.get(parent, 1) - 1

    def evict_a_state(self) -> None:
        self._cache.evict(EvictParams(mamba_num=1))

    @uses(UnifiedRadixCache, "_apply_eviction_result")
    def drop_state(self, node: Node, below: Node) -> None:
        """Drop an inner state, as the only one without a guard on the path down to `below`."""
        self.guards.restore()
        self.guards.lift(node)
        freed = BaseEvictionResult()
        self._core.evict_excess_path_states(
            below, freed.device_frees, freed.host_frees, freed.cache_actions
        )
        self.tracker[STATE] += len(freed.device_frees.get(STATE, ()))
        self._cache._apply_eviction_result(freed)

    @writes(InsertParams, "mamba_value", "allow_missing_mamba")
    def prepare_for_caching_req(
        self, req: Req, insert_params: InsertParams, token_ids_len: int, is_finished: bool
    ) -> int:
        """Give an insert its frozen slot, or none, and return the depth of its key."""
        if self._state is None:
            insert_params.allow_missing_mamba = True
            return token_ids_len
        insert_params.mamba_value, depth = self._state
        # SGLang would floor a key to a page, whatever the depth of the state that it is given.
        if depth != token_ids_len or depth % self._cache.page_size:
            raise StateError(f"a state of depth {depth} was keyed by {token_ids_len} tokens")
        return depth

    def cleanup_after_caching_req(
        self,
        req: Req,
        is_finished: bool,
        insert_result: InsertResult | None = None,
        insert_params: InsertParams | None = None,
    ) -> None:
        if insert_result is not None and insert_params is not None:
            self._accepted = self._state is not None and not insert_result.mamba_exist
            self._inserted(
                req.last_node, is_new=insert_result.prefix_len < len(insert_params.key or ())
            )

    def freed_by_tree(self, mamba_value: torch.Tensor) -> None:
        self._freed(self._allocator.id_of(mamba_value))

    def _inserted(self, node: Node, is_new: bool) -> None:
        if is_new and (parent := self._core.get_parent_node_id(node)) is not None:
            self._children[node], self._children[parent] = 0, self._children.get(parent, 1) + 1
        if self._accepted:
            self.guards.add(node)

    def _insert_tokens(self, req: Req, depth: int) -> None:
        self.inserting, self._accepted = True, False
        try:
            UnifiedRadixCache.checkpoint_into_tree(self._cache, req, up_to=depth)
        finally:
            self.inserting, self._state = False, None
