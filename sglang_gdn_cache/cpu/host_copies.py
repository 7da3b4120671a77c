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
    """`src_ptrs` lists every layer of the first host pool, then of the next."""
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


def store_states(
    src_ptrs: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    item_size: int,
    **_: int,
) -> None:
    """The form that unified memory uses: `src_ptrs` holds the address of each layer."""
    for slot, host_slot in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
        for layer, address in enumerate(src_ptrs.tolist()):
            ctypes.memmove(dst[host_slot, layer].data_ptr(), address + slot * item_size, item_size)


def load_states(
    src: Tensor, dst: Tensor, src_indices: Tensor, dst_indices: Tensor, layer_id: int, **_: int
) -> None:
    load_one_layer([src], [dst], src_indices, dst_indices, layer_id, page_size=1)
