"""Snapshots that are bit-exact with Triton's scan, for --enable-deterministic-inference.

In that mode a hit must give the bits of a miss, which a rounded chunk state would not. The scan
rounds the chunk states that it returns, and can keep only one for each row in fp32. But it leaves
every row's last state unrounded in that row's slot. So each snapshot joins the scan's one launch as
a *shadow row*: the tokens of its real row up to its depth, run in the snapshot's slot.

Only the scan's pass over the states sees shadow rows, since its other passes follow
`chunk_indices`. That pass is repeated for each shadow row, and overwrites the real row's
intermediate results with the same bits. A layer still gains two launches, eager or in a graph.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .snapshot_table import LIVE, Entry, Grid, upload

_NO_SLOT = -1


def entries(lengths: Sequence[int], ends: Sequence[tuple[int, int]]) -> list[Entry]:
    """Return table entries that only copy each real row's starting state to its shadow row."""
    return [each._replace(base=LIVE, start=each.end) for each in Grid().entries(lengths, ends)]


def tables(
    lengths: Sequence[int], shadows: Sequence[Entry], live: Tensor, slots: Tensor, capacity: int
) -> dict[str, Tensor]:
    """The scan's arguments that describe its rows, padded to `capacity` shadow rows.

    `shadows` are in the order of their rows, and `live` has a slot for each row or more.
    """
    if len(shadows) > capacity or any(a.row > b.row for a, b in pairwise(shadows)):
        raise ValueError(f"cannot run {shadows} as at most {capacity} shadow rows, in order")
    padded = [*lengths, *[0] * (len(live) - len(lengths))]
    starts, offsets = [0, *accumulate(padded)], Grid().offsets(padded)
    # A row ends where the next begins, so a filler row before each shadow row steps back to its
    # start. In reverse order no filler has a positive length, and so the scan skips them all.
    for shadow in reversed(shadows):
        starts += shadow.first, shadow.end
        offsets += offsets[shadow.row], offsets[shadow.row]
    spare = 2 * (capacity - len(shadows))
    all_slots = torch.nn.functional.pad(live, (0, 2 * capacity), value=_NO_SLOT)
    all_slots[len(live) + 1 :: 2][: len(shadows)] = slots.flip(0)
    return {
        "query_start_loc": upload(starts + starts[-1:] * spare, live.device, torch.int32),
        "chunk_offsets": upload(offsets + offsets[-1:] * spare, live.device),
        "cache_indices": all_slots,
    }


def real_chunks(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return the scan's `chunk_indices` for the real rows, leaving out the shadow rows."""
    counts = (end - start for start, end in pairwise(Grid().offsets(lengths)))
    pairs = [n for row, count in enumerate(counts) for chunk in range(count) for n in (row, chunk)]
    return upload(pairs, device, torch.int32).view(-1, 2)
