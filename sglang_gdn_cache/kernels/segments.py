"""Exact states from inside one prefill: a layer's scan runs in segments that end where they lie.

Segment k of every row shares one launch of the layer's own kernel, whichever that is. The
convolution still runs whole, since its state at a depth is just the inputs before that depth.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
"""The tokens in a chunk of the Triton scan."""


@dataclass(frozen=True)
class Segment:
    tokens: slice
    """Its place among the batch's tokens, once they are in the order of segments."""
    rows: Tensor
    starts: Tensor
    """Where each of its rows begins, and where the last one ends."""
    chunk_indices: Tensor
    chunk_offsets: Tensor
    """Triton's scan would work these two out on the device, and wait for them."""
    slots: Tensor
    """They take the states from which it starts. Empty in the first segment."""


Scan = Callable[[Sequence[Tensor], Tensor, Segment], Tensor]
"""Given a segment's inputs and live slots, takes those slots on and returns the outputs."""


class Segments:
    """One forward's tables, which all of its layers share. Nothing here waits for the device."""

    def __init__(
        self, lengths: Sequence[int], ends: Sequence[tuple[int, int]], slots: Tensor
    ) -> None:
        """`slots[i]` is to hold the state of row `ends[i][0]` after `ends[i][1]` of its tokens."""
        if len(set(ends)) != len(slots) or not all(0 < n < lengths[row] for row, n in ends):
            raise ValueError(f"cannot take {len(slots)} states at {ends} from rows of {lengths}")
        self._ends, self._slots = ends, slots
        self._firsts = [0, *accumulate(lengths)]
        self._window: tuple[Tensor, Tensor | None, Tensor | None] | None = None
        self._live: tuple[Tensor, list[Tensor]] | None = None

        inside: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for i, (row, offset) in enumerate(ends):
            inside[row].append((offset, i))
        # By segment: each row, the span of its tokens, and which slot takes its first state.
        pieces: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
        for row, length in enumerate(lengths):
            bounds, first = [(0, -1), *sorted(inside[row]), (length, -1)], self._firsts[row]
            for k in range(len(bounds) - 1 if length else 0):
                (start, i), (end, _) = bounds[k : k + 2]
                pieces[k].append((row, first + start, first + end, i))
        self._segments = self._build(list(pieces.values()))

        spans = [(start, end) for segment in pieces.values() for _, start, end, _ in segment]
        self._order: Tensor | None = None
        if spans != sorted(spans):
            self._order = self._upload(torch.cat([torch.arange(*span) for span in spans]))

    def save_windows(self, pool: Tensor, live: Tensor, inputs: Tensor) -> None:
        """Call ahead of the conv. `pool` is (slot, channel, tap), `inputs` (token, channel)."""
        if self._window is None:
            self._window = self._window_tables(pool.shape[-1])
        tokens, rows, columns = self._window
        windows = inputs[tokens].mT.to(pool.dtype)
        if rows is not None and columns is not None:
            lines = torch.cat((pool[live[rows]], windows), -1)
            windows = lines.gather(-1, columns[:, None].expand_as(windows))
        pool[self._slots] = windows

    def scan(
        self, kernel: Scan, inputs: Sequence[Tensor], states: Tensor, live: Tensor, pool: Tensor
    ) -> Tensor:
        """`inputs` are (1, token, ...). The rows run in `states[live]`, and save to `pool`."""
        padding = inputs[0].shape[1] - self._firsts[-1]
        if self._order is not None:
            inputs = [x.index_select(1, self._order) for x in inputs]
        if self._live is None or self._live[0] is not live:
            self._live = live, [live[segment.rows] for segment in self._segments]
        outputs = []
        for segment, slots in zip(self._segments, self._live[1], strict=True):
            if len(segment.slots):
                pool[segment.slots] = states[slots]
            outputs.append(kernel([x[:, segment.tokens] for x in inputs], slots, segment))
        output = torch.cat(outputs, 1)
        if self._order is not None:
            output = torch.empty_like(output).index_copy_(1, self._order, output)
        return F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output

    def _build(self, pieces: list[list[tuple[int, int, int, int]]]) -> list[Segment]:
        tables, sizes = [], []
        for segment in pieces:
            lengths = [end - start for _, start, end, _ in segment]
            chunks = [-(-length // CHUNK) for length in lengths]
            sizes.append(sum(lengths))
            tables += [
                [row for row, *_ in segment],
                [0, *accumulate(lengths)],
                [n for i, count in enumerate(chunks) for chunk in range(count) for n in (i, chunk)],
                [0, *accumulate(chunks)],
                [i for *_, i in segment if i >= 0],
            ]
        # One upload. Each table starts on 16 bytes, or Triton would compile anew for it.
        padded = [table + [0] * (-len(table) % 4) for table in tables]
        flat = self._upload(torch.tensor([n for table in padded for n in table], dtype=torch.int32))
        parts = flat.split([len(table) for table in padded])
        views = (part[: len(table)] for part, table in zip(parts, tables, strict=True))
        segments = []
        for end, size in zip(accumulate(sizes), sizes, strict=True):
            rows, starts, indices, offsets, saves = (next(views) for _ in range(5))
            tokens = slice(end - size, end)
            segments.append(
                Segment(tokens, rows, starts, indices.view(-1, 2), offsets, self._slots[saves])
            )
        return segments

    def _window_tables(self, width: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each window's tokens; and, if one reaches back past its row's start, how to join it."""
        places = [(row, range(offset - width, offset)) for row, offset in self._ends]
        tokens = [[self._firsts[row] + max(n, 0) for n in span] for row, span in places]
        if all(span[0] >= 0 for _, span in places):
            return self._upload(torch.tensor(tokens)), None, None
        rows = [row for row, _ in places]
        columns = [[width + min(n, 0) + i * (n >= 0) for i, n in enumerate(s)] for _, s in places]
        first, second, third = (self._upload(torch.tensor(t)) for t in (tokens, rows, columns))
        return first, second, third

    def _upload(self, table: Tensor) -> Tensor:
        if self._slots.is_cpu:
            return table
        return table.pin_memory().to(self._slots.device, non_blocking=True)
