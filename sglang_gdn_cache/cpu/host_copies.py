"""Stand-ins for the host tier's transfers. A host pool is (page, layer, token in page, ...)."""

import ctypes
from collections.abc import Sequence

from torch import Tensor


def store_all_layers(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    """Copy to the host. `src_ptrs` lists every layer of the first host pool, then of the next."""
    layers = len(src_ptrs) // len(dst_ptrs)
    pages, offsets = dst_indices // page_size, dst_indices % page_size
    for i, device in enumerate(src_ptrs):
        host = dst_ptrs[i // layers]
        host[pages, i % layers, offsets] = device[src_indices].view(-1, *host.shape[3:])


def load_one_layer(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    pages, offsets = src_indices // page_size, src_indices % page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[pages, layer_id, offsets].view(-1, *device.shape[1:])


# Unified memory takes the kernels below. They get each device layer as an address, and their
# host pools are (row, layer, ...).


def _store_rows(layers: Tensor, stride: int, host: Tensor, rows: Tensor, host_rows: Tensor) -> None:
    size = host[0, 0].nbytes
    for layer, source in enumerate(layers.tolist()):
        destination, host_stride = host[0, layer].data_ptr(), host.stride(0) * host.itemsize
        for row, host_row in zip(rows.tolist(), host_rows.tolist(), strict=True):
            ctypes.memmove(destination + host_row * host_stride, source + row * stride, size)


def store_states(
    src_ptrs: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    item_size: int,
    **_: int,
) -> None:
    _store_rows(src_ptrs, item_size, dst, src_indices, dst_indices)


def load_states(
    src: Tensor, dst: Tensor, src_indices: Tensor, dst_indices: Tensor, layer_id: int, **_: int
) -> None:
    dst[dst_indices] = src[src_indices, layer_id].view(-1, *dst.shape[1:])


def store_kv(
    src_k_layers: Tensor,
    dst_k: Tensor,
    src_v_layers: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    row_stride: int,
    **_: int,
) -> None:
    _store_rows(src_k_layers, row_stride, dst_k, src_indices, dst_indices)
    _store_rows(src_v_layers, row_stride, dst_v, src_indices, dst_indices)


def load_kv(
    src_k: Tensor,
    dst_k: Tensor,
    src_v: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    **_: int,
) -> None:
    load_states(src_k, dst_k, src_indices, dst_indices, layer_id)
    load_states(src_v, dst_v, src_indices, dst_indices, layer_id)
