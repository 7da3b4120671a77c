"""The wrappers that take snapshots inside SGLang's GDN layers, eagerly or in a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import cast

from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend, GDNKernelDispatcher
from sglang.srt.layers.attention.linear.gdn_prefill_graph import GDNPrefillGraphMetadata
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_exec, mamba_cache_chunk_size
from torch import Tensor

from sglang_gdn_cache.core import StateError
from sglang_gdn_cache.engine.scheduler import snapshots
from sglang_gdn_cache.engine.scheduler.snapshots import Order, Work
from sglang_gdn_cache.engine.seams import wraps
from sglang_gdn_cache.kernels import shadow_rows
from sglang_gdn_cache.kernels import snapshots as kernels
from sglang_gdn_cache.kernels.snapshot_table import LIVE, Grid, Table, upload

Scanned = tuple[Tensor, object, Tensor | None]
"""A scan's outputs, its last states where it returns them, and its chunk states."""

_graphs: dict[int, Work] = {}
"""By the tokens of a prefill graph: the work that its layers were captured with."""
_layer: tuple[Work, Tensor] | None = None
"""While a layer with snapshots runs: its work, and its pool of states."""


@wraps(GDNAttnBackend, "_fill_prefill_graph_metadata")
def fill_graph(
    original: Callable[..., None],
    backend: GDNAttnBackend,
    *,
    meta: GDNPrefillGraphMetadata,
    forward_batch: ForwardBatch,
    cache_indices: Tensor,
) -> None:
    """Rewrite a prefill graph's table along with SGLang's own, before a capture or a replay."""
    original(backend, meta=meta, forward_batch=forward_batch, cache_indices=cache_indices)
    if (work := _graphs.get(meta.num_tokens)) is None:
        # Each snapshot ends at a token of its own, so no forward has more than this.
        work = _graphs[meta.num_tokens] = Work(Table.empty(meta.num_tokens, cache_indices.device))
    lengths, ends, slots = forward_batch.extend_seq_lens_cpu or [], [], work.table.slots[:0]
    if (order := snapshots.order) is not None:
        order.check(lengths)
        order.work, ends, slots = work, order.ends, order.slots
    if not _keeps_bits():
        work.table.refill(Grid().entries(lengths, ends), slots)
        return
    work.table.refill(entries := shadow_rows.entries(lengths, ends), slots)
    # These lie on the grid, from which only the one continued row of a batch can start off.
    capacity = meta.num_tokens // Grid().chunk + 1
    tables = shadow_rows.tables(lengths, entries, meta.cache_indices, slots, capacity)
    # SGLang's own snapshots are unused, and their table has no place for further rows.
    work.scan_options = work.scan_options or {
        "track_state": None,
        "track_chunk_idx": None,
        **tables,
    }
    for name, table in tables.items():
        cast(Tensor, work.scan_options[name]).copy_(table)


@wraps(GDNAttnBackend, "forward_extend")
def forward_extend(
    original: Callable[..., Tensor],
    backend: GDNAttnBackend,
    layer: RadixLinearAttention,
    forward_batch: ForwardBatch,
    mixed_qkv: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Save each snapshot's conv window, before the conv overwrites the row's own."""
    global _layer
    if (work := work_of(backend, forward_batch)) is None:
        return original(backend, layer, forward_batch, mixed_qkv, *args, **kwargs)
    pools = backend.state_layer_cache(layer.layer_id)
    live = backend.forward_metadata.mamba_cache_indices
    kernels.begin(work.table, live, mixed_qkv, pools.conv[0], pools.temporal)
    _layer = work, pools.temporal
    try:
        output = original(backend, layer, forward_batch, mixed_qkv, *args, **kwargs)
        if _layer is None:
            work.layers.add(layer.layer_id)
        return output
    finally:
        _layer = None


@wraps(GDNKernelDispatcher, "extend")
def scan(
    original: Callable[..., Scanned],
    dispatcher: GDNKernelDispatcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    **kwargs: object,
) -> Scanned:
    """Run a layer's scan, and take each snapshot from the chunk state below it to its token."""
    global _layer
    if _layer is None:
        return original(dispatcher, q, k, v, g, beta, ssm_states=ssm_states, **kwargs)
    (work, states), _layer = _layer, None
    if "cache_indices" in work.scan_options and ssm_states.data_ptr() != states.data_ptr():
        raise StateError("the scan runs on copies of the live slots, where it can save no others")
    kwargs |= work.scan_options
    scanned = original(dispatcher, q, k, v, g, beta, ssm_states=ssm_states, **kwargs)
    kernels.finish(work.table, k, v, g, beta, scanned[2], states)
    return scanned


def work_of(backend: GDNAttnBackend, forward_batch: ForwardBatch) -> Work | None:
    """What the layers of this forward are to do, or None if it takes no snapshot."""
    if (meta := backend.prefill_graph_metadata) is not None:
        verifies = forward_batch.forward_mode.is_target_verify()
        return None if verifies else _graphs[meta.num_tokens]
    if (order := snapshots.order) is None or backend.is_draft_worker:
        return None
    if order.work is None:
        order.work = _eager_work(order, backend, forward_batch.extend_seq_lens_cpu or [])
    return order.work


def _eager_work(order: Order, backend: GDNAttnBackend, lengths: Sequence[int]) -> Work:
    order.check(lengths)
    ends, slots, device = order.ends, order.slots, order.slots.device
    if backend.kernel_dispatcher.extend_uses_state_checkpoints:
        # FlashInfer returns its chunk states on request. SGLang has compiled it for this interval.
        grid = Grid(mamba_cache_chunk_size(), at_chunk_ends=True)
        entries, offsets = grid.entries(lengths, ends), grid.offsets(lengths)
        work = Work(Table.of(entries, slots))
        if any(entry.base != LIVE for entry in entries):
            work.scan_options["state_checkpoint_cu_starts"] = upload(offsets, device)
            work.scan_options["num_state_checkpoints"] = offsets[-1]
            work.scan_options["state_checkpoint_every_n_tokens"] = grid.chunk
        return work
    if not _keeps_bits():
        return Work(Table.of(Grid().entries(lengths, ends), slots))
    entries, live = shadow_rows.entries(lengths, ends), backend.forward_metadata.mamba_cache_indices
    tables = shadow_rows.tables(lengths, entries, live, slots, len(entries))
    chunks = shadow_rows.real_chunks(lengths, device)
    return Work(Table.of(entries, slots), {"chunk_indices": chunks, **tables})


def _keeps_bits() -> bool:
    """Whether a hit must give the bits of a miss, which a rounded chunk state would not."""
    return bool(get_exec().deterministic.enable_deterministic_inference)
