"""A slot's life. Every change of role happens in this file."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class StateError(RuntimeError):
    """A request was about to run over, or publish, a state that is not its own."""


class Role(StrEnum):
    FREE = "free"
    LIVE = "live"
    RESERVED = "reserved"
    CHECKPOINT = "checkpoint"


@dataclass(eq=False, slots=True)
class Slot:
    """One recurrent state, from the time it leaves the free list until it returns."""

    index: Any
    """The slot's id in the pool. It lives on the device, so the host never reads it."""
    role: Role
    warm: bool = False
    depth: int | None = None
    """How many tokens a warm state has seen; None while only the device knows."""
    writer: int = 0
    """The last step whose forward writes the slot."""
    pins: int = 0
    """Restores that still need the slot as their source."""
    abandoned: bool = False
    """Nobody wants the state; the slot is freed with its last pin."""


_MOVES = {
    Role.FREE: {Role.LIVE, Role.RESERVED, Role.CHECKPOINT},
    Role.LIVE: {Role.RESERVED, Role.FREE},
    Role.RESERVED: {Role.LIVE, Role.CHECKPOINT, Role.FREE},
    Role.CHECKPOINT: {Role.LIVE, Role.FREE},
}


class Ledger:
    """The role of every slot in use. Subclasses return freed slots to their allocator."""

    def __init__(self) -> None:
        self.held: Counter[Role] = Counter()
        self.pinned = 0
        self.changed = True
        """Set by every change of role, for whoever reports the counts to clear."""
        self.freed_writer = 0
        """The latest step that writes any freed slot, and so may write a newly taken one."""

    def adopt(self, index: Any, role: Role) -> Slot:
        """Start tracking a slot that the allocator has handed out."""
        slot = Slot(index, Role.FREE, writer=self.freed_writer)
        self._move(slot, role)
        return slot

    def write(self, slot: Slot, depth: int | None, step: int) -> None:
        """Note that the forward of `step` leaves the state at `depth` in `slot`."""
        if slot.pins or slot.role not in (Role.LIVE, Role.RESERVED):
            raise StateError(f"a forward would write a {slot.role} slot with {slot.pins} pins")
        slot.warm, slot.depth, slot.writer = True, depth, step

    def freeze(self, live: Slot, replacement: Slot | None) -> None:
        """Set `live` aside for a save. A request that goes on takes the cold `replacement`."""
        self._move(live, Role.RESERVED)
        if replacement is not None:
            self._move(replacement, Role.LIVE)

    def publish(self, slot: Slot) -> None:
        self._move(slot, Role.CHECKPOINT)

    def take_over(self, checkpoint: Slot) -> None:
        """Give a checkpoint that has left the tree to the request that hit it."""
        self._move(checkpoint, Role.LIVE)

    def pin(self, slot: Slot) -> None:
        self.pinned += not slot.pins
        slot.pins += 1

    def unpin(self, slot: Slot) -> None:
        slot.pins -= 1
        self.pinned -= not slot.pins
        if slot.abandoned:
            self.release(slot)

    def release(self, slot: Slot) -> None:
        """Free `slot`, now or when its last pin ends."""
        slot.abandoned = True
        if not slot.pins:
            self._move(slot, Role.FREE)
            slot.warm, slot.depth = False, None
            self.freed_writer = max(self.freed_writer, slot.writer)
            self._give_back(slot)

    def _give_back(self, slot: Slot) -> None:
        """Return a slot that has just become free."""

    def _move(self, slot: Slot, role: Role) -> None:
        if role not in _MOVES[slot.role]:
            raise StateError(f"a {slot.role} slot cannot become {role}")
        if slot.role is not Role.FREE:
            self.held[slot.role] -= 1
        if role is not Role.FREE:
            self.held[role] += 1
        slot.role, self.changed = role, True
