"""SGLang's prefill adder, which asks the core who waits and where a prefill is cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Protocol

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.hooked import HookedAdder
from sglang_gdn_cache.engine.scheduler.overload import Overload
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import Req


class _Cache(Protocol):
    manager: Manager
    requests: Requests
    overload: Overload
    slots: PoolAllocator

    def admit(self, req: Req, take_over: bool) -> None: ...
    def mamba_evictable_size(self) -> int: ...
    def lock(self, node_id: int) -> object: ...
    def unlock(self, lock: object) -> None: ...


class GdnPrefillAdder(HookedAdder):
    tree_cache: _Cache
    _takes_over: Req | None = None
    """The candidate that is to run in the slot of the checkpoint that it hit."""

    @cached_property
    def _looks_at_queue(self) -> bool:
        return self.tree_cache.overload.begin_pass(self.waiting_queue_len)

    def considers_queue(self) -> bool:
        return self._looks_at_queue

    def screen_req(self, req: Req, has_chunked_req: bool) -> object:
        cache = self.tree_cache
        if cache.overload.yields(req):
            return AddReqResult.OTHER
        if cache.overload.holds(req):
            return AddReqResult.CONTINUE
        request, admission = cache.requests.of(req), cache.manager.admission
        start = req.prefix_len + req.host_hit_length
        if admission.waits(request, start):
            return AddReqResult.CONTINUE
        if (
            (has_chunked_req or self.new_chunked_req)
            and request.hints
            and admission.cut(request, start, len(request.tokens)) is not None
        ):
            return AddReqResult.OTHER  # SGLang tracks one unfinished prefill at a time.
        self._takes_over = None
        self._reclaim_standbys(req)
        self._takes_over = req if self._only_its_hit_is_left(req) else None
        return None

    def on_admitted(self, req: Req) -> None:
        self.tree_cache.admit(req, take_over=self._takes_over is req)

    def takes_over_its_hit(self, req: Req) -> bool:
        return req is self._takes_over

    def expects_free_slots(self) -> bool:
        """SGLang would wait for a request to finish, but borrowed slots come back within a step."""
        return bool(self.tree_cache.manager.saves.borrowed)

    def chunk_length(self, req: Req, length: int, remaining: int) -> int:
        """End a middle chunk on a page, so that it and those after it can be saved."""
        if length >= remaining or length < self.page_size:
            return length
        return length - (req.prefix_len + length) % self.page_size

    def choose_cut(
        self, req: Req, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        cache = self.tree_cache
        end = len(req.full_untruncated_fill_ids)
        if chunk_limit is not None:
            end = min(end, prefix_len + chunk_limit)
        cut = cache.manager.admission.cut(cache.requests.of(req), prefix_len, end)
        # A cut costs a forward, which is wasted unless the save has a slot beside the row's own.
        if cut is None or not self.memory_budget.state_slots_fit(self.state_slots_needed(req) + 1):
            return None
        return (cut - prefix_len) // cut_alignment * cut_alignment or None

    def _reclaim_standbys(self, req: Req) -> None:
        """SGLang's budget sees free and evictable slots, and a standby is neither."""
        cache = self.tree_cache
        saves = cache.manager.saves
        needed = self.state_slots_needed(req, include_host_hit=True) if saves.standbys else 0
        # Locking the match takes at most one slot from the budget, and in unified memory its KV.
        if needed and (
            cache.slots.shares_memory or not self.memory_budget.state_slots_fit(needed + 1)
        ):
            with self._match_locked(req):
                while not self.memory_budget.state_slots_fit(needed) and saves.give_up_a_standby():
                    pass

    def _only_its_hit_is_left(self, req: Req) -> bool:
        cache = self.tree_cache
        if (
            req.kv.mamba_cow_src_index is None
            or req.needs_host_load_back()
            or cache.mamba_evictable_size() != 1
        ):
            return False
        with self._match_locked(req):
            return not cache.mamba_evictable_size() and not self.memory_budget.state_slots_fit(1)

    @contextmanager
    def _match_locked(self, req: Req) -> Iterator[None]:
        lock = self.tree_cache.lock(req.last_node)
        try:
            yield
        finally:
            self.tree_cache.unlock(lock)
