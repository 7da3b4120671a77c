"""Lets a policy from `core.eviction` choose the victims in SGLang's tree.

The tree can evict any unlocked leaf by name, and the state of any inner node with one child.
Its own walk still runs afterwards, so all that it counts as evictable does get evicted.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.unified_cache.cache_action import MambaEvictExcessPathStates
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_exec

from sglang_gdn_cache.core.eviction import POLICIES, Checkpoint, Visit
from sglang_gdn_cache.core.placement import Place

_KV, _STATE = ComponentType.FULL, ComponentType.MAMBA


class EvictingCache(UnifiedRadixCache):
    def __init__(self, params: Any, policy: str = "learned") -> None:
        self._policy_class = POLICIES[policy]
        # With a cap of none per path, `evict_excess_path_states` drops any state that we expose.
        with get_exec().mamba.override(mamba_path_state_cap=0):
            super().__init__(params)

    def reset(self) -> None:
        super().reset()
        self.policy = self._policy_class(self._state_tokens())
        self._nodes_by_address: dict[int, int] = {}
        self._locks: Counter[int] = Counter()
        self._pins: Counter[int] = Counter()
        self._stateless: dict[int, None] = {}
        """Nodes that may be leaves with no state, whose KV serves no hit."""
        self._stateless_below: dict[int, int] = {}

    @property
    def follows_policy(self) -> bool:
        """False with a lower tier, where eviction is a transfer that SGLang's walk arranges."""
        return self.cache_controller is None and self.linker is None

    def note_admitted(self, req: Any) -> None:
        if self.follows_policy:
            self.policy.admit(_visit_of(req), req.last_node)

    def worth_saving(self, req: Any, depth: int, place: Place) -> bool:
        """False if the save is worth less than the checkpoint that it would evict."""
        if not self.follows_policy or depth > len(req.full_untruncated_fill_ids):
            return True
        parent = self._checkpoint_at_or_above(req.last_node)
        score = self.policy.offer(_visit_of(req), depth, place, parent)
        if place in (Place.HINT, Place.REPLY):
            return True
        if self.token_to_kv_pool_allocator.state_slots.slots_fit(1):
            return True
        if self._stateless and self.token_to_kv_pool_allocator.pools_share_memory:
            return True
        victim = self.policy.cheapest(self._may_leave)
        return victim is None or score >= victim[0]

    def note_published(self, req: Any, node: int, depth: int, place: Place) -> None:
        if not self.follows_policy:
            return
        parent = self._checkpoint_at_or_above(self.tree_core.get_parent_node_id(node))
        visit = _visit_of(req)
        others = self.policy.maybe_below(visit, depth, parent) if self._child_count(node) else []
        below = [other for other in others if self._is_below(other, node, parent)]
        self.policy.add(node, visit, depth, place, parent, below)
        self._nodes_by_address[self._state_of(node).data_ptr()] = node

    def drop_checkpoint(self, node: int, successor: int | None = None) -> bool:
        """Free the state of a checkpoint that the next one supersedes, and keep its KV."""
        if not self.follows_policy and successor is not None:
            others = [info.node_id for info in self._path(successor)[:-1] if info.node_id != node]
            self._drop_states_above(successor, keep=others)
            return self._state_of(node) is None
        checkpoint = self.policy.checkpoints.get(node)
        if checkpoint is None or not self._may_drop_state(checkpoint):
            return False
        self.policy.withdraw(node)
        self._drop_state(checkpoint)
        return True

    def inc_lock_ref(self, node_id: int, skip_lock_components: Sequence[Any] = ()) -> Any:
        self._locks[node_id] += 1
        if _STATE not in skip_lock_components:
            self._pins[node_id] += 1
        return super().inc_lock_ref(node_id, skip_lock_components)

    def dec_lock_ref(self, node_id: int, params: Any, skip_swa: bool = False) -> Any:
        _decrement(self._locks, node_id)
        if _STATE not in params.skipped_lock_components:
            _decrement(self._pins, node_id)
        self._note_if_stateless(node_id)
        return super().dec_lock_ref(node_id, params, skip_swa)

    def _apply_cache_action(self, action: Any) -> None:
        if not isinstance(action, MambaEvictExcessPathStates):
            super()._apply_cache_action(action)

    def _drain_device_frees(self, device_frees: dict[Any, list[Any]]) -> None:
        for index in device_frees.get(_STATE, ()):
            if (node := self._nodes_by_address.pop(index.data_ptr(), None)) is not None:
                self.policy.remove(node)
                self._stateless_below.pop(node, None)
        super()._drain_device_frees(device_frees)

    def _evict_device_leaf(self, node_id: int, tracker: dict[Any, int]) -> Any:
        parent = self.tree_core.get_parent_node_id(node_id)
        self._stateless.pop(node_id, None)
        backup = super()._evict_device_leaf(node_id, tracker)
        self._note_if_stateless(parent)
        return backup

    def _evict_components(
        self,
        request_by_type: dict[Any, int],
        tracker: dict[Any, int],
        *,
        demand: dict[Any, int] | None = None,
        satisfied: Callable[[], bool] | None = None,
    ) -> None:
        def lacks(kind: Any) -> bool:
            if satisfied is not None:
                shared = self.token_to_kv_pool_allocator.pools_share_memory
                return (shared or tracker[kind] < request_by_type[kind]) and not satisfied()
            if demand is not None and kind in demand:
                return bool(self._pool_available(kind) < demand[kind])
            return tracker[kind] < request_by_type[kind]

        while self.follows_policy:
            lacks_kv, lacks_state = lacks(_KV), lacks(_STATE)
            if not lacks_kv and not lacks_state:
                return
            if not self._evict_one(tracker, lacks_kv, lacks_state):
                break
        super()._evict_components(request_by_type, tracker, demand=demand, satisfied=satisfied)

    def _evict_one(self, tracker: dict[Any, int], lacks_kv: bool, lacks_state: bool) -> bool:
        if lacks_kv and self._stateless:
            self._prune(next(iter(self._stateless)), tracker)
            return True
        may_leave = self._may_leave if lacks_state else self._may_evict_leaf
        victim = self.policy.cheapest(may_leave, leaves_only=not lacks_state)
        if victim is None:
            return False
        score, checkpoint = victim
        self.policy.evicting(score)
        if self._may_evict_leaf(checkpoint):
            self._evict_device_leaf(checkpoint.key, tracker)
        else:
            self._drop_state(checkpoint)
            tracker[_STATE] += 1
        return True

    def _prune(self, node: int, tracker: dict[Any, int]) -> None:
        """Evict `node` and the nodes above it, as far as no checkpoint or request needs them."""
        self._stateless.pop(node)
        for gone, info in enumerate(reversed(self._path(node))):
            node = info.node_id
            if (
                info.num_children > min(gone, 1)
                or node in self._locks
                or self._state_of(node) is not None
            ):
                self._stateless.pop(node, None)
                return
            self._stateless.pop(node, None)
            super()._evict_device_leaf(node, tracker)

    def _may_leave(self, checkpoint: Checkpoint) -> bool:
        return self._may_evict_leaf(checkpoint) or self._may_drop_state(checkpoint)

    def _may_evict_leaf(self, checkpoint: Checkpoint) -> bool:
        node = checkpoint.key
        return not checkpoint.children and node not in self._locks and not self._child_count(node)

    def _may_drop_state(self, checkpoint: Checkpoint) -> bool:
        node = checkpoint.key
        return (
            node not in self._pins
            and self._node_below(checkpoint) is not None
            and self._child_count(node) == 1
        )

    def _drop_states_above(self, tail: int | None, keep: Sequence[int]) -> None:
        """SGLang drops every unlocked state above a node, so lock those that are to stay."""
        core, result = self.tree_core, BaseEvictionResult()
        held = [(node, core.inc_lock_ref(node, (_KV,)).to_dec_params()) for node in keep]
        core.evict_excess_path_states(
            tail, result.device_frees, result.host_frees, result.cache_actions
        )
        for node, receipt in held:
            core.dec_lock_ref(node, receipt)
        self._apply_eviction_result(result)

    def _drop_state(self, checkpoint: Checkpoint) -> None:
        ancestors = []
        above = checkpoint.parent
        while above is not None:
            ancestors.append(above.key)
            above = above.parent
        below = self._stateless_below.get(checkpoint.key)
        self._drop_states_above(self._node_below(checkpoint), keep=ancestors)
        if checkpoint.key in self.policy.checkpoints:
            raise RuntimeError("SGLang's tree kept a state that it was asked to drop")
        if below in self._stateless and checkpoint.parent is not None:
            self._stateless_below[checkpoint.parent.key] = below  # type: ignore[assignment]

    def _node_below(self, checkpoint: Checkpoint) -> int | None:
        """A descendant with no checkpoint in between."""
        if checkpoint.children:
            return next(iter(checkpoint.children))
        node = self._stateless_below.get(checkpoint.key)
        return node if node in self._stateless else None

    def _note_if_stateless(self, node: int) -> None:
        if self.follows_policy and not self.is_root(node) and self._state_of(node) is None:
            self._stateless[node] = None
            if (above := self._checkpoint_at_or_above(node)) is not None:
                self._stateless_below[above] = node

    def _checkpoint_at_or_above(self, node: int | None) -> int | None:
        while node is not None and node not in self.policy.checkpoints:
            node = self.tree_core.get_parent_node_id(node)
        return node

    def _is_below(self, node: int | None, upper: int, limit: int | None) -> bool:
        while node not in (upper, limit, None):
            node = self.tree_core.get_parent_node_id(node)
        return node == upper

    def _state_of(self, node: int) -> Any:
        return self.tree_core.get_component_device_value(node, _STATE)

    def _path(self, node: int) -> Sequence[Any]:
        return self.tree_core.collect_path_info([node])[0]  # type: ignore[no-any-return]

    def _child_count(self, node: int) -> int:
        return int(self._path(node)[-1].num_children)

    def _state_tokens(self) -> float:
        """A state's price in tokens of KV: by bytes in one memory, by scarcity in two pools."""
        allocator = self.token_to_kv_pool_allocator
        if not allocator.pools_share_memory:
            return float(allocator.size / allocator.state_slots.size)
        return float(
            allocator.mamba_allocator.entry_bytes / allocator.full_attn_allocator.entry_bytes
        )


def _decrement(counts: Counter[int], node: int) -> None:
    counts[node] -= 1
    if counts[node] <= 0:
        del counts[node]


def _visit_of(req: Any) -> Visit:
    visit: Visit | None = getattr(req, "gdn_visit", None)
    if visit is None:
        namespace = zlib.crc32(repr((req.extra_key, req.cache_salt)).encode())
        visit = req.gdn_visit = Visit(req.origin_input_ids, len(req.origin_input_ids), namespace)
    visit.tokens = req.full_untruncated_fill_ids
    return visit
