"""The radix cache that SGLang's scheduler talks to. It passes each event on to the core."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import cast

from sglang.srt.runtime_context import (
    get_exec,
    get_memory,
    get_schedule,
    get_spec,
    mamba_cache_chunk_size,
    mamba_track_grid,
    max_speculative_num_draft_tokens,
)

from sglang_gdn_cache.core.eviction import POLICIES
from sglang_gdn_cache.core.manager import Manager
from sglang_gdn_cache.core.placement.exact import Placement
from sglang_gdn_cache.core.placement.grid import GridPlacement
from sglang_gdn_cache.core.plan import Row
from sglang_gdn_cache.core.slots import Role, SlotId, StateError
from sglang_gdn_cache.engine import seams
from sglang_gdn_cache.engine.hooks.report import meta_info_of
from sglang_gdn_cache.engine.launch.settings import Settings
from sglang_gdn_cache.engine.scheduler import backports
from sglang_gdn_cache.engine.scheduler.admission import GdnPrefillAdder
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.device import StateDevice
from sglang_gdn_cache.engine.scheduler.fences import Fences, PipelineFences, TransferFences
from sglang_gdn_cache.engine.scheduler.generations import Generations
from sglang_gdn_cache.engine.scheduler.metrics import Metrics
from sglang_gdn_cache.engine.scheduler.overload import Overload
from sglang_gdn_cache.engine.scheduler.ranks import Ranks
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.scheduler.sessions import TreeSessions
from sglang_gdn_cache.engine.scheduler.tiers.cache import TieredCache
from sglang_gdn_cache.engine.scheduler.tiers.tree import TieredTree
from sglang_gdn_cache.engine.scheduler.tiers.tree_core import TieredTreeCore
from sglang_gdn_cache.engine.scheduler.tree import STATE, RadixTree
from sglang_gdn_cache.engine.scheduler.usage import Pools
from sglang_gdn_cache.engine.seams.shapes import (
    Batch,
    CacheParams,
    MatchParams,
    MatchResult,
    Req,
    Stream,
)
from sglang_gdn_cache.engine.seams.tier_shapes import HostMatch, NamespacedKey


class GdnRadixCache(TieredCache):
    """SGLang's tree, with checkpoints saved by promotion and one slot per running request."""

    placement_class = Placement
    pools: Pools
    """Set together with `metrics`."""

    def __init__(self, params: CacheParams, scan_chunk: int = 1) -> None:
        # With a cap of none per path, `evict_excess_path_states` drops any state that we expose.
        with get_exec().mamba.override(mamba_path_state_cap=0):
            super().__init__(params)
        self.settings = settings = Settings.from_environment()
        self.metrics: Metrics | None = None
        self._reported_changes: object = None
        self._in_result = False
        self.requests = Requests()
        self.generations = Generations(self.requests)
        self.ranks = Ranks(self)
        self.slots = PoolAllocator(self, self.requests, self.ranks)
        self.session = TreeSessions(self)
        self._slots_lag = bool(get_exec().mamba.enable_linear_replayssm_spec)
        self.states = StateDevice(
            self, self.requests, self.slots, self.placement_class is Placement
        )
        self.tree = (TieredTree if isinstance(self.tree_core, TieredTreeCore) else RadixTree)(
            self,
            self.requests,
            self.slots,
            insert=super().checkpoint_into_tree,
            evict_leaf=self._evict_leaf_unseen,
            freed=self._freed,
        )
        # SGLang's interval is short of the scan's chunk when a multimodal config nests that.
        interval = math.lcm(mamba_cache_chunk_size(), scan_chunk)
        # The scan's chunks start where a forward does, so only a hit on their grid keeps the bits.
        bit_for_bit = get_exec().deterministic.enable_deterministic_inference
        placement = self.placement_class(
            page=interval if bit_for_bit else params.page_size,
            snapshot_interval=interval,
            tail_tokens=settings.tail_tokens,
            split_tokens=settings.split_tokens,
            chunk_tokens=settings.chunk_tokens,
            reply_interval=mamba_track_grid(params.page_size),
        )
        speculates = get_spec().speculative_algorithm is not None
        self.manager = Manager(
            self.tree,
            self.slots,
            self.states,
            placement,
            POLICIES[settings.eviction],
            settings.max_waits,
            max_speculative_num_draft_tokens() if speculates else 0,
            self.open_host(),
        )
        self.overload = Overload(
            self, self.manager, self.requests, self.slots, self.ranks, settings.max_hold_seconds
        )
        self._own_the_checkpoints()

    def reset(self) -> None:
        super().reset()
        if hasattr(self, "manager"):  # SGLang's constructor resets too.
            self.tree.clear()
            self.generations.begin(0)
            if self.host is not None:
                self.host.clear()
                self.storage.flushed()
            self.slots.indices.clear()
            self.manager.flush()
            self.overload.gate.flush()
            self._reported_changes = None
            if self.metrics is not None:
                # SGLang empties the pools only after this, and no step may follow for long.
                self.metrics.update(self.manager.stats, self.pools.empty)

    @property
    def has_pinned_device_slots(self) -> bool:
        """Makes SGLang's admission count slots."""
        return True

    def match_prefix(self, params: MatchParams) -> MatchResult:
        if params.req is not None:
            self.generations.enter(params.req, cast(NamespacedKey, params.key))
        result = super().match_prefix(self.overload.to_match(params))
        if params.cow_mamba and params.req is not None:
            request = self.requests.of(params.req)
            request.kv_matched, request.match_limit = result.full_kv_hit_length, len(params.key)
        if self.host is not None and params.req is not None:
            self.matched(params.req, cast(HostMatch, result))
        return result

    def admit(self, req: Req, take_over: bool) -> None:
        """Start a request whose match is locked."""
        request, depth, kv = self.requests.of(req), req.prefix_len, req.kv
        self.requests.running[request] = req
        hit = None
        if depth and kv.mamba_cow_src_index is not None:
            index = self.tree_core.get_component_device_value(req.last_node, STATE)
            hit = None if index is None else self.slots.id_of(index)
            has_state = hit is not None
        else:
            has_state = not depth or (kv.holds_mamba and not kv.mamba_needs_clear)
        if not has_state:
            raise StateError(f"request {req.rid} matched {depth} tokens that have no state")
        left_below = self.left_below(req)
        if not req.retracted_stain:
            loaded = bool(depth) and hit is None
            report = self.manager.explain(request, depth, loaded, left_below)
            vars(req)["gdn_report"] = report.as_json()
        if depth:
            held, req.lock = req.lock, self.lock(req.last_node, (STATE,))
            self.unlock(held)
        self.manager.admit(request, depth, hit, take_over)
        self.overload.admitted(req)
        self.slots.rebalance(len(request.tokens) - depth)
        if take_over and request.live is not None:
            backports.set_state_slot(kv, self.slots.indices[request.live.id][0])
        backports.drop_state_source(kv)

    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: object) -> None:
        request = self.requests.of(req)
        if req.finished():
            # ReplaySSM keeps a verify's latest tokens in the request's ring, and not in its slot.
            stale = self._slots_lag and up_to > request.prefill_end
            self.manager.finished(request, up_to, overran=stale)
        else:
            self.manager.computed(request, up_to)

    def claim_kv_row(self, req: Req) -> bool:
        """SGLang inserts nothing of a request whose verify overran its end. Its saves hold."""
        if req.skip_radix_cache_insert and req.finished() and req.kv.holds_kv:
            self.manager.finished(self.requests.of(req), req.owned_kv_len(), overran=True)
        return super().claim_kv_row(req)

    def lease_checkpoint_state_slots(self, reqs: Sequence[Req]) -> AbstractContextManager[None]:
        return nullcontext()

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        if (request := getattr(req, "gdn", None)) is not None:
            self.manager.release(request)
            self.requests.running.pop(request, None)
            self.overload.released(req, answered=checkpointed)
        backports.set_state_slot(req.kv, None)
        backports.drop_state_source(req.kv)
        if not self._in_result:  # As when a transfer ends: no step may follow for long.
            self.report_metrics()

    def slot_counts(self) -> dict[str, int]:
        held = self.manager.ledger.held
        return {
            Role.FREE: self.token_to_kv_pool_allocator.state_slots.available_size(),
            Role.LIVE: held[Role.LIVE],
            Role.RESERVED: held[Role.RESERVED],
            Role.CHECKPOINT: self.mamba_evictable_size() + self.mamba_protected_size(),
        }

    def report_metrics(self) -> None:
        if self.metrics is None:
            return
        stats = self.manager.stats
        changes = self.manager.ledger.changes, stats.held_back, stats.held_back_seconds
        if changes != self._reported_changes:
            self._reported_changes = changes
            held = self.slot_counts()
            del held[Role.FREE]
            self.metrics.update(stats, self.pools.usage(held))

    # A patched SGLang makes the calls below itself. On a stock one, `hooks` makes them.

    def get_prefill_adder_class(self) -> type:
        return GdnPrefillAdder

    def attach_streams(self, schedule_stream: Stream, forward_stream: Stream) -> None:
        overlaps = get_schedule().launches_before_result
        if (overlaps or self.pp_size > 1) and forward_stream is not schedule_stream:
            kind = Fences if overlaps else PipelineFences
            slots_move = get_memory().enable_unified_memory
            self.states.fences = kind(schedule_stream, forward_stream, slots_move)
        if self.cache_controller is not None:
            self.states.transfers = TransferFences(self, schedule_stream)

    def before_launch(self, batch: Batch) -> None:
        with self.states.preparing(batch):
            self._prepare(batch)

    def _prepare(self, batch: Batch) -> None:
        # SGLang would clear a new slot on the forward stream, after our restore had filled it.
        backports.skip_state_init(batch)
        requests = self.requests.of_running(batch.reqs)
        if batch.forward_mode.is_decode():
            self.manager.steps.decode(requests)
        else:
            # The idle batch of a data-parallel rank has no lengths.
            spans = zip(requests, batch.prefix_lens or (), batch.extend_lens or (), strict=True)
            self.manager.steps.prefill([Row(each, start, start + n) for each, start, n in spans])
            # A request that ends with its prefill is answered before its saves are published.
            for req, request in zip(batch.reqs, requests, strict=True):
                if request.saved_for_hints:
                    vars(req)["gdn_report"]["saved"] = request.saved_for_hints

    def after_launch(self, batch: Batch) -> None:
        self.manager.steps.launched()
        if batch.forward_mode.is_decode():
            self.manager.policy.tend()

    def before_result(self, batch: Batch) -> None:
        self._in_result = True
        self.overload.clock.tick()
        self.manager.steps.before_result()

    def after_result(self, batch: Batch) -> None:
        self._in_result = False
        self.manager.steps.processed()
        self.overload.processed()
        self.report_metrics()

    def request_meta_info(self, req: Req) -> object:
        return meta_info_of(req)

    def _freed(self, slot: SlotId) -> None:
        node = self.manager.ledger.slots[slot].node
        assert node is not None
        self.tree.guards.lifted.pop(node, None)
        if self.states.transfers is not None:
            self.states.transfers.state_freed(node)
        self.manager.freed(slot)

    def _own_the_checkpoints(self) -> None:
        tree = self.tree
        if seams.patched():
            self.set_state_checkpoint_owner(tree)  # type: ignore[attr-defined]
            return
        # The kernels keep their snapshot paths, but a new row takes no tracking slots.
        self.req_to_token_pool.enable_mamba_extra_buffer = False
        # Wrapping the instance keeps the Rust tree core, which a component class would not.
        component = self.components[STATE]
        component.prepare_for_caching_req = tree.prepare_for_caching_req
        component.cleanup_after_caching_req = tree.cleanup_after_caching_req
        component._free_mamba_value = tree.freed_by_tree


class CuttingCache(GdnRadixCache):
    """For a model whose layers give a row one snapshot in a forward, on their own grid."""

    placement_class = GridPlacement
