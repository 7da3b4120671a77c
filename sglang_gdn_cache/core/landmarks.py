"""The index that finds which earlier prompts a prompt continues, whether or not they are cached.

A *landmark* is a prefix of an earlier prompt. It is kept as a name, without its tokens.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

Owner = TypeVar("Owner")
NameOf = Callable[[int], int]
"""Names the prefix of one prompt at a depth."""

_CELL, _BLOCK = 256, 4096


class Landmark(Struct, Generic[Owner], eq=False, gc=False):
    name: int
    depth: int
    cell: int
    """The name of the prefix at the last multiple of `_CELL`."""
    block: int
    """The same for `_BLOCK`."""
    owner: Owner | None = None


class Landmarks(Generic[Owner]):
    """At most `capacity` landmarks. The one that was noted or passed longest ago leaves first.

    A look-up names a prompt once for each block. Only in a block that it knows does it name the
    cells in use, and only in a cell that it knows the depths in use.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.by_name: OrderedDict[int, Landmark[Owner]] = OrderedDict()
        self._cells_in: dict[int, dict[int, int]] = {}
        self._depths_in: dict[int, dict[int, int]] = {}
        """How many landmarks each depth of a cell has. `_cells_in` counts a block's cells so."""

    def note(self, name_of: NameOf, depth: int) -> Landmark[Owner]:
        """The landmark of a prompt at `depth`. A new one has no owner."""
        name = name_of(depth)
        if name in self.by_name:
            landmark = self.by_name[name]
        else:
            cell, block = name_of(depth - depth % _CELL), name_of(depth - depth % _BLOCK)
            landmark = Landmark(name, depth, cell, block)
        self.keep(landmark)
        return landmark

    def keep(self, landmark: Landmark[Owner]) -> None:
        """Make `landmark` the last to leave, and enter it if it is new or has left."""
        if landmark.name in self.by_name:
            self.by_name.move_to_end(landmark.name)
            return
        self.by_name[landmark.name] = landmark
        self._count(landmark, 1)
        if len(self.by_name) > self._capacity:
            self._count(self.by_name.popitem(last=False)[1], -1)

    def passed(self, name_of: NameOf, length: int, most: int) -> list[Landmark[Owner]]:
        """The deepest landmarks within a prompt's first `length` tokens, the deepest first.

        The search ends once `most` of them have an owner.
        """
        found: list[Landmark[Owner]] = []
        for start in range(length - length % _BLOCK, -1, -_BLOCK):
            if (block := name_of(start)) not in self._cells_in:
                continue
            for first in sorted(self._cells_in[block], reverse=True):
                if first > length or (cell := name_of(first)) not in self._depths_in:
                    continue
                for depth in sorted(self._depths_in[cell], reverse=True):
                    if depth <= length and (name := name_of(depth)) in self.by_name:
                        self.by_name.move_to_end(name)
                        found += (landmark := self.by_name[name],)
                        if landmark.owner is not None and not (most := most - 1):
                            return found
        return found

    def _count(self, landmark: Landmark[Owner], change: int) -> None:
        depth = landmark.depth
        for index, name, within in (
            (self._depths_in, landmark.cell, depth),
            (self._cells_in, landmark.block, depth - depth % _CELL),
        ):
            counts = index.setdefault(name, {})
            counts[within] = counts.get(within, 0) + change
            if not counts[within]:
                del counts[within]
            if not counts:
                del index[name]
