"""SGLang's adder and tree, with the methods that patches/ gives their subclasses to override.

The patches document them. On a patched SGLang, these names are SGLang's own classes.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult
from sglang.srt.mem_cache.unified_cache.cache_action import MambaEvictExcessPathStates
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult

from sglang_gdn_cache.engine.seams import patched
from sglang_gdn_cache.engine.seams.shapes import Component, Req, Tracker

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.shapes import Adder as PrefillAdder
    from sglang_gdn_cache.engine.seams.shapes import TreeCache as UnifiedRadixCache
else:
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class HookedAdder(PrefillAdder):
    _continuing: Req

    @abstractmethod
    def considers_queue(self) -> bool: ...
    @abstractmethod
    def screen_req(self, req: Req, has_chunked_req: bool) -> object: ...
    @abstractmethod
    def on_admitted(self, req: Req) -> None: ...
    @abstractmethod
    def expects_free_slots(self) -> bool: ...
    @abstractmethod
    def takes_over_its_hit(self, req: Req) -> bool: ...
    @abstractmethod
    def chunk_length(self, req: Req, length: int, remaining: int) -> int: ...
    @abstractmethod
    def choose_cut(
        self, req: Req, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None: ...

    def state_slots_needed(self, req: Req, *, include_host_hit: bool = False) -> int:
        return self._state_slots_for_req(req, include_host_hit=include_host_hit)

    def budget_state(self) -> object:
        return super().budget_state() if self.considers_queue() else AddReqResult.OTHER

    def add_one_req(
        self, req: Req, has_chunked_req: bool, truncation_align_size: int | None
    ) -> object:
        if (verdict := self.screen_req(req, has_chunked_req)) is not None:
            return verdict
        verdict = super().add_one_req(req, has_chunked_req, truncation_align_size)
        if not self.can_run_list or self.can_run_list[-1] is not req:
            return verdict
        # Only now has SGLang dropped the lock that it holds on the match while it decides.
        self.on_admitted(req)
        return verdict if verdict is AddReqResult.CONTINUE else self.budget_state()

    def batch_is_full_after_rejection(self, req: Req) -> bool:
        return not self.expects_free_slots() and super().batch_is_full_after_rejection(req)

    def add_chunked_req(self, req: Req, truncation_align_size: int | None = None) -> Req | None:
        self._continuing = req
        return super().add_chunked_req(req, truncation_align_size)

    def floor_chunked_tokens(self, trunc_len: int, remaining: int) -> int:
        length = super().floor_chunked_tokens(trunc_len, remaining)
        return self.chunk_length(self._continuing, length, remaining)

    def _state_slots_for_req(self, req: Req, *, include_host_hit: bool = False) -> int:
        if self.takes_over_its_hit(req):
            return 0
        return super()._state_slots_for_req(req, include_host_hit=include_host_hit)

    def _mamba_branch_cut(
        self, req: Req, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        return self.choose_cut(
            req, prefix_len=prefix_len, chunk_limit=chunk_limit, cut_alignment=cut_alignment
        )


class HookedCache(UnifiedRadixCache):
    @abstractmethod
    def evict_first(self, tracker: Tracker, lacks: Callable[[Component], bool]) -> bool: ...
    @abstractmethod
    def trims_paths_on_insert(self) -> bool: ...

    def evict_leaf(self, node_id: int, tracker: Tracker) -> object:
        return super()._evict_device_leaf(node_id, tracker)

    def trim_path(self, node_id: int) -> int:
        result = BaseEvictionResult()
        self.tree_core.evict_excess_path_states(
            node_id, result.device_frees, result.host_frees, result.cache_actions
        )
        freed = len(result.device_frees.get(ComponentType.MAMBA, ()))
        self._apply_eviction_result(result)
        return freed

    def _apply_cache_action(self, action: object) -> None:
        if not isinstance(action, MambaEvictExcessPathStates) or self.trims_paths_on_insert():
            super()._apply_cache_action(action)

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> object:
        return self.evict_leaf(node_id, tracker)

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

        if not self.evict_first(tracker, lacks):
            super()._evict_components(request_by_type, tracker, demand=demand, satisfied=satisfied)


if patched() and not TYPE_CHECKING:
    HookedAdder, HookedCache = PrefillAdder, UnifiedRadixCache
