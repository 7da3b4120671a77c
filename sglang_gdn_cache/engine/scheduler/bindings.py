"""Writes the fields by which SGLang's requests, request tables and batches name state slots."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.kv.requests import RequestTable
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from sglang_gdn_cache.engine.seams import writes

Table = HybridReqToTokenPool | RequestTable
"""The table of running requests, with separate pools and under unified memory."""


@writes(ReqKvInfo, "mamba_pool_idx", "mamba_needs_clear")
def set_state_slot(kv: ReqKvInfo, slot: Tensor | None) -> None:
    """Give a request another live slot after a promotion, or none once the cache has freed it."""
    kv.mamba_pool_idx = slot
    if slot is None:
        kv.mamba_needs_clear = False


@writes(ReqKvInfo, "mamba_cow_src_index")
def drop_state_source(kv: ReqKvInfo) -> None:
    """Keep SGLang from copying the state that a request matched, since our restore does that."""
    kv.mamba_cow_src_index = None


@writes(HybridReqToTokenPool, "req_index_to_mamba_index_mapping")
@writes(RequestTable, "req_index_to_mamba_index_mapping")
def rebind_state_slots(table: Table, kvs: Sequence[ReqKvInfo], slots: Tensor) -> None:
    """Point the requests' rows at their new live slots."""
    rows, dtype = _rows_of(table, kvs), table.req_index_to_mamba_index_mapping.dtype
    table.req_index_to_mamba_index_mapping[rows] = slots.to(dtype)


@writes(HybridReqToTokenPool, "enable_mamba_extra_buffer")
@writes(RequestTable, "enable_mamba_extra_buffer")
def take_no_tracking_slots(table: Table) -> None:
    """Stop a new row from taking tracking slots. The kernels keep their snapshot paths."""
    table.enable_mamba_extra_buffer = False


@writes(HybridReqToTokenPool, "req_index_to_mamba_ping_pong_track_buffer_mapping")
@writes(RequestTable, "req_index_to_mamba_ping_pong_track_buffer_mapping")
@writes(ReqKvInfo, "mamba_next_track_idx")
def lend_tracking_slots(table: Table, kvs: Sequence[ReqKvInfo], slots: Tensor, step: int) -> None:
    """Give each request's verify a slot for its snapshot, until `withdraw_tracking_slot`."""
    mapping = table.req_index_to_mamba_ping_pong_track_buffer_mapping
    # Steps alternate columns, since the previous forward may not have read its own yet.
    rows, column = _rows_of(table, kvs), step % mapping.shape[1]
    table.req_index_to_mamba_ping_pong_track_buffer_mapping[rows, column] = slots.to(mapping.dtype)
    for kv in kvs:
        kv.mamba_next_track_idx = column


def withdraw_tracking_slot(kv: ReqKvInfo) -> None:
    kv.mamba_next_track_idx = None


@writes(ScheduleBatch, "mamba_cow_src_indices", "mamba_cow_dst_indices", "mamba_clear_indices")
def skip_state_init(batch: ScheduleBatch) -> None:
    """Cancel SGLang's copies and clears, which would run after our restore had filled the slots."""
    none: Any = None  # SGLang annotates these as tensors, although they start as None.
    batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = batch.mamba_clear_indices = none


def declare_state_writes(batch: ScheduleBatch, slots: Tensor) -> None:
    """Have unified memory hold `slots` in place. With no sources listed, SGLang copies nothing."""
    earlier = batch.mamba_cow_dst_indices
    batch.mamba_cow_dst_indices = slots if earlier is None else torch.cat((earlier, slots))


@writes(ScheduleBatch, "mamba_track_mask", "mamba_track_indices", "mamba_track_seqlens")
@writes(ScheduleBatch, "mamba_track_seqlens_cpu", "mamba_prefill_track_mask_cpu")
def track_states(batch: ScheduleBatch, wanted: Mapping[int, tuple[int, Tensor]]) -> None:
    """Ask a prefill for SGLang's own snapshots. `wanted` has a depth and a slot for such rows."""
    rows, device = range(len(batch.reqs)), batch.req_pool_indices.device
    padding = batch.req_pool_indices.new_zeros(1, dtype=torch.int64)
    # SGLang floors this length to its grid, but reads one on the grid as "the final state".
    lengths = [wanted[row][0] + 1 if row in wanted else -1 for row in rows]
    batch.mamba_track_seqlens_cpu = lengths
    batch.mamba_prefill_track_mask_cpu = mask = [row in wanted for row in rows]
    batch.mamba_track_seqlens = async_h2d(lengths, dtype=torch.int64, device=device)
    batch.mamba_track_mask = async_h2d(mask, dtype=torch.bool, device=device)
    batch.mamba_track_indices = torch.cat(
        [wanted[row][1] if row in wanted else padding for row in rows]
    )


def _rows_of(table: Table, kvs: Sequence[ReqKvInfo]) -> Tensor:
    rows = [kv.req_pool_idx for kv in kvs]
    return async_h2d(rows, dtype=torch.int64, device=torch.device(table.device))
