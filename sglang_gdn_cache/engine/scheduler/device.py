"""The device port: turns a step's plan into queued work. Nothing here reads a device value."""

from collections.abc import Callable, Sequence

import torch
from sglang.srt.utils.device import async_h2d

from sglang_gdn_cache.core.plan import Offer, Plan, Snapshot
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.engine.scheduler.allocator import PoolAllocator
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.engine.scheduler.requests import Requests
from sglang_gdn_cache.engine.seams.shapes import Batch, ReqKv, TreeCache
from sglang_gdn_cache.kernels import CLEAR

Copier = Callable[[torch.Tensor, torch.Tensor], None]


class StateDevice:
    def __init__(self, cache: TreeCache, requests: Requests, allocator: PoolAllocator) -> None:
        self._table, self._pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        self._running, self._indices = requests.running, allocator.indices
        self._offered: list[ReqKv] = []
        self.fences = Fences()
        self.restorer: Copier | None = None
        """None where slots have no tensors behind them, as in a replay."""
        self.batch: Batch | None = None
        """The one in preparation."""

    def run(self, plan: Plan) -> None:
        if plan.snapshots:
            self._track(plan.snapshots)
        if plan.offers:
            self._offer(plan.offers, plan.step)
        if plan.fills:
            self._fill(plan)

    def launched(self, step: int) -> None:
        self.fences.launched, self.batch = step, None
        while self._offered:
            self._offered.pop().mamba_next_track_idx = None

    def processed(self, step: int) -> None:
        self.fences.processed = step

    def before_publish(self, writer: int) -> None:
        self.fences.before_publish(writer)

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
        for kv, live in zip(kvs, lives, strict=True):
            kv.mamba_pool_idx = live[0]
        self.fences.before_copy(plan.source_writer, plan.destination_writer)
        ids = torch.cat(lives + sources)
        rows = self._to_device([kv.req_pool_idx for kv in kvs], torch.int64)
        # After the fence: the forward of a promoted row finds its old slot through this table.
        self._table.req_index_to_mamba_index_mapping[rows] = ids[: len(fills)].to(torch.int32)
        if self.restorer is not None:
            physical = self._pools.state_ids(self._table.state_sub_pool).ids(ids).to(torch.int64)
            clears = physical.new_full((len(fills) - len(sources),), CLEAR)
            self.restorer(torch.cat([physical[len(fills) :], clears]), physical[: len(fills)])

    def _track(self, snapshots: Sequence[Snapshot]) -> None:
        """Ask for SGLang's own snapshots: at most one for a row, on the kernel's grid."""
        batch, by_row = self.batch, {snapshot.row: snapshot for snapshot in snapshots}
        assert batch is not None and len(by_row) == len(snapshots)
        rows = range(len(batch.reqs))
        padding = batch.req_pool_indices.new_zeros(1, dtype=torch.int64)
        # SGLang floors this length to its grid, but reads one on the grid as "the final state".
        lengths = [by_row[row].depth + 1 if row in by_row else -1 for row in rows]
        batch.mamba_track_seqlens_cpu = lengths
        batch.mamba_prefill_track_mask_cpu = mask = [row in by_row for row in rows]
        batch.mamba_track_seqlens = self._to_device(lengths, torch.int64)
        batch.mamba_track_mask = self._to_device(mask, torch.bool)
        batch.mamba_track_indices = torch.cat(
            [self._indices[by_row[row].slot] if row in by_row else padding for row in rows]
        )

    def _offer(self, offers: Sequence[Offer], step: int) -> None:
        mapping = self._table.req_index_to_mamba_ping_pong_track_buffer_mapping
        # Steps alternate columns, since the previous forward may not have read its own yet.
        column = step % mapping.shape[1]
        self._offered = [self._running[offer.request].kv for offer in offers]
        rows = self._to_device([kv.req_pool_idx for kv in self._offered], torch.int64)
        slots = torch.cat([self._indices[offer.slot] for offer in offers])
        mapping[rows, column] = slots.to(mapping.dtype)
        for kv in self._offered:
            kv.mamba_next_track_idx = column

    def _to_device(self, values: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = async_h2d(values, dtype=dtype, device=self._table.device)
        return tensor
