"""SGLang's prefill adder, which asks the manager who waits and where a prefill is cut."""

from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
from typing_extensions import override

from sglang_gdn_cache.core import Verdict
from sglang_gdn_cache.engine.scheduler import bindings
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.requests import hit_of


class GdnPrefillAdder(PrefillAdder):
    """SGLang builds one adder for each pass over its queue."""

    tree_cache: GdnRadixCache
    _pass_is_useful: bool | None = None
    """None until the pass has begun."""
    _takes_over: Req | None = None
    """The candidate that is to run in the slot of the checkpoint that it hit."""
    _chunk_start = 0
    """The depth at which the chunk that is being sized starts."""

    @override
    def budget_state(self) -> AddReqResult:
        """Begin the pass, and end it at once if it would only hold the same requests again."""
        if self._pass_is_useful is None:
            cache = self.tree_cache
            cache.ranks.next_round()
            cache.clock.tick()
            self._pass_is_useful = cache.manager.begin_pass(self.waiting_queue_len)
        return super().budget_state() if self._pass_is_useful else AddReqResult.OTHER

    @override
    def add_one_req(
        self, req: Req, has_chunked_req: bool, truncation_align_size: int | None
    ) -> AddReqResult:
        """Have a request wait, or let SGLang admit it with one slot and then tell the cache."""
        if (result := self._screen(req, has_chunked_req)) is not None:
            return result
        self._takes_over = None
        self._reclaim_standbys(req)
        self._takes_over = req if self._only_its_hit_is_left(req) else None
        result = super().add_one_req(req, has_chunked_req, truncation_align_size)
        if not self.can_run_list or self.can_run_list[-1] is not req:
            return result
        # Only now has SGLang dropped the lock that it holds on the match while it decides.
        self.tree_cache.admit(req, take_over=self._takes_over is req)
        return result if result is AddReqResult.CONTINUE else self.budget_state()

    @override
    def _state_slots_for_req(self, req: Req, *, include_host_hit: bool = False) -> int:
        """Charge no slot to a request that takes over the slot of its hit."""
        if req is self._takes_over:
            return 0
        return super()._state_slots_for_req(req, include_host_hit=include_host_hit)

    @override
    def batch_is_full_after_rejection(self, req: Req) -> bool:
        """Try again at the next step while slots are borrowed, and not only when a request ends."""
        is_brief = self.tree_cache.manager.has_borrowed_slots()
        return not is_brief and super().batch_is_full_after_rejection(req)

    @override
    def _mamba_branch_cut(
        self, req: Req, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        """The length at which a prefill is to stop for a checkpoint, if the core wants a cut."""
        cache, self._chunk_start = self.tree_cache, prefix_len
        end = len(req.full_untruncated_fill_ids)
        if chunk_limit is not None:
            end = min(end, prefix_len + chunk_limit)
        cut = cache.manager.cut(cache.requests.of(req), prefix_len, end)
        # A cut costs a forward, which is wasted unless the save has a slot beside the row's own.
        if cut is None or not self._slots_fit(self._state_slots_for_req(req) + 1):
            return None
        return (cut - prefix_len) // cut_alignment * cut_alignment or None

    @override
    def floor_chunked_tokens(self, trunc_len: int, remaining: int) -> int:
        """End a middle chunk on a page, so that it and those after it can be saved.

        SGLang calls this for a request that it continues, just after `_mamba_branch_cut`.
        """
        length = super().floor_chunked_tokens(trunc_len, remaining)
        if length >= remaining or length < self.page_size:
            return length
        return length - (self._chunk_start + length) % self.page_size

    def _screen(self, req: Req, has_chunked_req: bool) -> AddReqResult | None:
        """CONTINUE passes over `req`, OTHER ends the pass, and None leaves the choice to SGLang."""
        cache, manager = self.tree_cache, self.tree_cache.manager
        request, arrived = cache.requests.queue(req), req.time_stats.wait_queue_entry_time
        if request.guess is not None:
            return None
        verdict = manager.screen(request, hit_of(req), arrived)
        if verdict is Verdict.END_PASS:
            return AddReqResult.OTHER
        if verdict is Verdict.HOLD:
            bindings.drop_state_source(req.kv)
            return AddReqResult.CONTINUE
        if verdict is Verdict.MATCH_AND_GO:
            req.init_next_round_input(cache, defer_cow_slot=True)
        if manager.wait_for_prefill(request, hit_of(req)):
            return AddReqResult.CONTINUE
        if (
            (has_chunked_req or self.new_chunked_req)
            and request.hints
            and manager.cut(request, hit_of(req), len(request.tokens)) is not None
        ):
            return AddReqResult.OTHER  # SGLang tracks one unfinished prefill at a time.
        return None

    def _reclaim_standbys(self, req: Req) -> None:
        """Free the standbys that `req` needs. SGLang's budget has only free and evictable slots."""
        cache, manager = self.tree_cache, self.tree_cache.manager
        if not manager.has_standbys():
            return
        needed = self._state_slots_for_req(req, include_host_hit=True)
        # Locking the match takes at most one slot from the budget, and in unified memory its KV.
        if needed and (cache.slots.shares_memory or not self._slots_fit(needed + 1)):
            with cache.match_locked(req):
                while not self._slots_fit(needed) and manager.give_up_a_standby():
                    pass

    def _only_its_hit_is_left(self, req: Req) -> bool:
        cache = self.tree_cache
        if (
            req.kv.mamba_cow_src_index is None
            or req.needs_host_load_back()
            or cache.mamba_evictable_size() != 1
        ):
            return False
        with cache.match_locked(req):
            return not cache.mamba_evictable_size() and not self._slots_fit(1)

    def _slots_fit(self, count: int) -> bool:
        return self.memory_budget.state_slots_fit(count)
