"""A forward's snapshots as a table of integers, which all of its layers read on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

LIVE = -1
"""The base of a snapshot in its row's first chunk: the row's own state from before the scan."""


class Entry(NamedTuple):
    """One snapshot. Its tokens are numbered across the whole batch."""

    row: int
    first: int
    """The row's first token."""
    base: int
    """Which of the scan's chunk states the snapshot starts from, or LIVE."""
    start: int
    """The first token after those that the base state covers."""
    end: int
    """The first token after those that the snapshot covers."""


@dataclass(frozen=True)
class Grid:
    """How a scan numbers the states that it returns, one for each `chunk` tokens of each row."""

    chunk: int = 64
    at_chunk_ends: bool = False
    """FlashInfer returns the state after each whole chunk, and Triton the one before each chunk."""

    def offsets(self, lengths: Sequence[int]) -> list[int]:
        """Return the index of each row's first chunk state, followed by the total count."""
        rest = 0 if self.at_chunk_ends else self.chunk - 1
        return [0, *accumulate((length + rest) // self.chunk for length in lengths)]

    def entries(self, lengths: Sequence[int], ends: Sequence[tuple[int, int]]) -> list[Entry]:
        """Describe, for each `(row, tokens)` of `ends`, that row's state after so many tokens."""
        if not all(0 < tokens < lengths[row] for row, tokens in ends):
            raise ValueError(f"cannot take snapshots at {ends} from rows of {lengths} tokens")
        firsts, offsets = [0, *accumulate(lengths)], self.offsets(lengths)
        entries = []
        for row, tokens in ends:
            first, chunks = firsts[row], tokens // self.chunk
            base = offsets[row] + chunks - self.at_chunk_ends if chunks else LIVE
            entries.append(Entry(row, first, base, first + chunks * self.chunk, first + tokens))
        return entries


@dataclass(frozen=True)
class Table:
    """The snapshots of one forward, on the device. No method waits for the device.

    A prefill graph captures a table of a fixed size, which is refilled before each replay.
    """

    entries: Tensor
    """How many snapshots there are, and then each one's `Entry`."""
    slots: Tensor
    """The physical slot that each snapshot is written to."""

    @classmethod
    def of(cls, entries: Sequence[Entry], slots: Tensor) -> Self:
        """The table of one eager forward."""
        return cls(upload(_flat(entries), slots.device), slots)

    @classmethod
    def empty(cls, capacity: int, device: torch.device) -> Self:
        """A table for a CUDA graph to capture, and for `refill` to rewrite before each replay."""
        sizes = 1 + len(Entry._fields) * capacity, capacity
        return cls(*(torch.zeros(size, dtype=torch.int64, device=device) for size in sizes))

    def refill(self, entries: Sequence[Entry], slots: Tensor) -> None:
        flat = _staged(_flat(entries), self.entries.device, torch.int64)
        self.entries[: len(flat)].copy_(flat, non_blocking=True)
        self.slots[: len(slots)].copy_(slots)


def upload(values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def _staged(values: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Put `values` in pinned memory, since a copy from pageable memory waits for its stream."""
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _flat(entries: Sequence[Entry]) -> list[int]:
    return [len(entries), *chain.from_iterable(entries)]
