"""The radix cache that SGLang's scheduler talks to. It passes each event on to the manager."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.base_prefix_cache import (
    DecLockRefParams,
    DecLockRefResult,
    IncLockRefResult,
    MatchPrefixParams,
    MatchResult,
    TreeLock,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.unified_cache.cache_action import (
    BackupKV,
    CacheAction,
    ComponentAction,
    MambaEvictExcessPathStates,
)
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_exec
from typing_extensions import override

from sglang_gdn_cache.core import Config, Manager, Match, Role, Row, SlotId, StateError
from sglang_gdn_cache.core.ports import Host
from sglang_gdn_cache.engine.frontend.markers import Markers
from sglang_gdn_cache.engine.launch.settings import Settings
from sglang_gdn_cache.engine.scheduler import bindings
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.device import StateDevice
from sglang_gdn_cache.engine.scheduler.events import CheckpointEvents
from sglang_gdn_cache.engine.scheduler.generations import Generations
from sglang_gdn_cache.engine.scheduler.metrics import Metrics
from sglang_gdn_cache.engine.scheduler.ranks import Ranks, SharedClock
from sglang_gdn_cache.engine.scheduler.requests import Requests, record_of
from sglang_gdn_cache.engine.scheduler.sessions import TreeSessions
from sglang_gdn_cache.engine.scheduler.tree import KV, STATE, RadixTree, Tracker
from sglang_gdn_cache.engine.seams import uses, writes


class GdnRadixCache(UnifiedRadixCache):
    """SGLang's tree, with checkpoints saved by promotion and one slot per running request.

    `startup.create_cache` builds it, lets SGLang add any host pools, and then calls `start`.
    """

    tree_class = RadixTree

    @writes(UnifiedRadixCache, "session")
    def __init__(self, params: CacheInitParams) -> None:
        """Build the ports, and run streaming sessions on the tree, where they hold no slot."""
        self._has_started = self._in_result = False
        # With a cap of none per path, `evict_excess_path_states` drops any state that we expose.
        with get_exec().mamba.override(mamba_path_state_cap=0):
            super().__init__(params)
        self.session = TreeSessions(self)
        self.settings = Settings.from_environment()
        self.requests = Requests()
        self.generations = Generations(self.requests)
        self.ranks = Ranks(self)
        self.clock = SharedClock(self.ranks)
        self.slots = PoolAllocator(self, self.requests, self.ranks)
        self.tree = self.tree_class(self, self.requests, self.slots, self._state_freed)
        self.metrics: Metrics | None = None
        self._slots_lag = bool(get_exec().mamba.enable_linear_replayssm_spec)

    def start(self, config: Config, markers: Markers | None) -> None:
        """Build the manager. Without `markers`, as in a replay, prompts are bare tokens."""
        self.config, self.requests.markers = config, markers or Markers()
        self.states = StateDevice(self, self.requests, self.slots, at_any_depth=not config.cuts)
        publishes = self.tree_core.kv_events.enabled
        self.events = CheckpointEvents(self, config.restorable_blocks) if publishes else None
        ports = self.tree, self.slots, self.states, self.clock, self._open_host(), self.events
        self.manager = Manager(config, *ports, markers.in_reply if markers else None)
        self._has_started = True

    def _open_host(self) -> Host | None:
        return None

    @override
    def reset(self) -> None:
        """Forget every checkpoint at a flush."""
        super().reset()
        if self._has_started:  # SGLang's constructor resets too.
            self.tree.clear()
            self.generations.begin(0)
            self.slots.indices.clear()
            self.manager.flush()
            if self.metrics is not None and (stats := self.manager.take_stats()):
                # SGLang empties the pools only after this, and no step may follow for long.
                self.metrics.update(stats, held=None)

    # A request: it is matched, admitted, inserted as it is computed, and released.

    @override
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Note how much KV a request matches, and spare a held request most of its matches."""
        if (req := params.req) is None:
            return super().match_prefix(params)
        self.generations.enter(req, params.key)
        # Storage would take a skipped match for a lost prefix, and fetch it again.
        request = None if self.enable_storage else record_of(req)
        skips = request is not None and not self.manager.begin_match(request)
        result = super().match_prefix(replace(params, key=params.key[:0]) if skips else params)
        if params.cow_mamba:
            request = self.requests.of(req)
            request.kv_matched, request.match_limit = result.full_kv_hit_length, len(params.key)
        return result

    @property
    @override
    def has_pinned_device_slots(self) -> bool:
        """Make SGLang's admission count state slots."""
        return True

    def admit(self, req: Req, take_over: bool) -> None:
        """Start a request whose match is locked. With `take_over` it runs in its hit's slot."""
        request, match = self.requests.start(req), self._match_of(req, take_over)
        self.manager.admit(request, match)
        self.slots.rebalance(len(request.tokens) - match.depth)
        if take_over and match.slot is not None:
            bindings.set_state_slot(req.kv, self.slots.indices[match.slot][0])
        bindings.drop_state_source(req.kv)

    def _match_of(self, req: Req, take_over: bool) -> Match:
        depth, kv = req.prefix_len, req.kv
        if depth and kv.mamba_cow_src_index is not None:
            index = self.tree_core.get_component_device_value(req.last_node, STATE)
            if index is not None:
                return Match(depth, self.slots.id_of(index), take_over)
        elif not depth or (kv.holds_mamba and not kv.mamba_needs_clear):
            return Match(depth)
        raise StateError(f"request {req.rid} matched {depth} tokens that have no state")

    @override
    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: object) -> None:
        """Have the core publish a request's saves, in place of SGLang's own insert."""
        request = self.requests.of(req)
        if req.finished():
            # ReplaySSM keeps a verify's latest tokens in the request's ring, and not in its slot.
            stale = self._slots_lag and up_to > request.prefill_end
            self.manager.finished(request, up_to, overran=stale)
        else:
            self.manager.computed(request, up_to)

    def after_abort(self) -> None:
        for request, req in self.requests.running.items():
            if req.to_finish is not None:
                self.manager.aborted(request)

    @override
    def claim_kv_row(self, req: Req) -> bool:
        """Publish the saves of a request whose verify overran its end, which SGLang would skip."""
        if req.skip_radix_cache_insert and req.finished() and req.kv.holds_kv:
            self.manager.finished(self.requests.of(req), req.owned_kv_len(), overran=True)
        return super().claim_kv_row(req)

    @override
    def lease_checkpoint_state_slots(self, reqs: Sequence[Req]) -> AbstractContextManager[None]:
        """Lease no slots for SGLang's own checkpoints, since the core has reserved ours."""
        return nullcontext()

    @override
    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        """Have the core free a request's slots, in place of SGLang."""
        if (request := record_of(req)) is not None:
            self.manager.release(request, req.seqlen if checkpointed else None)
            self.requests.end(request)
        bindings.set_state_slot(req.kv, None)
        bindings.drop_state_source(req.kv)
        if not self._in_result:  # As when a transfer ends: no step may follow for long.
            self.report_metrics()

    # A step. The wrappers in `hooks/scheduler.py` make these calls.

    def before_launch(self, batch: ScheduleBatch) -> None:
        with self.states.preparing(batch):
            bindings.skip_state_init(batch)
            requests = self.requests.of_running(batch.reqs)
            if batch.forward_mode.is_decode():
                self.manager.decode(requests)
                return
            # The idle batch of a data-parallel rank has no lengths.
            spans = zip(requests, batch.prefix_lens or (), batch.extend_lens or (), strict=True)
            self.manager.prefill([Row(each, start, start + n) for each, start, n in spans])

    def after_launch(self, batch: ScheduleBatch) -> None:
        self.manager.launched(batch.forward_mode.is_decode())

    def before_result(self) -> None:
        self._in_result = True
        self.clock.tick()
        self.manager.before_result()

    def after_result(self) -> None:
        self._in_result = False
        self.manager.processed()
        if self.requests.queued:
            for request in self.requests.take_aborted():
                self.manager.release(request)
        self.report_metrics()

    # Eviction.

    @override
    @uses(UnifiedRadixCache, "_pool_available")
    def _evict_components(
        self,
        request_by_type: Tracker,
        tracker: Tracker,
        *,
        demand: Tracker | None = None,
        satisfied: Callable[[], bool] | None = None,
    ) -> None:
        """Evict our policy's victims. SGLang's own walk then takes any more that it counted on."""
        shared = self.slots.shares_memory

        def lacks(kind: ComponentType) -> bool:
            if satisfied is not None:
                return (shared or tracker[kind] < request_by_type[kind]) and not satisfied()
            if demand is None or kind not in demand:
                return tracker[kind] < request_by_type[kind]
            return self._pool_available(kind) < demand[kind]

        self.tree.tracker = tracker
        if shared or lacks(STATE):
            done = self.manager.evict(lambda: (lacks(KV), lacks(STATE)))
        else:
            with self.slots.gathering():  # Each return of slots to the pool is a launch.
                done = self.manager.evict(lambda: (lacks(KV), False))
        self.tree.tracker = defaultdict(int)
        if done:
            return
        # Running requests may hold all the KV of long chats, whose many states then stay guarded.
        if lacks(STATE) or self.full_evictable_size():
            self.tree.guards.lift_all()
        super()._evict_components(request_by_type, tracker, demand=demand, satisfied=satisfied)

    @override
    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> BackupKV | None:
        """Tell the core of a leaf that SGLang's own walk evicts."""
        parent = self.tree.parent(node_id)
        assert parent is not None
        backup = super()._evict_device_leaf(node_id, tracker)
        self.tree.leaf_left(node_id, parent)
        self.manager.leaf_left(node_id, parent)
        return backup

    @override
    def _apply_cache_action(self, action: CacheAction | ComponentAction) -> None:
        """Keep an insert from dropping the other states on its path, as the cap of none would."""
        if not isinstance(action, MambaEvictExcessPathStates):
            super()._apply_cache_action(action)

    @uses(UnifiedRadixCache, "_fenced_write_acks")
    def _state_freed(self, slot: SlotId) -> None:
        """Tell the core of a freed slot, and have restores wait for any write-back from it."""
        node = self.manager.freed(slot)
        self.tree.guards.lifted.pop(node, None)
        if self.states.transfers is not None:
            self.states.transfers.state_freed(node, self._fenced_write_acks)

    # Locks. The tree core does not say which nodes are locked, so `RadixTree` counts them.

    @override
    def lock(
        self, node_id: int, skip_lock_components: Sequence[ComponentType] = ()
    ) -> TreeLock | None:
        """Lock only the KV for a request that inserts, since only a pin may keep a checkpoint."""
        return super().lock(node_id, (STATE,) if self.tree.inserting else skip_lock_components)

    @contextmanager
    def match_locked(self, req: Req) -> Iterator[None]:
        """Keep what a waiting request has matched from eviction."""
        lock = self.lock(req.last_node)
        try:
            yield
        finally:
            self.unlock(lock)

    @override
    def inc_lock_ref(
        self, node_id: int, skip_lock_components: Sequence[ComponentType] = ()
    ) -> IncLockRefResult:
        """Count a lock, so that the policy passes over the node."""
        self.tree.count_lock(node_id, skip_lock_components, 1)
        return super().inc_lock_ref(node_id, skip_lock_components)

    @override
    def dec_lock_ref(  # type: ignore[override]  # SGLang's own two base classes disagree.
        self, node_id: int, params: DecLockRefParams, skip_swa: bool = False
    ) -> DecLockRefResult:
        """Count the end of a lock, after which the node may be a victim again."""
        self.tree.count_lock(node_id, params.skipped_lock_components, -1)
        self.manager.unlocked(node_id)
        return super().dec_lock_ref(node_id, params, skip_swa)

    @override
    def mamba_evictable_size(self, include_pinned: bool = True) -> int:
        """Count a state as evictable if its only lock is a guard (see `guards.py`)."""
        return super().mamba_evictable_size(include_pinned) + self.tree.only_guarded()

    @override
    def mamba_protected_size(self) -> int:
        """Leave out the states whose only lock is a guard."""
        return super().mamba_protected_size() - self.tree.only_guarded()

    @override
    def sanity_check(self) -> None:
        """Lift the guards for SGLang's check, which takes a lock on a state alone for a fault."""
        self.tree.guards.lift_all()
        super().sanity_check()
        self.tree.guards.restore()

    # Observers.

    @override
    def take_events(self) -> list[object]:
        """Add the checkpoints' changes to the stream of `--kv-events-config`."""
        if self.events is None:
            return super().take_events()
        kept = self.events.keep(super().take_events())
        self.manager.announce()
        return kept + self.events.take()

    def slots_in_use(self) -> dict[str, int]:
        """How many slots have each role but `free`."""
        return {
            Role.LIVE: self.manager.slots_in(Role.LIVE),
            Role.RESERVED: self.manager.slots_in(Role.RESERVED),
            Role.CHECKPOINT: self.mamba_evictable_size() + self.mamba_protected_size(),
        }

    def report_metrics(self) -> None:
        if self.metrics is not None and (stats := self.manager.take_stats()):
            self.metrics.update(stats, self.slots_in_use())
