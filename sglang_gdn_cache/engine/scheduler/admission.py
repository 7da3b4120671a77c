"""SGLang's prefill adder, which asks the core who waits and where a prefill is cut."""

from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.engine.scheduler.overload import Overload
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import Req

if TYPE_CHECKING:
    from sglang_gdn_cache.engine.seams.shapes import Adder as PrefillAdder
else:
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder


class _Cache(Protocol):
    manager: Manager
    requests: Requests
    overload: Overload

    def admit(self, req: Req, take_over: bool) -> None: ...
    def mamba_evictable_size(self) -> int: ...


class GdnPrefillAdder(PrefillAdder):
    tree_cache: _Cache
    _takes_over: Req | None = None
    """The candidate that is to run in the slot of the checkpoint that it hit."""
    _chunk_start = 0

    @cached_property
    def _looks_at_queue(self) -> bool:
        return self.tree_cache.overload.begin_pass(self.waiting_queue_len)

    def budget_state(self) -> object:
        """SGLang asks before it matches each candidate."""
        return super().budget_state() if self._looks_at_queue else AddReqResult.OTHER

    def add_one_req(
        self, req: Req, has_chunked_req: bool, truncation_align_size: int | None
    ) -> object:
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
        self._reclaim_standbys(req)
        self._takes_over = req if self._only_its_hit_is_left(req) else None
        result = super().add_one_req(req, has_chunked_req, truncation_align_size)
        if not self.can_run_list or self.can_run_list[-1] is not req:
            return result
        # Only now has SGLang dropped the lock that it holds on the match while it decides.
        cache.admit(req, take_over=self._takes_over is req)
        return self.budget_state()

    def batch_is_full_after_rejection(self, req: Req) -> bool:
        # SGLang would wait for a request to finish, but borrowed slots come back within a step.
        borrowed = self.tree_cache.manager.saves.borrowed
        return not borrowed and super().batch_is_full_after_rejection(req)

    def floor_chunked_tokens(self, trunc_len: int, remaining: int) -> int:
        """End a middle chunk on a page, so that it and those after it can be saved."""
        length = super().floor_chunked_tokens(trunc_len, remaining)
        if length >= remaining or length < self.page_size:
            return length
        return length - (self._chunk_start + length) % self.page_size

    def add_chunked_req(self, req: Req, truncation_align_size: int | None = None) -> Req | None:
        self._chunk_start = req.prefix_len
        return super().add_chunked_req(req, truncation_align_size)

    def _state_slots_for_req(self, req: Req, *, include_host_hit: bool = False) -> int:
        if req is self._takes_over:
            return 0
        return super()._state_slots_for_req(req, include_host_hit=include_host_hit)

    def _mamba_branch_cut(
        self, req: Req, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        cache = self.tree_cache
        end = len(req.full_untruncated_fill_ids)
        if chunk_limit is not None:
            end = min(end, prefix_len + chunk_limit)
        cut = cache.manager.admission.cut(cache.requests.of(req), prefix_len, end)
        # A cut costs a forward, which is wasted unless the save has a slot beside the row's own.
        if cut is None or not self.memory_budget.state_slots_fit(
            self._state_slots_for_req(req) + 1
        ):
            return None
        return (cut - prefix_len) // cut_alignment * cut_alignment or None

    def _reclaim_standbys(self, req: Req) -> None:
        """SGLang's budget sees free and evictable slots, and a standby is neither."""
        saves = self.tree_cache.manager.saves
        if saves.standbys:
            needed = super()._state_slots_for_req(req, include_host_hit=True)
            with self._lock_node(req.last_node):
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
        with self._lock_node(req.last_node):
            return not cache.mamba_evictable_size() and not self.memory_budget.state_slots_fit(1)
