"""The methods that patches/ gives SGLang's requests, tables, batches and pools.

On a patched SGLang, each function here calls its first argument's method of the same name.
"""

from collections.abc import Mapping, Sequence

import torch
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from sglang_gdn_cache.engine.seams import backport
from sglang_gdn_cache.engine.seams.shapes import Batch, ReqKv, RequestTable


@backport
def set_state_slot(kv: ReqKv, slot: Tensor | None) -> None:
    kv.mamba_pool_idx = slot
    if slot is None:
        kv.mamba_needs_clear = False


@backport
def drop_state_source(kv: ReqKv) -> None:
    kv.mamba_cow_src_index = None


@backport
def withdraw_tracking_slot(kv: ReqKv) -> None:
    kv.mamba_next_track_idx = None


@backport
def rebind_state_slots(table: RequestTable, kvs: Sequence[ReqKv], slots: Tensor) -> None:
    mapping = table.req_index_to_mamba_index_mapping
    mapping[_rows_of(table, kvs)] = slots.to(mapping.dtype)


@backport
def offer_tracking_slots(
    table: RequestTable, kvs: Sequence[ReqKv], slots: Tensor, step: int
) -> None:
    mapping = table.req_index_to_mamba_ping_pong_track_buffer_mapping
    # Steps alternate columns, since the previous forward may not have read its own yet.
    column = step % mapping.shape[1]
    mapping[_rows_of(table, kvs), column] = slots.to(mapping.dtype)
    for kv in kvs:
        kv.mamba_next_track_idx = column


@backport
def skip_state_init(batch: Batch) -> None:
    batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
    batch.mamba_clear_indices = None


@backport
def declare_state_writes(batch: Batch, slots: Tensor) -> None:
    """With no sources SGLang copies nothing, but unified memory holds these slots in place."""
    earlier = batch.mamba_cow_dst_indices
    batch.mamba_cow_dst_indices = slots if earlier is None else torch.cat((earlier, slots))


@backport
def track_states(batch: Batch, wanted: Mapping[int, tuple[int, Tensor]]) -> None:
    """`wanted` has a depth and a slot for each row that is to take a snapshot."""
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


@backport
def has_extra_slot_state(pool: object) -> bool:
    return bool(getattr(pool, "_slot_siblings", ()) or getattr(pool, "extra_parts", ()))


def _rows_of(table: RequestTable, kvs: Sequence[ReqKv]) -> Tensor:
    rows = [kv.req_pool_idx for kv in kvs]
    on_device: Tensor = async_h2d(rows, dtype=torch.int64, device=table.device)
    return on_device
