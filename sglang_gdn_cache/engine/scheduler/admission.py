"""Admission to a prefill batch: who waits, where a prefill is cut, and whose slot is used."""

from typing import Any

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder

from sglang_gdn_cache.engine.frontend.hints import positions_of
from sglang_gdn_cache.engine.scheduler.cache import GdnRadixCache
from sglang_gdn_cache.engine.scheduler.prefixes import common_length
from sglang_gdn_cache.engine.scheduler.records import ticket_of


class GdnPrefillAdder(PrefillAdder):
    tree_cache: GdnRadixCache
    _takes_over: Any = None
    """The candidate that is to run in the slot of the checkpoint that it hit."""

    def add_one_req(self, req: Any, has_chunked_req: bool, truncation_align_size: Any) -> Any:
        if self._waits_for_a_leader(req):
            return AddReqResult.CONTINUE
        if (has_chunked_req or self.new_chunked_req) and self._hint_needs_a_cut(req):
            return AddReqResult.OTHER  # SGLang tracks one unfinished prefill at a time.
        self._takes_over = req if self._only_its_hit_is_left(req) else None
        result = super().add_one_req(req, has_chunked_req, truncation_align_size)
        if not self.can_run_list or self.can_run_list[-1] is not req:
            return result
        # Only now has SGLang dropped the lock that it holds on the match while it decides.
        self.tree_cache.admit(req, take_over=self._takes_over is req)
        return self.budget_state()

    def batch_is_full_after_rejection(self, req: Any) -> bool:
        # SGLang would wait for a request to finish, but borrowed slots come back within a step.
        return not self.tree_cache.pool.borrowed and super().batch_is_full_after_rejection(req)

    def floor_chunked_tokens(self, trunc_len: int, remaining: int) -> int:
        """End a middle chunk on a page, so that it and those after it can be saved."""
        length = int(super().floor_chunked_tokens(trunc_len, remaining))
        if length >= remaining or length < self.page_size:
            return length
        return int(length - (self._chunk_start + length) % self.page_size)

    def add_chunked_req(self, req: Any, truncation_align_size: Any = None) -> Any:
        self._chunk_start: int = req.prefix_len
        return super().add_chunked_req(req, truncation_align_size)

    def _state_slots_for_req(self, req: Any, *, include_host_hit: bool = False) -> int:
        if req is self._takes_over:
            return 0
        return int(super()._state_slots_for_req(req, include_host_hit=include_host_hit))

    def _mamba_branch_cut(
        self, req: Any, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        cache, run = self.tree_cache, ticket_of(req).run
        end = len(req.full_untruncated_fill_ids)
        if chunk_limit is not None:
            end = min(end, prefix_len + chunk_limit)
        points = run.points if run is not None else cache.points_for(req, prefix_len)
        cut = cache.placement.cut(points, prefix_len, end)
        # A cut costs a forward, which is wasted unless the save has a slot beside the row's own.
        if cut is None or not self.memory_budget.state_slots_fit(
            self._state_slots_for_req(req) + 1
        ):
            return None
        return (cut - prefix_len) // cut_alignment * cut_alignment or None

    def _hint_needs_a_cut(self, req: Any) -> bool:
        cache, start = self.tree_cache, req.prefix_len + req.host_hit_length
        if not positions_of(req):
            return False
        points = cache.points_for(req, start)
        return cache.placement.cut(points, start, len(req.full_untruncated_fill_ids)) is not None

    def _only_its_hit_is_left(self, req: Any) -> bool:
        cache = self.tree_cache
        if (
            req.kv.mamba_cow_src_index is None
            or req.needs_host_load_back()
            or cache.mamba_evictable_size() != 1
        ):
            return False
        with self._lock_node(req.last_node):
            return not cache.mamba_evictable_size() and not self.memory_budget.state_slots_fit(1)

    def _waits_for_a_leader(self, req: Any) -> bool:
        """Whether a prefill under way is about to save a prefix that `req` would compute."""
        cache, ticket = self.tree_cache, ticket_of(req)
        placement = cache.placement
        worthwhile = req.prefix_len + req.host_hit_length + placement.split_tokens + placement.grid
        if worthwhile > ticket.match_limit:
            return False
        for leader, run in cache.prefilling.items():
            first_time = leader.rid not in ticket.waited_for
            if first_time and len(ticket.waited_for) >= cache.settings.max_waits:
                continue
            shared = min(common_length(req, leader, worthwhile), ticket.match_limit)
            if shared <= run.published_to:
                continue
            if first_time:
                ticket.waited_for.append(leader.rid)
                ticket.shared = max(ticket.shared, shared)
                cache.share(leader, shared)
            return True
        return False
