"""Restore on a GPU: one launch, with one program for each tile of each row.

A table on the device divides one slot into tiles of 16 KiB, of which a Qwen3-Next slot has 4,716,
and holds each tile's address, slot stride and size, and where to read a cold slot's bytes if they
are not zeros. The kernel sees only bytes, so one binary serves every model and dtype. A tile whose
two addresses and size are multiples of 16 moves in 128-bit accesses, and any other by bytes.
Addresses have 64 bits throughout, since a Qwen3-Next pool passes 2^31 elements at 114 slots.

TILE_BYTES and NUM_WARPS have not been tuned on a GPU. `make gpu-check` times the alternatives.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from .layout import CLEAR, Layout

TILE_BYTES = 16384
NUM_WARPS = 8
_VECTOR_BYTES = 16

_CLEAR = tl.constexpr(CLEAR)


# Triton compiles anew for an integer that is 1 or a multiple of 16, and for a pointer whose
# alignment changes, unless told not to. `debug` keeps the bounds check in the binary.
@triton.jit(do_not_specialize=["sources", "destinations", "rows", "slots"], debug=True)
def restore_kernel(tiles, sources, destinations, rows, slots, TILE_BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    # Rows vary fastest, so that rows with one source can share its reads in L2.
    row = tl.program_id(0) % rows
    tile = tiles + (tl.program_id(0) // rows).to(tl.int64) * 4
    address = tl.load(tile)
    slot_stride = tl.load(tile + 1)
    size = tl.load(tile + 2).to(tl.int32)
    blank = tl.load(tile + 3)
    source = tl.load(sources + row)
    destination = tl.load(destinations + row)

    in_pool = (source >= _CLEAR) & (source < slots) & (destination >= 0) & (destination < slots)
    tl.device_assert(in_pool, "restore was given a slot outside the pool")

    # A cold tile with no blank masks its loads off, and so stores their default: zero.
    warm = source != _CLEAR
    read_size = tl.where(warm | (blank != 0), size, 0)
    write_at = address + destination * slot_stride
    read_at = tl.where(warm, address + source * slot_stride, tl.where(blank != 0, blank, write_at))

    if ((read_at | write_at | size) & 15) == 0:
        read = tl.multiple_of(read_at.to(tl.pointer_type(tl.int32)), 16)
        write = tl.multiple_of(write_at.to(tl.pointer_type(tl.int32)), 16)
        word = tl.arange(0, TILE_BYTES // 4)
        # Four words share a mask bit, or the compiler could not make one access of them.
        words = tl.load(read + word, word < (read_size >> 4) * 4, other=0)
        tl.store(write + word, words, word < (size >> 4) * 4)
    else:
        read_bytes = read_at.to(tl.pointer_type(tl.int8))
        write_bytes = write_at.to(tl.pointer_type(tl.int8))
        # In pieces, so that this rare path does not set the kernel's register count.
        for piece in range(16):
            byte = piece * (TILE_BYTES // 16) + tl.arange(0, TILE_BYTES // 16)
            octets = tl.load(read_bytes + byte, byte < read_size, other=0)
            tl.store(write_bytes + byte, octets, byte < size)


class TritonCopy:
    """Launches the kernel over a table of tiles that is built once."""

    def __init__(
        self, layout: Layout, tile_bytes: int = TILE_BYTES, num_warps: int = NUM_WARPS
    ) -> None:
        # The table holds bare addresses; the layout keeps their memory alive.
        self._layout = layout
        self._tile_bytes = tile_bytes
        self._num_warps = num_warps
        table = list(cut_into_tiles(layout, tile_bytes))
        self._tiles = torch.tensor(table, dtype=torch.int64, device=layout.device)

    def __call__(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        rows = len(sources)
        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device_of(self._tiles):
            restore_kernel[(rows * len(self._tiles),)](
                self._tiles,
                sources,
                destinations,
                rows,
                self._layout.slots,
                TILE_BYTES=self._tile_bytes,
                num_warps=self._num_warps,
                sanitize_overflow=False,
            )


def cut_into_tiles(layout: Layout, tile_bytes: int) -> Iterator[tuple[int, int, int, int]]:
    """Cover slot 0 with tiles, each an (address, slot stride, size, blank's address or 0).

    A run's unaligned ends get tiles of their own, so that the rest is copied in wide accesses.
    """
    for view, blank in zip(layout.views, layout.blanks, strict=True):
        for i, run in enumerate(view[0]):
            start = run.data_ptr()
            end = start + len(run)
            body_start = min(start + -start % _VECTOR_BYTES, end)
            body_end = max(end - end % _VECTOR_BYTES, body_start)
            for low, high in (start, body_start), (body_start, body_end), (body_end, end):
                for address in range(low, high, tile_bytes):
                    cold = 0 if blank is None else blank[i].data_ptr() + address - start
                    yield address, view.stride(0), min(tile_bytes, high - address), cold
