"""The device port: turns a step's plan into queued work. Nothing here reads a device value."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_memory, get_schedule

from sglang_gdn_cache.core import Copy, Plan, Request, SlotId, Snapshot, VerifySlot
from sglang_gdn_cache.engine.scheduler import bindings, snapshots
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.fences import Fences, PipelineFences, Stream, TransferFences
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.kernels import CLEAR

Copier = Callable[[torch.Tensor, torch.Tensor], None]


class StateDevice:
    def __init__(
        self,
        cache: UnifiedRadixCache,
        requests: Requests,
        allocator: PoolAllocator,
        at_any_depth: bool,
    ) -> None:
        self._cache, self._pools = cache, cache.token_to_kv_pool_allocator
        self._table = cast(bindings.Table, cache.req_to_token_pool)
        bindings.take_no_tracking_slots(self._table)
        self._running, self._indices = requests.running, allocator.indices
        self._at_any_depth = at_any_depth
        self._in_flight: deque[torch.Tensor] = deque(maxlen=3 * (cache.pp_sync_window + 1))
        """Ids that the forward stream reads, kept from reuse until their step is processed."""
        self._lent_to: list[ReqKvInfo] = []
        self.fences = Fences()
        self.transfers: TransferFences | None = None
        self.restorer: Copier | None = None
        """None where slots have no tensors behind them, as in a replay."""
        self.layers = 0
        """How many of the model's layers must each take a snapshot."""
        self.windows = 0
        """How many windows outside those layers must each go into it."""
        self.batch: ScheduleBatch | None = None
        """The batch whose step is being prepared."""

    def attach_streams(self, schedule_stream: Stream, forward_stream: Stream) -> None:
        """Set up the fences that the scheduler's streams need, before the first step."""
        overlaps = get_schedule().launches_before_result
        if (overlaps or self._cache.pp_size > 1) and forward_stream is not schedule_stream:
            kind = Fences if overlaps else PipelineFences
            self.fences = kind(schedule_stream, forward_stream, get_memory().enable_unified_memory)
        if self._cache.cache_controller is not None:
            self.transfers = TransferFences(self._cache, schedule_stream)

    def preparing(self, batch: ScheduleBatch) -> AbstractContextManager[object]:
        """The context in which a step of `batch` is planned and run."""
        self.batch = batch
        return self.fences.on_schedule_stream(self._enter)

    def _enter(self, stream: Stream) -> AbstractContextManager[object]:
        context: AbstractContextManager[object]
        context = torch.get_device_module(self._table.device).stream(stream)
        return context

    def run(self, plan: Plan) -> None:
        if plan.verify_slots:
            self._lend(plan.verify_slots, plan.step)
        if plan.fills:
            self._fill(plan)
        if plan.copies:
            self._copy(plan.copies)
        if plan.snapshots and self._at_any_depth:
            self._order_snapshots(plan.snapshots)
        elif plan.snapshots:
            self._track(plan.snapshots)

    def launched(self, step: int) -> None:
        self.fences.launched, self.batch = step, None
        snapshots.collect(self.layers, self.windows)
        while self._lent_to:
            bindings.withdraw_tracking_slot(self._lent_to.pop())

    def processed(self, step: int) -> None:
        self.fences.processed = step

    def before_publish(self, writer: int) -> None:
        if self.transfers is not None:  # The host tier copies a new checkpoint at once.
            self.fences.behind(writer)

    def decode_depth(self, request: Request) -> int:
        return self._running[request].kv.kv_committed_len

    def known_depth(self, request: Request) -> int:
        return self._running[request].seqlen - 1

    def _fill(self, plan: Plan) -> None:
        """Fill the cold slots in one launch, and point their rows at them."""
        fills = sorted(plan.fills, key=lambda fill: fill.source is None)
        kvs = [self._running[fill.request].kv for fill in fills]
        lives = [self._indices[fill.live] for fill in fills]
        sources = [self._indices[fill.source] for fill in fills if fill.source is not None]
        self.fences.before_copy(plan.source_writer, plan.destination_writer)
        if self.transfers is not None:
            hits = fills[: len(sources)]
            self.transfers.before_fill(self._running[hit.request].last_node for hit in hits)
        # After the fence: the forward of a promoted row finds its old slot through this table.
        self._repoint(kvs, lives)
        if self.restorer is not None:
            physical = self._physical(torch.cat(lives + sources))
            if clears := len(fills) - len(sources):
                physical = torch.nn.functional.pad(physical, (0, clears), value=CLEAR)
            destinations, origins = physical.chunk(2)
            self.restorer(origins, destinations)

    def _repoint(self, kvs: Sequence[ReqKvInfo], lives: Sequence[torch.Tensor]) -> None:
        """Point each promoted row at its new slot. SGLang has done so for the new rows."""
        moved = [
            (kv, live)
            for kv, live in zip(kvs, lives, strict=True)
            if kv.mamba_pool_idx is None or kv.mamba_pool_idx.data_ptr() != live.data_ptr()
        ]
        if moved:
            for kv, live in moved:
                bindings.set_state_slot(kv, live[0])
            ids = torch.cat([live for _, live in moved])
            bindings.rebind_state_slots(self._table, [kv for kv, _ in moved], ids)

    def _copy(self, copies: Sequence[Copy]) -> None:
        if self.restorer is None:
            return
        lives = torch.cat([self._indices[copy.live] for copy in copies])
        self._in_flight.append(sources := self._physical(lives))
        destinations = self._written([copy.slot for copy in copies])
        with self.fences.ahead_of_forward(self._enter):
            self.restorer(sources, destinations)

    def _order_snapshots(self, wanted: Sequence[Snapshot]) -> None:
        assert self.batch is not None
        if self.restorer is not None:
            starts = self.batch.prefix_lens
            ends = [(row, depth - starts[row]) for row, depth, _ in wanted]
            slots = self._written([snapshot.slot for snapshot in wanted])
            snapshots.place(snapshots.Order(list(self.batch.extend_lens), ends, slots))

    def _written(self, slots: Sequence[SlotId]) -> torch.Tensor:
        """Declare that our kernels write `slots` in the forward, and return where they lie."""
        assert self.batch is not None
        ids = torch.cat([self._indices[slot] for slot in slots])
        bindings.declare_state_writes(self.batch, ids)
        self._in_flight.append(physical := self._physical(ids))
        return physical

    def _physical(self, ids: torch.Tensor) -> torch.Tensor:
        return self._pools.state_ids(self._table.state_sub_pool).ids(ids).to(torch.int64)

    def _track(self, wanted: Sequence[Snapshot]) -> None:
        """Ask for SGLang's own snapshots: at most one for a row, on the kernel's grid."""
        by_row = {row: (depth, self._indices[slot]) for row, depth, slot in wanted}
        assert self.batch is not None and len(by_row) == len(wanted)
        bindings.track_states(self.batch, by_row)

    def _lend(self, lent: Sequence[VerifySlot], step: int) -> None:
        self._lent_to = [self._running[each.request].kv for each in lent]
        slots = torch.cat([self._indices[each.slot] for each in lent])
        bindings.lend_tracking_slots(self._table, self._lent_to, slots, step)
