"""NaN-poisoned pools in eight layouts, and the check that every restore path must pass.

The check compares every byte in and around the pool with the result of testbed/restore.py.
"""

import math
from functools import partial

import torch

from sglang_gdn_cache.kernels import CLEAR
from testbed.restore import restore_reference

LAYERS, SLOTS = 3, 8
GUARD_BYTES = 256
POOL_BYTES = 1 << 20

# A shared source, a cold row, the last slot, and a copy to a lower slot.
SOURCES = [2, 2, CLEAR, 5]
DESTINATIONS = [3, 7, 4, 1]


def poison(size):
    """Bytes that read as NaN in every float type, with payloads that show any stray copy."""
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(0x81, 0x100, (size,), dtype=torch.uint8, generator=generator)
    raw[1::2] |= 0x7F
    return raw


def layer_major(parts, raw):
    """Lay out a pool as SGLang does by default, with one contiguous tensor for each part."""
    tensors, start = [], GUARD_BYTES
    for shape, dtype in parts:
        start += -start % dtype.itemsize
        end = start + LAYERS * SLOTS * math.prod(shape) * dtype.itemsize
        tensors.append(raw[start:end].view(dtype).view(LAYERS, SLOTS, *shape))
        start = end + GUARD_BYTES
    return tensors


def slot_major(parts, raw, *, lead, layer_gap, entry_bytes):
    """Lay out a pool as unified memory does, with a slot's parts together in one entry."""
    entries = raw[GUARD_BYTES:][: SLOTS * entry_bytes].view(SLOTS, entry_bytes)
    tensors, start = [], lead
    for shape, dtype in parts:
        start += -start % dtype.itemsize
        run = math.prod(shape)
        end = start + LAYERS * (run + layer_gap) * dtype.itemsize
        part = entries[:, start:end].view(dtype).unflatten(1, (LAYERS, run + layer_gap))
        tensors.append(part[..., :run].unflatten(2, shape).transpose(0, 1))
        start = end
    return tensors


ALIGNED = [((96, 3), torch.bfloat16), ((5, 32, 32), torch.float32)]
ODD = [((37, 3), torch.bfloat16), ((3, 41, 37), torch.float32), ((7,), torch.uint8)]

LAYOUTS = {
    "aligned": partial(layer_major, ALIGNED),
    "odd sizes": partial(layer_major, ODD),
    "one element": partial(layer_major, [((), torch.int64), ((1,), torch.float16)]),
    "transposed": lambda raw: [t.transpose(2, 3) for t in layer_major(ALIGNED, raw)],
    "empty part": lambda raw: [*layer_major(ALIGNED[:1], raw), raw[:0].view(LAYERS, SLOTS, 0)],
    "unified": partial(slot_major, ALIGNED, lead=0, layer_gap=0, entry_bytes=65536),
    "unified, odd parts": partial(slot_major, ODD, lead=6, layer_gap=5, entry_bytes=65536),
    "unified, odd entries": partial(slot_major, ODD, lead=6, layer_gap=0, entry_bytes=65540),
}


def ids(slots, device="cpu"):
    return torch.tensor(slots, dtype=torch.int64, device=device)


def wrong_bytes(build, layout, device="cpu", sources=SOURCES, destinations=DESTINATIONS):
    """Count the bytes, in or around the pool, that `build(tensors)` and the reference differ in."""
    expected = poison(POOL_BYTES)
    actual = torch.empty_like(expected, device=device)
    restore = build(layout(actual))
    actual.copy_(expected)
    restore(ids(sources, device), ids(destinations, device))
    restore_reference(layout(expected), sources, destinations)
    return int((actual.cpu() != expected).sum())


def wrong_cold_bytes(build, layout, device="cpu"):
    """As `wrong_bytes`, for a pool whose reset gives its first tensor a pattern and no zeros."""

    def reset(tensors, slots):
        for tensor in tensors:
            tensor[:, slots] = 0
        shape = tensors[0][:, :1].shape
        tensors[0][:, slots] = (torch.arange(shape.numel()) % 97 + 1).view(shape).to(tensors[0])

    expected = poison(POOL_BYTES)
    actual = torch.empty_like(expected, device=device)
    restore = build(layout(actual), partial(reset, layout(actual)))
    actual.copy_(expected)
    restore(ids(SOURCES, device), ids(DESTINATIONS, device))
    restore_reference(layout(expected), SOURCES, DESTINATIONS)
    reset(layout(expected), [DESTINATIONS[SOURCES.index(CLEAR)]])
    return int((actual.cpu() != expected).sum())


def restores_past_four_gibibytes(build, device="cpu"):
    """Copy between slots whose offsets overflow 32 bits. A CPU maps only the pages touched."""
    stride = 2**30 + 64
    raw = torch.empty(5 * stride + 64, dtype=torch.uint8, device=device)
    pool = raw.as_strided((1, 6, 64), (64, stride, 1))
    restore = build([pool])
    pool.copy_(poison(6 * 64).view(1, 6, 64))
    expected = pool.cpu().clone()
    restore(ids([4, 2, CLEAR], device), ids([1, 5, 3], device))
    restore_reference([expected], [4, 2, CLEAR], [1, 5, 3])
    return torch.equal(pool.cpu(), expected)
