"""The tree port, over SGLang's radix tree, and the state component's part in inserts and frees."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node, SlotId, StateError
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.guards import Guards
from sglang_gdn_cache.engine.scheduler.hooked import HookedCache
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import (
    Component,
    InsertParams,
    InsertResult,
    Req,
    Tracker,
)

KV: Component = ComponentType.FULL
STATE: Component = ComponentType.MAMBA


class RadixTree:
    """`insert` and `evict_leaf` are SGLang's own methods, which the cache overrides."""

    def __init__(
        self,
        cache: HookedCache,
        requests: Requests,
        allocator: PoolAllocator,
        insert: Callable[..., None],
        evict_leaf: Callable[[Node, Tracker], object],
        freed: Callable[[SlotId], None],
    ) -> None:
        self._cache, self._core = cache, cache.tree_core
        self._requests, self._allocator = requests, allocator
        self._insert, self._evict_leaf, self._freed = insert, evict_leaf, freed
        self.inserting = False
        self.tracker: Tracker = defaultdict(int)
        """Where SGLang counts what the eviction under way has freed."""
        self._offered: tuple[torch.Tensor, int] | None = None
        self._accepted = False
        self._receipts: dict[Node, object] = {}
        # The tree core does not say which nodes are locked, so every lock is counted here too.
        self._kv_locks: dict[Node, int] = {}
        self._state_locks: dict[Node, int] = {}
        self._children: dict[Node, int] = {}
        """The core tells these only by whole paths. A node that a split has made has one."""
        self.guards = Guards(self._core)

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
        self._offered = self._allocator.indices[slot], depth
        self._insert_tokens(req, depth)
        return req.last_node if self._accepted else None

    def insert_kv(self, request: Request, depth: int) -> None:
        req = self._requests.running[request]
        if depth > req.kv.cache_protected_len:
            self._insert_tokens(req, depth)

    def lock(self, node: Node) -> None:
        self._receipts[node] = self._cache.lock(node)

    def unlock(self, node: Node) -> None:
        self._cache.unlock(self._receipts.pop(node))

    def count_lock(self, node: Node, skipped: Sequence[Component], change: int) -> None:
        for locks in (self._kv_locks,) if STATE in skipped else (self._kv_locks, self._state_locks):
            if (count := locks.get(node, 0) + change) > 0:
                locks[node] = count
            else:
                locks.pop(node, None)

    def only_guarded(self) -> int:
        """How many states the core counts as protected, although they may be evicted."""
        held = self.guards.held
        return len(held) - len(held.keys() & self._state_locks.keys())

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
        self._evict_leaf(node, self.tracker)
        self.leaf_left(node, parent)
        return parent

    def leaf_left(self, node: Node, parent: Node) -> None:
        del self._children[node]
        self._children[parent] = self._children.get(parent, 1) - 1

    def evict_a_state(self) -> None:
        self._cache.evict(EvictParams(mamba_num=1))

    def drop_state(self, node: Node, below: Node) -> None:
        self.guards.restore()
        self.guards.lift(node)
        self.tracker[STATE] += self._cache.trim_path(below)

    def prepare_for_caching_req(
        self, req: Req, insert_params: InsertParams, token_ids_len: int, is_finished: bool
    ) -> int:
        """SGLang would floor a key to a page, whatever the depth of the state that it is given."""
        if self._offered is None:
            insert_params.allow_missing_mamba = True
            return token_ids_len
        insert_params.mamba_value, depth = self._offered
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
            self._accepted = self._offered is not None and not insert_result.mamba_exist
            self._inserted(req.last_node, is_new=insert_result.prefix_len < len(insert_params.key))

    def freed_by_tree(self, index: torch.Tensor) -> None:
        self._freed(self._allocator.id_of(index))

    def _inserted(self, node: Node, is_new: bool) -> None:
        if is_new and (parent := self._core.get_parent_node_id(node)) is not None:
            self._children[node], self._children[parent] = 0, self._children.get(parent, 1) + 1
        if self._accepted:
            self.guards.add(node)

    def _insert_tokens(self, req: Req, depth: int) -> None:
        self.inserting, self._accepted = True, False
        try:
            self._insert(req, up_to=depth)
        finally:
            self.inserting, self._offered = False, None
