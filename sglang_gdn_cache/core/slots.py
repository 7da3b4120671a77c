"""A slot's life. Its role, depth, warmth and pins change in this file and nowhere else."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import NewType

from msgspec import Struct

SlotId = NewType("SlotId", int)
"""The allocator's name for a slot. The slot's place in the pool is known on the device alone."""

Node = int
"""A node of the radix tree."""


class StateError(RuntimeError):
    """A request was about to run over, or publish, a state that is not its own."""


class Role(StrEnum):
    FREE = "free"
    LIVE = "live"
    RESERVED = "reserved"
    CHECKPOINT = "checkpoint"


class Slot(Struct, eq=False, gc=False):
    """One recurrent state, from the time it leaves the free list until it returns."""

    id: SlotId
    role: Role
    warm: bool = False
    depth: int | None = None
    """How many tokens a warm state has seen; None while only the device knows."""
    writer: int = 0
    """The last step that writes the slot."""
    node: Node | None = None
    """The owner of a checkpoint."""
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
    """The role of every slot in use."""

    def __init__(self, give_back: Callable[[SlotId], None]) -> None:
        self.slots: dict[SlotId, Slot] = {}
        self.held: Counter[Role] = Counter()
        self.pinned = 0
        self.changes = 0
        """The count of changes of role, by which a gauge knows when to look."""
        self._give_back = give_back
        self._freed_writer = 0
        """The latest step that writes any freed slot, and so may write a newly taken one."""

    def adopt(self, slot_id: SlotId, role: Role) -> Slot:
        """Start tracking a cold slot that the allocator has handed out."""
        slot = self.slots[slot_id] = Slot(slot_id, Role.FREE, writer=self._freed_writer)
        self._move(slot, role)
        return slot

    def adopt_loaded(self, slot_id: SlotId, depth: int, node: Node | None = None) -> Slot:
        """Start tracking a slot that the host tier fills: for `node`, or else for a request."""
        slot = self.adopt(slot_id, Role.LIVE if node is None else Role.CHECKPOINT)
        slot.warm, slot.depth, slot.node = True, depth, node
        return slot

    def write(self, slot: Slot, depth: int | None, step: int) -> None:
        """Note that `step` leaves the state at `depth` in `slot`."""
        if slot.pins or slot.role not in (Role.LIVE, Role.RESERVED):
            raise StateError(f"a forward would write a {slot.role} slot with {slot.pins} pins")
        slot.warm, slot.depth, slot.writer = True, depth, step

    def learn_depth(self, slot: Slot, depth: int) -> None:
        """Record how far a verify took the state in `slot`, which only its result tells."""
        slot.depth = depth

    def freeze(self, live: Slot, replacement: Slot | None) -> None:
        """Set `live` aside for a save. A request that goes on takes the cold `replacement`."""
        self._move(live, Role.RESERVED)
        if replacement is not None:
            self._move(replacement, Role.LIVE)

    def publish(self, slot: Slot, node: Node) -> None:
        self._move(slot, Role.CHECKPOINT)
        slot.node = node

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
            self._freed_writer = max(self._freed_writer, slot.writer)
            del self.slots[slot.id]
            self._give_back(slot.id)

    def _move(self, slot: Slot, role: Role) -> None:
        if role not in _MOVES[slot.role]:
            raise StateError(f"a {slot.role} slot cannot become {role}")
        if slot.role is not Role.FREE:
            self.held[slot.role] -= 1
        if role is not Role.FREE:
            self.held[role] += 1
        slot.role, slot.node = role, None
        self.changes += 1
