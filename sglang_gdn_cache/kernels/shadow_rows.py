"""Snapshots with the very bits that Triton's scan carries, for deterministic inference.

The scan rounds the chunk states that it returns, and can keep only one for each row in fp32. But
it leaves every row's last state unrounded in that row's slot. So each snapshot joins the scan's
one launch as a *shadow row*: the tokens of its real row up to its depth, run in its own slot.

Only the pass over the states sees shadow rows, since the other passes go by `chunk_indices`. What
that pass stores for a shadow row lands on what it stores for the real one, with the same bits.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .snapshot_table import LIVE, Entry, Grid, upload

_NO_SLOT = -1


def entries(lengths: Sequence[int], ends: Sequence[tuple[int, int]]) -> list[Entry]:
    """Entries that give each shadow row its real row's state, and leave the rest to the scan."""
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
    # A row ends where the next begins, so each shadow row follows a row that leads back to its
    # start. With the last row first, those have no positive length, and the scan skips them.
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
    """The scan's `chunk_indices`, which it would otherwise work out for shadow rows too."""
    counts = (end - start for start, end in pairwise(Grid().offsets(lengths)))
    pairs = [n for row, count in enumerate(counts) for chunk in range(count) for n in (row, chunk)]
    return upload(pairs, device, torch.int32).view(-1, 2)
