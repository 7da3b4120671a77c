"""Turns a step's ops and snapshots into device work. Nothing here reads a device value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.utils.device import async_h2d

from sglang_gdn_cache.core.ops import Op
from sglang_gdn_cache.core.slots import Slot
from sglang_gdn_cache.engine.scheduler.fences import Fences
from sglang_gdn_cache.kernels import CLEAR

Copier = Callable[[torch.Tensor, torch.Tensor], None]


class Worker:
    def __init__(self, table: Any, allocator: Any) -> None:
        self._table = table
        self._allocator = allocator
        self.fences = Fences()
        self.restorer: Copier | None = None
        """None where slots have no tensors behind them, as in a replay."""

    def restore(self, ops: Sequence[Op]) -> None:
        """Fill the cold slots of `ops` in one launch, and point their rows at them."""
        sources = [op.source for op in ops if op.source is not None]
        ops = sorted(ops, key=lambda op: op.source is None)
        self.fences.before_copy(
            max((slot.writer for slot in sources), default=0),
            max(op.previous_writer for op in ops),
        )
        ids = torch.cat([op.live.index for op in ops] + [slot.index for slot in sources])
        rows = self._to_device([op.row for op in ops], torch.int64)
        # After the fence: the forward of a promoted row finds its old slot through this table.
        self._table.req_index_to_mamba_index_mapping[rows] = ids[: len(ops)].to(torch.int32)
        if self.restorer is not None:
            space = self._allocator.state_ids(self._table.state_sub_pool)
            physical = space.ids(ids).to(torch.int64)
            clears = physical.new_full((len(ops) - len(sources),), CLEAR)
            self.restorer(torch.cat([physical[len(ops) :], clears]), physical[: len(ops)])

    def snapshot_in_prefill(self, batch: Any, slots: dict[int, Slot]) -> None:
        """Have the forward write each slot, keyed by batch row, at the slot's depth."""
        rows = range(len(batch.reqs))
        padding = batch.req_pool_indices.new_zeros(1, dtype=torch.int64)
        # SGLang floors this length to its grid, but reads one on the grid as "the final state".
        lengths = [(slots[row].depth or 0) + 1 if row in slots else -1 for row in rows]
        batch.mamba_track_seqlens_cpu = lengths
        batch.mamba_prefill_track_mask_cpu = [row in slots for row in rows]
        batch.mamba_track_seqlens = self._to_device(lengths, torch.int64)
        batch.mamba_track_mask = self._to_device(batch.mamba_prefill_track_mask_cpu, torch.bool)
        batch.mamba_track_indices = torch.cat(
            [slots[row].index if row in slots else padding for row in rows]
        )

    def snapshot_in_verify(self, slots: dict[Any, Slot], step: int) -> None:
        """Offer each request's verify a slot for the state at a boundary, should it cross one."""
        mapping = self._table.req_index_to_mamba_ping_pong_track_buffer_mapping
        # Steps alternate columns, since the previous forward may not have read its own yet.
        column = step % mapping.shape[1]
        rows = self._to_device([req.kv.req_pool_idx for req in slots], torch.int64)
        mapping[rows, column] = torch.cat([slot.index for slot in slots.values()]).to(mapping.dtype)
        for req in slots:
            req.kv.mamba_next_track_idx = column

    def _to_device(self, values: list[Any], dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = async_h2d(values, dtype=dtype, device=self._table.device)
        return tensor
