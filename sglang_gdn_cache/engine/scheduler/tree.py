"""The tree port, over SGLang's radix tree, and the state component's part in inserts and frees."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node, SlotId, StateError
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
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
        self._kv_locks: Counter[Node] = Counter()
        self._state_locks: Counter[Node] = Counter()

    def clear(self) -> None:
        for each in self._receipts, self._kv_locks, self._state_locks:
            each.clear()

    def node_of(self, request: Request) -> Node:
        return self._requests.running[request].last_node

    def catch_up(self, request: Request) -> None:
        req = self._requests.running[request]
        req.refresh_fill_ids()
        request.tokens = req.full_untruncated_fill_ids

    def insert(self, request: Request, depth: int, slot: SlotId) -> Node | None:
        req = self._requests.running[request]
        self._offered, self._accepted = (self._allocator.indices[slot], depth), False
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

    def is_locked(self, node: Node) -> bool:
        return node in self._kv_locks

    def state_is_locked(self, node: Node) -> bool:
        return node in self._state_locks

    def parent(self, node: Node) -> Node | None:
        return self._core.get_parent_node_id(node)

    def path(self, node: Node) -> Sequence[tuple[Node, int]]:
        return [
            (each.node_id, each.num_children) for each in self._core.collect_path_info([node])[0]
        ]

    def children(self, node: Node) -> int:
        return self._core.collect_path_info([node])[0][-1].num_children

    def lacks_state(self, node: Node) -> bool:
        return self._core.get_component_device_value(
            node, STATE
        ) is None and not self._cache.is_root(node)

    def evict_leaf(self, node: Node) -> None:
        self._evict_leaf(node, self.tracker)

    def evict_a_state(self) -> None:
        self._cache.evict(EvictParams(mamba_num=1))

    def drop_states_above(self, node: Node, keep: Sequence[Node]) -> None:
        core = self._core
        held = [(kept, core.inc_lock_ref(kept, (KV,)).to_dec_params()) for kept in keep]
        self.tracker[STATE] += self._cache.trim_path(node)
        for kept, receipt in held:
            core.dec_lock_ref(kept, receipt)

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
        self._accepted = insert_result is not None and not insert_result.mamba_exist

    def freed_by_tree(self, index: torch.Tensor) -> None:
        self._freed(self._allocator.id_of(index))

    def _insert_tokens(self, req: Req, depth: int) -> None:
        self.inserting = True
        try:
            self._insert(req, up_to=depth)
        finally:
            self.inserting, self._offered = False, None
