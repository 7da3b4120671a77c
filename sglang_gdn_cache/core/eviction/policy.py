"""The checkpoints as a tree of their own, ranked by a score that subclasses define."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sglang_gdn_cache.core.eviction.reuse import WINDOW, Claim, Visit
from sglang_gdn_cache.core.placement import Place


@dataclass(eq=False, slots=True)
class Checkpoint:
    key: int
    depth: int
    parent: "Checkpoint | None" = None
    """The nearest checkpoint above: where a request restores if this one is gone."""
    children: "dict[int, Checkpoint]" = field(default_factory=dict)
    opening: int | None = None
    """Names its path's first tokens past the parent; None if they are no longer known."""
    weight: float = 1.0
    """Multiplies what a hit here is worth."""
    kept: bool = False
    """Whether it stays for as long as a checkpoint below it does."""
    stamp: float = 0.0
    claims: list[Claim] = field(default_factory=list)
    ticket: int = 0
    """Names the one heap entry that is current; 0 for none."""
    owner: object = None

    @property
    def gain(self) -> int:
        """The prefill that a hit here saves."""
        return self.depth - (self.parent.depth if self.parent else 0)


_Entry = tuple[float, int, Checkpoint]


class Policy:
    """A leaf is charged its state and the KV back to its parent, since they leave together.

    An inner checkpoint is charged its state alone. One with several children is a shared
    prefix, and is not offered as a victim while they stay.
    """

    def __init__(self, state_tokens: float) -> None:
        """`state_tokens` is the KV that costs as much as one state."""
        self.checkpoints: dict[int, Checkpoint] = {}
        self.protects: Callable[[object], bool] = lambda owner: False
        self.rations: Callable[[], bool] = lambda: False
        """While this holds, the room of an owner that is not protected is promised to others."""
        self._state_tokens = state_tokens
        self._root = Checkpoint(-1, 0)
        self._tickets = itertools.count(1)
        self._leaves: list[_Entry] = []
        self._inner: list[_Entry] = []
        self._unranked: dict[Checkpoint, None] = {}
        """Those whose score has changed since the heaps were last read."""
        self._by_opening: dict[tuple[Checkpoint, int | None], dict[int, Checkpoint]] = {}

    def admit(self, visit: Visit, hit: int) -> None:
        """A request starts, from node `hit`, which need not be a checkpoint."""
        if (checkpoint := self.checkpoints.get(hit)) is not None:
            checkpoint.stamp = self._now()
            self._rank(checkpoint)

    def offer(self, visit: Visit, depth: int, place: Place, parent: int | None) -> float:
        """Note a wanted save, granted or not, and return the score that it would have."""
        return self._score(self._candidate(-1, depth, parent), place is Place.REPLY)

    def add(
        self,
        key: int,
        visit: Visit,
        depth: int,
        place: Place,
        parent: int | None,
        below: Iterable[int] = (),
    ) -> None:
        """A new checkpoint. `below` are the children of `parent` that it now stands above."""
        checkpoint = self.checkpoints[key] = self._candidate(key, depth, parent)
        checkpoint.owner = visit.owner
        above = self._above(checkpoint)
        for child in [above.children[child_key] for child_key in below]:
            self._move(child, checkpoint, None)
        self._link(checkpoint, _opening(visit, above.depth, depth))
        self._added(checkpoint, visit, place)
        self._rank(checkpoint)
        self._rank(above)

    def remove(self, key: int) -> None:
        checkpoint = self.checkpoints.pop(key)
        checkpoint.ticket = 0
        self._unranked.pop(checkpoint, None)
        above = self._above(checkpoint)
        self._unlink(checkpoint)
        opening = checkpoint.opening if checkpoint.gain >= WINDOW else None
        for child in list(checkpoint.children.values()):
            self._move(child, checkpoint.parent, opening)
        if not above.children and self.protects(checkpoint.owner):
            above.owner = checkpoint.owner
        self._removed(checkpoint)
        self._rank(above)

    def favour(self, checkpoint: Checkpoint, weight: float, kept: bool) -> None:
        if (weight, kept) != (checkpoint.weight, checkpoint.kept):
            checkpoint.weight, checkpoint.kept = weight, kept
            self._rank(checkpoint)

    def clear(self) -> None:
        """Every checkpoint is gone. What has been learned stays."""
        for index in (self.checkpoints, self._root.children, self._by_opening, self._unranked):
            index.clear()
        self._leaves, self._inner = [], []

    def maybe_below(self, visit: Visit, depth: int, parent: int | None) -> list[int]:
        """The children of `parent` whose paths may pass through `visit`'s first `depth` tokens.

        A parent can have thousands. Few of them open alike, since a fork gets a checkpoint.
        """
        above = self._root if parent is None else self.checkpoints[parent]
        opening = _opening(visit, above.depth, depth)
        if opening is None or depth - above.depth < WINDOW:
            groups = [above.children]
        else:
            groups = [self._by_opening.get((above, each), {}) for each in (None, opening)]
        return [key for group in groups for key, child in group.items() if child.depth > depth]

    def cheapest(
        self, may_leave: Callable[[Checkpoint], bool], leaves_only: bool = False
    ) -> tuple[float, Checkpoint] | None:
        """The lowest score among the checkpoints that may leave. Ties go to the oldest."""

        def is_spare(leaf: Checkpoint) -> bool:
            return not self.protects(leaf.owner) and may_leave(leaf)

        self._rank_all()
        if self.rations() and (spare := _first(self._leaves, is_spare)):
            return 0.0, spare[2]
        leaf = _first(self._leaves, may_leave)
        entries = leaf, not leaves_only and _first(self._inner, may_leave)
        found = [entry for entry in entries if entry]
        if not found:
            return None
        score, _, checkpoint = min(found)
        return score, checkpoint

    def evicting(self, score: float) -> None:
        """The checkpoint that `cheapest` named, at `score`, is about to leave."""

    def tend(self) -> None:
        """Do the work that was put off, now that no first token waits for it."""
        self._rank_all()

    def _now(self) -> float:
        return 0.0

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        raise NotImplementedError

    def _added(self, checkpoint: Checkpoint, visit: Visit, place: Place) -> None:
        pass

    def _removed(self, checkpoint: Checkpoint) -> None:
        pass

    def _density(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        """Tokens that a hit saves, for each token's worth of memory held."""
        gain = checkpoint.gain
        return checkpoint.weight * gain / (self._state_tokens + (gain if is_leaf else 0))

    def _candidate(self, key: int, depth: int, parent: int | None) -> Checkpoint:
        above = None if parent is None else self.checkpoints[parent]
        return Checkpoint(key, depth, above, stamp=self._now())

    def _above(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.parent or self._root

    def _link(self, checkpoint: Checkpoint, opening: int | None) -> None:
        above = self._above(checkpoint)
        checkpoint.opening = opening
        above.children[checkpoint.key] = checkpoint
        self._by_opening.setdefault((above, opening), {})[checkpoint.key] = checkpoint

    def _unlink(self, checkpoint: Checkpoint) -> None:
        above = self._above(checkpoint)
        group = self._by_opening[above, checkpoint.opening]
        del above.children[checkpoint.key], group[checkpoint.key]
        if not group:
            del self._by_opening[above, checkpoint.opening]

    def _move(self, child: Checkpoint, parent: Checkpoint | None, opening: int | None) -> None:
        self._unlink(child)
        child.parent = parent
        self._link(child, opening)
        self._rank(child)

    def _rank(self, checkpoint: Checkpoint) -> None:
        if checkpoint is not self._root:
            self._unranked.pop(checkpoint, None)  # Ties go by this order.
            self._unranked[checkpoint] = None

    def _rank_all(self) -> None:
        for checkpoint in self._unranked:
            if len(checkpoint.children) > (0 if checkpoint.kept else 1):
                checkpoint.ticket = 0
                continue
            heap = self._inner if checkpoint.children else self._leaves
            checkpoint.ticket = next(self._tickets)
            score = self._score(checkpoint, not checkpoint.children)
            heapq.heappush(heap, (score, checkpoint.ticket, checkpoint))
        self._unranked.clear()
        for heap in self._inner, self._leaves:
            if len(heap) > 4 * len(self.checkpoints) + 64:
                heap[:] = sorted(entry for entry in heap if entry[1] == entry[2].ticket)


def _opening(visit: Visit, start: int, depth: int) -> int | None:
    end = min(start + WINDOW, depth)
    return visit.fingerprint(end) if end <= len(visit.tokens) else None


def _first(heap: list[_Entry], may_leave: Callable[[Checkpoint], bool]) -> _Entry | None:
    held = []
    while heap:
        _, ticket, checkpoint = heap[0]
        if ticket != checkpoint.ticket:
            heapq.heappop(heap)
        elif may_leave(checkpoint):
            break
        else:
            held.append(heapq.heappop(heap))
    first = heap[0] if heap else None
    for entry in held:
        heapq.heappush(heap, entry)
    return first


class Lru(Policy):
    """The checkpoint that was saved or restored longest ago leaves first."""

    _uses = 0

    def _now(self) -> float:
        self._uses += 1
        return self._uses

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        return checkpoint.stamp


class GreedyDual(Policy):
    """FlashStates' joint GreedyDual-Size: prefill saved per byte, on top of a rising floor."""

    _floor = 0.0

    def evicting(self, score: float) -> None:
        self._floor = max(self._floor, score)

    def _now(self) -> float:
        return self._floor

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        return checkpoint.stamp + self._density(checkpoint, is_leaf)
