"""What the device must do for one step, besides the forward itself."""

from dataclasses import dataclass
from typing import NamedTuple

from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Slot, SlotId, StateError


class Row(NamedTuple):
    """A request's part in a prefill: its tokens from depth `start` to `end`."""

    request: Request
    start: int
    end: int


class Fill(NamedTuple):
    """Point a request at the cold slot `live`, and restore `source` into it, or else zeros."""

    request: Request
    live: SlotId
    source: SlotId | None


class Snapshot(NamedTuple):
    """Have the prefill write the state of its `row`-th row at `depth` to `slot`."""

    row: int
    depth: int
    slot: SlotId


class Copy(NamedTuple):
    """Save a decoding request's state as it is before the step's forward."""

    live: SlotId
    slot: SlotId


class VerifySlot(NamedTuple):
    """A slot for the state at the boundary that a request's verify may cross."""

    request: Request
    slot: SlotId


@dataclass(frozen=True, slots=True)
class Plan:
    step: int
    fills: tuple[Fill, ...] = ()
    source_writer: int = 0
    """The last step that writes a source of the fills."""
    destination_writer: int = 0
    """The last step that may write one of their live slots, on behalf of an earlier owner."""
    snapshots: tuple[Snapshot, ...] = ()
    copies: tuple[Copy, ...] = ()
    verify_slots: tuple[VerifySlot, ...] = ()


def needs_fill(live: Slot, source: Slot | None, depth: int | None) -> bool:
    """Whether `live` must be filled before a forward from `depth`, or can simply continue.

    Raises StateError unless the row will start from the state at exactly that depth.
    """
    if live.warm and live.depth == depth:
        return False
    if not live.warm and (depth == 0 if source is None else source.warm and source.depth == depth):
        return True
    raise StateError(f"no state for a forward from depth {depth}: {live=}, {source=}")
