"""Which wanted saves a later prompt came back to, whether or not they were still cached.

Since the record does not depend on what was kept, a policy cannot talk itself into
ignoring a kind of checkpoint by evicting it early.
"""

import zlib
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from sglang_gdn_cache.core.eviction.survival import AGES, Cohort, Survival
from sglang_gdn_cache.core.placement import Place

MAX_MARKS = 1 << 16
WINDOW = 64
"""How many tokens a fingerprint reads."""
_CELL = 256


@dataclass(eq=False, slots=True)
class Visit:
    """One request, as the policy sees it."""

    tokens: array
    """The prompt, and later the reply too, as far as it is known."""
    prompt_len: int
    namespace: int = 0
    turn: int = 0
    """How many earlier requests this one continues."""
    resumed: int = 0
    """The depth at which it would restore if nothing were ever evicted."""
    tick: int = 0

    def fingerprint(self, depth: int) -> int:
        """Names a prefix by its depth and last tokens. A collision only blurs the statistics."""
        return depth << 32 | zlib.crc32(self.tokens[max(0, depth - WINDOW) : depth], self.namespace)


@dataclass(eq=False, slots=True)
class Mark:
    """A prefix at which a save was wanted."""

    name: int
    cell: int
    depth: int
    place: Place
    turn: int
    cohort: Cohort
    uses: int = 0
    born: int = 0
    life: int = 0
    """Names the current wait for a reuse."""
    age: int = 0
    """An index into AGES."""
    holder: int | None = None
    """The checkpoint at which this mark's next request would restore."""


class ReuseLog:
    def __init__(self, on_change: Callable[[Mark], None]) -> None:
        """`on_change` is told of each mark whose rate has changed."""
        self._on_change = on_change
        self._survival = Survival()
        self._clock = 0
        self._marks: OrderedDict[int, Mark] = OrderedDict()
        # The depths worth a look-up, by the prefix at the round depth before them.
        self._cells: dict[int, Counter[int]] = {}
        # Marks reach each age in the order of their birth, so aging needs no scan.
        self._aging: list[deque[tuple[int, int, Mark]]] = [deque() for _ in AGES]

    def rate(self, mark: Mark) -> float:
        return self._survival.rate(mark.cohort, mark.age)

    def admit(self, visit: Visit) -> None:
        self._tick()
        visit.tick = self._clock
        mark = self._deepest(visit)
        if mark is None:
            return
        visit.resumed = mark.depth
        if mark.uses < 2 and mark.place in (Place.PROMPT, Place.REPLY, Place.MESSAGE):
            visit.turn = mark.turn + 1
        mark.cohort.leave(mark.age, reused=True)
        mark.uses += 1
        self._start(mark, self._survival.cohort(("used", _octave(mark.uses, 6), mark.place)))

    def mark(self, visit: Visit, depth: int, place: Place) -> Mark:
        """The mark of this prefix. One that was never reused starts its wait again."""
        name = visit.fingerprint(depth)
        mark = self._marks.get(name)
        if mark is not None and (mark.uses or mark.born >= visit.tick):
            return mark
        cohort = self._survival.cohort(_features(visit, place))
        if mark is None:
            cell = visit.fingerprint(depth // _CELL * _CELL)
            mark = self._marks[name] = Mark(name, cell, depth, place, visit.turn, cohort)
            self._cells.setdefault(cell, Counter())[depth] += 1
        else:
            mark.cohort.leave(mark.age, reused=False)
        self._start(mark, cohort)
        if len(self._marks) > MAX_MARKS:
            self.forget(next(iter(self._marks.values())))
        return mark

    def forget(self, mark: Mark) -> None:
        if self._marks.get(mark.name) is not mark:
            return
        del self._marks[mark.name]
        depths = self._cells[mark.cell]
        depths[mark.depth] -= 1
        if not depths[mark.depth]:
            del depths[mark.depth]
        if not depths:
            del self._cells[mark.cell]
        mark.cohort.leave(mark.age, reused=False)
        mark.life, mark.age = 0, len(AGES) - 1
        self._on_change(mark)

    def _deepest(self, visit: Visit) -> Mark | None:
        last = visit.prompt_len - 1
        for start in range(last // _CELL * _CELL, -1, -_CELL):
            if depths := self._cells.get(visit.fingerprint(start)):
                for depth in sorted(depths, reverse=True):
                    if depth <= last and (mark := self._marks.get(visit.fingerprint(depth))):
                        return mark
        return None

    def _start(self, mark: Mark, cohort: Cohort) -> None:
        mark.cohort, mark.age, mark.born = cohort, 0, self._clock
        mark.life += 1
        cohort.enter()
        self._marks.move_to_end(mark.name)
        self._aging[0].append((self._clock, mark.life, mark))
        self._on_change(mark)

    def _tick(self) -> None:
        self._clock += 1
        self._survival.tick()
        for age, queue in enumerate(self._aging[:-1]):
            while queue and queue[0][0] + AGES[age + 1] <= self._clock:
                entry = _, life, mark = queue.popleft()
                if life == mark.life:
                    mark.cohort.survive(age)
                    mark.age = age + 1
                    self._aging[age + 1].append(entry)
                    self._on_change(mark)


def _octave(count: int, most: int) -> int:
    return min(count.bit_length(), most)


def _features(visit: Visit, place: Place) -> tuple[Hashable, ...]:
    """What sets a mark's cohort, from the coarsest to the finest."""
    new_tokens = visit.prompt_len - visit.resumed
    return place, _octave(visit.turn, 3), _octave(new_tokens >> 8, 8) // 2
