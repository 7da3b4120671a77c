"""Snapshots on a GPU: one launch before a layer's conv, and one after its scan.

Both kernels read the number of snapshots from the table, so a CUDA graph can replay them.
"""

import triton
import triton.language as tl
from torch import Tensor

from .snapshot_table import LIVE, Entry, Table

VALUES_PER_PROGRAM = 8
NUM_WARPS = 1
MOST_LANES = 8
"""The most snapshots that run in parallel. With more, each program loops over several."""
_CHANNELS_PER_PROGRAM, _FLOATS_PER_PROGRAM = 256, 4096

_LIVE, _FIELDS = tl.constexpr(LIVE), tl.constexpr(len(Entry._fields))


@triton.jit
def _entry(entries, i):  # type: ignore[no-untyped-def]
    """Load the fields of `Entry` number `i`. They are int64, which widens every offset too."""
    at = entries + 1 + i * _FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


# Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment
# changes. It may do so only for the pools, which never change.
@triton.jit(
    do_not_specialize=["entries", "slots", "live", "inputs", "token_stride", "channel_stride"]
)
def begin_kernel(  # type: ignore[no-untyped-def]
    entries,
    slots,
    live,
    inputs,
    token_stride,
    channel_stride,
    windows,
    states,
    WINDOW_STRIDES: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    FLOAT_BLOCK: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64)
    channel = block * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    element = block * FLOAT_BLOCK + tl.arange(0, FLOAT_BLOCK)
    is_channel, is_element = channel < CHANNELS, element < FLOATS
    for i in range(tl.program_id(1), tl.load(entries).to(tl.int32), tl.num_programs(1)):
        row, first, base, _, end = _entry(entries, i)
        source, slot = tl.load(live + row).to(tl.int64), tl.load(slots + i)
        window = windows + channel * WINDOW_STRIDES[1]
        for tap in tl.static_range(TAPS):
            token = end - TAPS + tap
            if token >= first:
                at = inputs + token * token_stride + channel * channel_stride
                value = tl.load(at, is_channel).to(windows.dtype.element_ty)
            else:  # An earlier forward saw this token, and left it in the row's own window.
                older = source * WINDOW_STRIDES[0] + (token - first + TAPS) * WINDOW_STRIDES[2]
                value = tl.load(window + older, is_channel)
            tl.store(window + slot * WINDOW_STRIDES[0] + tap * WINDOW_STRIDES[2], value, is_channel)
        if base == _LIVE:
            state = tl.load(states + source * STATE_STRIDE + element, is_element)
            tl.store(states + slot * STATE_STRIDE + element, state, is_element)


_INPUTS = ["k", "v", "g", "beta", "k_token", "k_head", "k_column", "v_token", "v_head", "v_column"]


@triton.jit(do_not_specialize=["entries", "slots", "group", *_INPUTS])
def finish_kernel(  # type: ignore[no-untyped-def]
    entries,
    slots,
    k,
    v,
    g,
    beta,
    k_token,
    k_head,
    k_column,
    v_token,
    v_head,
    v_column,
    group,
    chunk_states,
    states,
    STATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    V_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
):
    # The rows of a head's (V, K) matrix never mix, so a program takes a block of them.
    head = (tl.program_id(0) // tl.cdiv(V, V_BLOCK)).to(tl.int64)
    value = tl.program_id(0) % tl.cdiv(V, V_BLOCK) * V_BLOCK + tl.arange(0, V_BLOCK)[:, None]
    key = tl.arange(0, K_BLOCK)[None, :]
    cell, is_cell = head * V * K + (value * K + key), (value < V) & (key < K)
    k += head // group * k_head + key.to(tl.int64) * k_column
    v += head * v_head + value.to(tl.int64) * v_column
    for i in range(tl.program_id(1), tl.load(entries).to(tl.int32), tl.num_programs(1)):
        _, _, base, start, end = _entry(entries, i)
        slot = states + tl.load(slots + i) * STATE_STRIDE
        if base == _LIVE:
            state = tl.load(slot + cell, is_cell, 0.0).to(tl.float32)
        else:
            state = tl.load(chunk_states + base * (HEADS * V * K) + cell, is_cell, 0.0)
            state = state.to(tl.float32)
        # Each token's inputs are loaded a step ahead. Token `end` exists, as it is inside the row.
        next_k = tl.load(k + start * k_token, key < K, 0.0)
        next_v = tl.load(v + start * v_token, value < V, 0.0)
        next_g = tl.load(g + start * HEADS + head)
        next_beta = tl.load(beta + start * HEADS + head)
        for ahead in range(start + 1, end + 1):
            this_k, this_v = next_k.to(tl.float32), next_v.to(tl.float32)
            decay, strength = tl.exp(next_g.to(tl.float32)), next_beta.to(tl.float32)
            next_k = tl.load(k + ahead * k_token, key < K, 0.0)
            next_v = tl.load(v + ahead * v_token, value < V, 0.0)
            next_g = tl.load(g + ahead * HEADS + head)
            next_beta = tl.load(beta + ahead * HEADS + head)
            this_k *= tl.rsqrt(tl.sum(this_k * this_k, 1, keep_dims=True) + 1e-6)
            state *= decay
            state += (this_v - tl.sum(state * this_k, 1, keep_dims=True)) * strength * this_k
        tl.store(slot + cell, state.to(states.dtype.element_ty), is_cell)


def begin(table: Table, live: Tensor, inputs: Tensor, windows: Tensor, states: Tensor) -> None:
    _, channels, taps = windows.shape
    floats = states.shape[1:].numel()
    blocks = max(-(-channels // _CHANNELS_PER_PROGRAM), -(-floats // _FLOATS_PER_PROGRAM))
    begin_kernel[blocks, _lanes(table)](
        *(table.entries, table.slots, live, inputs, *inputs.stride(), windows, states),
        *(windows.stride(), states.stride(0), channels, taps, floats),
        *(_CHANNELS_PER_PROGRAM, _FLOATS_PER_PROGRAM),
    )


def finish(
    table: Table,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_states: Tensor,
    states: Tensor,
) -> None:
    _, heads, values, keys = states.shape
    finish_kernel[heads * -(-values // VALUES_PER_PROGRAM), _lanes(table)](
        *(table.entries, table.slots, k, v, g, beta, *k.stride()[1:], *v.stride()[1:]),
        *(heads // k.shape[2], chunk_states, states, states.stride(0), heads, values, keys),
        *(VALUES_PER_PROGRAM, 1 << (keys - 1).bit_length()),
        num_warps=NUM_WARPS,
    )


def _lanes(table: Table) -> int:
    return min(table.slots.shape[0], MOST_LANES)
