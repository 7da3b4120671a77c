"""Takes a gated-delta-net layer's states at any tokens of a prefill, beside the layer's own scan.

The scan runs once and returns the state at every 64th token of a row. A snapshot starts from the
chunk state below its token, and runs the plain recurrence in fp32 over the rest. The scan's inputs
and outputs are only read, so a save changes no bit of the request that makes it. The kernels follow
the pools' strides with 64-bit offsets, so they work on unified memory.

Both prefill back ends use the same kernels. Triton's scan always returns the state before each
chunk, in the activations' dtype. FlashInfer's returns the state after each chunk, in its kernel's
state dtype (fp32 on sm_90), and is asked to only when a snapshot lies past its row's first chunk.
Only a GPU can check that this request changes none of FlashInfer's bits.

An eager forward with no snapshot launches neither kernel. With
SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND=1, Triton's scan and separate pools, SGLang captures the
linear layers in its breakable prefill graphs, and both kernels with them, so a replay runs no
Python for any layer. Where SGLang keeps the scan outside the graph, the eager path runs. SGLang's
`full` prefill graph cannot hold these layers, with or without this cache.

The `track_state` variant of Triton's scan, which keeps one unrounded state for each row, is not
used. It raises the scan's registers from 168 to 220 on sm_80, from 134 to 141 on sm_90 and from 139
to 184 on sm_100, and without it our error is already about that of stock's snapshot.
"""

from types import ModuleType

import torch
from torch import Tensor

from . import torch_snapshots, triton_snapshots
from .snapshot_table import Table


def begin(table: Table, live: Tensor, inputs: Tensor, windows: Tensor, states: Tensor) -> None:
    """Write each snapshot's conv window, and copy the live state for those with a LIVE base.

    Call this before the layer's conv, with its `inputs` (token, channel) and each row's `live`
    slot, since the scan overwrites the live state. `windows` (slot, channel, tap) and `states`
    (slot, head, V, K) are the layer's pools.
    """
    _kernels(states).begin(table, live, inputs, windows, states)


def take_windows(table: Table, live: Tensor, inputs: Tensor, windows: Tensor) -> None:
    """Write each snapshot's window, of any dtype, for a part of the state that has no scan."""
    begin(table, live, inputs, windows, windows[:, :0])


def finish(
    table: Table,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_states: Tensor | None,
    states: Tensor,
) -> None:
    """Write each snapshot's state, after the layer's scan.

    The inputs are the scan's, shaped (1, token, head, ...), with `k` not yet normalised.
    `chunk_states` (1, chunk, head, V, K) may be None if every base is LIVE.
    """
    bases = states if chunk_states is None else chunk_states.contiguous()
    _kernels(states).finish(table, k, v, g.contiguous(), beta.contiguous(), bases, states)


def warm_up(windows: Tensor, states: Tensor, dtype: torch.dtype) -> None:
    """Compile every variant that a model can need, and write nothing.

    The pools are shaped (layer, slot, ...), and `dtype` is that of the model's activations.
    Raises ValueError if the kernels cannot address a slot.
    """
    if not states[0, 0].is_contiguous():
        raise ValueError(f"snapshots need contiguous states, not strides of {states.stride()}")
    table = Table.empty(1, states.device)
    x, gate = (states.new_empty((1, 1, 1, 1), dtype=each) for each in (dtype, torch.float32))
    for layer_windows, layer_states in zip(windows, states, strict=True):
        for live in table.slots, table.slots.int():
            begin(table, live, x[0, 0], layer_windows, layer_states)
        # Triton's chunk states have the activations' dtype, and FlashInfer's fp32 or the pool's.
        for chunk_states in x, gate, None:
            finish(table, x, x, gate, gate, chunk_states, layer_states)


def warm_up_windows(windows: Tensor, dtype: torch.dtype) -> None:
    """Compile `take_windows` for a pool of `windows` and inputs of `dtype`, and write nothing."""
    table = Table.empty(1, windows.device)
    take_windows(table, table.slots, windows.new_empty((1, 1), dtype=dtype), windows)


def _kernels(pool: Tensor) -> ModuleType:
    return triton_snapshots if pool.is_cuda else torch_snapshots
