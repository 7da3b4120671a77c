"""Snapshots on a CPU: the two steps of `triton_snapshots.py`, in torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .snapshot_table import LIVE, Entry, Table


def begin(table: Table, live: Tensor, inputs: Tensor, windows: Tensor, states: Tensor) -> None:
    sources, taps = live.tolist(), windows.shape[-1]
    for (row, first, base, _, end), slot in _rows(table):
        newer = inputs[max(first, end - taps) : end].T
        windows[slot] = torch.cat((windows[sources[row]], newer.to(windows.dtype)), 1)[:, -taps:]
        if base == LIVE:
            states[slot] = states[sources[row]]


def finish(
    table: Table,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_states: Tensor,
    states: Tensor,
) -> None:
    for (_, _, base, start, end), slot in _rows(table):
        state = states[slot] if base == LIVE else chunk_states[0, base]
        if start < end:
            tokens = (x[0, start:end].float().transpose(0, 1) for x in (k, v, g, beta))
            state = _after(state.float(), *tokens)
        states[slot] = state


def _after(state: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The state after the given tokens, whose inputs are shaped (head, token, ...).

    What each token writes depends linearly on what the earlier ones wrote, so one triangular
    solve takes the place of the recurrence's loop, which would be slow in torch.
    """
    k = k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    k = k.repeat_interleave(len(v) // len(k), 0)
    g, beta = g.cumsum(1)[..., None], beta[..., None]
    overlaps = k @ k.mT * (g - g.mT).tril().exp() * beta
    wanted = (v - k @ state.mT * g.exp()) * beta
    written = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    return state * g[:, -1:].exp() + written.mT @ (k * (g[:, -1:] - g).exp())


def _rows(table: Table) -> Iterator[tuple[Entry, int]]:
    count = int(table.entries[0])
    entries = table.entries[1:].view(-1, len(Entry._fields))[:count].tolist()
    return zip(map(Entry._make, entries), table.slots[:count].tolist(), strict=True)
