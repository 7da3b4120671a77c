"""The radix cache that SGLang's scheduler talks to."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import mamba_cache_chunk_size

from sglang_gdn_cache.core.placement import Boundaries, Placement, Point, Prompt
from sglang_gdn_cache.core.reasons import explain
from sglang_gdn_cache.core.slots import Role, StateError
from sglang_gdn_cache.core.stats import Stats
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.frontend.hints import positions_of
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.launch.settings import Settings
from sglang_gdn_cache.engine.scheduler.callbacks import Callbacks
from sglang_gdn_cache.engine.scheduler.checkpoints import Checkpoints
from sglang_gdn_cache.engine.scheduler.eviction import EvictingCache
from sglang_gdn_cache.engine.scheduler.evidence import Evidence
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.engine.scheduler.pool import SlotPool
from sglang_gdn_cache.engine.scheduler.records import Run, ticket_of
from sglang_gdn_cache.engine.scheduler.steps import Steps
from sglang_gdn_cache.engine.scheduler.worker import Copier, Worker


class GdnRadixCache(Callbacks, EvictingCache):
    """SGLang's tree, with checkpoints saved by promotion and one slot per running request."""

    def __init__(
        self, params: Any, settings: Settings | None = None, placement: Placement | None = None
    ) -> None:
        self.settings = settings or Settings.from_environment()
        self.placement = placement or Placement(
            page=params.page_size,
            snapshot_interval=mamba_cache_chunk_size(),
            tail_tokens=self.settings.tail_tokens,
            split_tokens=self.settings.split_tokens,
            chunk_tokens=self.settings.chunk_tokens,
        )
        self.stats = Stats()
        self.markers: Markers | None = None
        self.metrics: Any = None
        self.worker = Worker(params.req_to_token_pool, params.token_to_kv_pool_allocator)
        self._locks_skip_state = False
        super().__init__(params, self.settings.eviction)
        self._forget_slots()

    def attach(self, restorer: Copier, fences: Fences) -> None:
        """Give the slots their tensors and streams. Without them only the books are kept."""
        self.worker.restorer, self.worker.fences = restorer, fences

    def reset(self) -> None:
        super().reset()
        if hasattr(self, "pool"):
            self._forget_slots()

    @property
    def has_pinned_device_slots(self) -> bool:
        """Makes SGLang's admission count slots."""
        return True

    def match_prefix(self, params: Any) -> Any:
        result = super().match_prefix(params)
        if params.cow_mamba and params.req is not None:
            ticket = ticket_of(params.req)
            ticket.kv_matched, ticket.match_limit = result.full_kv_hit_length, len(params.key)
        return result

    def points_for(self, req: Any, restored: int) -> list[Point]:
        """The checkpoints that `req` should leave, if it starts from depth `restored`."""
        if not _may_save(req):
            return []
        ticket = ticket_of(req)
        if ticket.boundaries is None:
            markers = self.markers
            ticket.boundaries = markers.find(req.origin_input_ids) if markers else Boundaries()
        shared = max(ticket.kv_matched, ticket.shared)
        return self.placement.points(
            Prompt(
                len(req.origin_input_ids), restored, shared, ticket.boundaries, positions_of(req)
            )
        )

    def share(self, req: Any, depth: int) -> None:
        """Tell a prefill under way that another request waits for its first `depth` tokens."""
        ticket, run = ticket_of(req), self.prefilling[req]
        if depth > run.launched_to and (ticket.shared <= run.launched_to or depth < ticket.shared):
            ticket.shared = depth
            run.points = self.points_for(req, run.launched_to)

    def admit(self, req: Any, take_over: bool = False) -> None:
        """Start the run of a request whose match is locked. Pins, or takes over, its hit."""
        depth, kv = req.prefix_len, req.kv
        length = len(req.full_untruncated_fill_ids)
        run = Run(length, self.points_for(req, depth), _may_save(req), depth, depth, depth)
        if not req.retracted_stain:
            self._report(req)
            self.note_admitted(req)
        if depth and kv.mamba_cow_src_index is not None:
            run.source = self.checkpoints.at(req)
            if not take_over:
                self.pool.pin_on(run.source, req.last_node)
        elif depth:
            if not kv.holds_mamba or kv.mamba_needs_clear:
                raise StateError(f"request {req.rid} matched {depth} tokens that have no state")
            # The host tier is filling the request's own slot.
            run.live = self.pool.adopt(kv.mamba_pool_idx, Role.LIVE)
            run.live.warm, run.live.depth = True, depth
        held, req.lock = req.lock, self.lock(req.last_node, (ComponentType.MAMBA,))
        self.unlock(held)
        if take_over and run.source is not None:
            self.checkpoints.take_over(run.source)
            run.live, run.source = run.source, None
            kv.mamba_pool_idx = run.live.index[0]
        kv.mamba_cow_src_index = None
        ticket_of(req).run = run
        if run.may_save:
            self.prefilling[req] = run

    def checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        run: Run = req.gdn.run
        if not run.may_save:
            return
        self.steps.publish(req, run, up_to)
        run.published_to = up_to
        if up_to >= run.prompt_length:
            self.prefilling.pop(req, None)
        if req.finished():
            self.steps.promote_last_state(req, run, up_to)
            depth = up_to // self.page_size * self.page_size
            if depth > req.kv.cache_protected_len:
                # KV without a state serves no hit, but shows the next request what it shares.
                self.insert_request(req, depth)

    def insert_request(self, req: Any, depth: int) -> None:
        """SGLang's insert of `req`'s first `depth` tokens, with whatever state is on offer."""
        self._locks_skip_state = True
        try:
            super().checkpoint_into_tree(req, up_to=depth)
        finally:
            self._locks_skip_state = False

    def lock(self, node_id: int, skip_lock_components: Sequence[Any] = ()) -> Any:
        """A request's own lock covers its KV alone; only a pin keeps a checkpoint."""
        if self._locks_skip_state:
            skip_lock_components = (ComponentType.MAMBA,)
        return super().lock(node_id, skip_lock_components)

    def lease_checkpoint_state_slots(self, reqs: Sequence[Any]) -> AbstractContextManager[None]:
        return nullcontext()

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        ticket = ticket_of(req)
        self.prefilling.pop(req, None)
        if ticket.run is not None:
            self.steps.release(req, ticket.run)
        ticket.run = req.kv.mamba_pool_idx = req.kv.mamba_cow_src_index = None
        req.kv.mamba_needs_clear = False

    def report_metrics(self) -> None:
        if self.metrics is not None and self.pool.changed:
            self.pool.changed = False
            self.metrics.update(self.stats, self.pool.counts())

    def _report(self, req: Any) -> None:
        ticket, restored = ticket_of(req), req.prefix_len
        kv_matched = max(ticket.kv_matched, restored)
        loss = self.evidence.deepest(req, restored, ticket.match_limit)
        reason, lost = explain(kv_matched, restored, loss, self.placement.slack)
        req.gdn_report = {"kv_matched": kv_matched, "restored": restored, "reason": reason.value}
        self.stats.requests[reason] += 1
        self.stats.tokens_lost[reason] += lost
        self.stats.tokens_restored += restored

    def _forget_slots(self) -> None:
        self.pool = SlotPool(self)
        self.evidence = Evidence()
        self.checkpoints = Checkpoints(self)
        self.steps = Steps(self)
        self.prefilling: dict[Any, Run] = {}
        """Requests whose prompt is not yet all published, oldest first."""
        if seams.patched():
            self.set_state_checkpoint_owner(self.checkpoints)
            return
        # The kernels keep their snapshot paths, but a new row takes no tracking slots.
        self.req_to_token_pool.enable_mamba_extra_buffer = False
        # Wrapping the instance keeps the Rust tree core, which a component class would not.
        component = self.components[ComponentType.MAMBA]
        component.prepare_for_caching_req = self.checkpoints.prepare_for_caching_req
        component.cleanup_after_caching_req = self.checkpoints.cleanup_after_caching_req
        component._free_mamba_value = self.checkpoints.freed_by_tree


def _may_save(req: Any) -> bool:
    """False for requests whose state their token ids alone do not determine."""
    return not req.skip_radix_cache_insert and req.bidir_prefix_len < 0 and req.beam_group is None
