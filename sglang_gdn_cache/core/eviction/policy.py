"""The checkpoints as a tree of their own, ranked by a score that subclasses define."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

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
    on_host: bool = False
    """Whether its state has no slot on the device."""
    sunk: bool = False
    """Whether the same is true of every checkpoint below it."""
    sunk_children: int = 0

    @property
    def gain(self) -> int:
        """The prefill that a hit here saves."""
        return self.depth - (self.parent.depth if self.parent else 0)


_Entry = tuple[float, int, Checkpoint]


class Policy:
    """A leaf is charged its state and the KV back to its parent, since they leave together.

    An inner checkpoint is charged its state alone. One with several children is a shared
    prefix, and is not offered as a victim while they stay. The device and the host each rank
    their own, and the device does not count children that have sunk to the host.
    """

    def __init__(self, state_tokens: float) -> None:
        """`state_tokens` is the KV that costs as much as one state."""
        self.checkpoints: dict[int, Checkpoint] = {}
        self.protects: Callable[[object], bool] = lambda owner: False
        self.rations: Callable[[], bool] = lambda: False
        """While this holds, the room of an owner that is not protected is promised to others."""
        self._state_tokens = state_tokens
        self.host_state_tokens = state_tokens
        """The same on the host, whose pools have sizes of their own."""
        self._root = Checkpoint(-1, 0)
        self._tickets = itertools.count(1)
        self._leaves: list[_Entry] = []
        self._inner: list[_Entry] = []
        self._host_leaves: list[_Entry] = []
        self._host_inner: list[_Entry] = []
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

    def move(self, key: int, on_host: bool) -> None:
        checkpoint = self.checkpoints[key]
        checkpoint.on_host = on_host
        self._settle(checkpoint)
        self._rank(checkpoint)

    def favour(self, checkpoint: Checkpoint, weight: float, kept: bool) -> None:
        if (weight, kept) != (checkpoint.weight, checkpoint.kept):
            checkpoint.weight, checkpoint.kept = weight, kept
            self._rank(checkpoint)

    def clear(self) -> None:
        """Every checkpoint is gone. What has been learned stays."""
        for index in (self.checkpoints, self._root.children, self._by_opening, self._unranked):
            index.clear()
        self._leaves, self._inner, self._host_leaves, self._host_inner = [], [], [], []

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
        return self._cheapest(self._leaves, [] if leaves_only else self._inner, may_leave)

    def cheapest_on_host(
        self, may_leave: Callable[[Checkpoint], bool], leaves_only: bool = False
    ) -> tuple[float, Checkpoint] | None:
        return self._cheapest(self._host_leaves, [] if leaves_only else self._host_inner, may_leave)

    def prefers(self, one: Checkpoint, other: Checkpoint) -> bool:
        """Whether `one` would outlast `other`, if both were on the host."""

        def standing(checkpoint: Checkpoint) -> tuple[bool, bool, float]:
            is_leaf = not checkpoint.children
            is_shared = len(checkpoint.children) > (0 if checkpoint.kept else 1)
            protected = is_leaf and self.protects(checkpoint.owner)
            return is_shared, protected, self._score(replace(checkpoint, on_host=True), is_leaf)

        return standing(one) > standing(other)

    def chance(self, checkpoint: Checkpoint) -> float:
        """That a request will yet restore it."""
        return 1.0

    def evicting(self, score: float) -> None:
        """The checkpoint that `cheapest` named, at `score`, is about to leave."""

    def tend(self) -> None:
        """Do the work that was put off, now that no first token waits for it."""
        self._rank_all()

    def _cheapest(
        self, leaves: list[_Entry], inner: list[_Entry], may_leave: Callable[[Checkpoint], bool]
    ) -> tuple[float, Checkpoint] | None:
        def is_spare(leaf: Checkpoint) -> bool:
            return not self.protects(leaf.owner) and may_leave(leaf)

        self._rank_all()
        if self.rations() and (spare := _first(leaves, is_spare)):
            return 0.0, spare[2]
        found = [entry for entry in (_first(leaves, may_leave), _first(inner, may_leave)) if entry]
        if not found:
            return None
        score, _, checkpoint = min(found)
        return score, checkpoint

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
        state = self.host_state_tokens if checkpoint.on_host else self._state_tokens
        return checkpoint.weight * gain / (state + (gain if is_leaf else 0))

    def _candidate(self, key: int, depth: int, parent: int | None) -> Checkpoint:
        above = None if parent is None else self.checkpoints[parent]
        return Checkpoint(key, depth, above, stamp=self._now())

    def _above(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.parent or self._root

    def _link(self, checkpoint: Checkpoint, opening: int | None) -> None:
        above = self._above(checkpoint)
        checkpoint.opening = opening
        above.children[checkpoint.key] = checkpoint
        above.sunk_children += checkpoint.sunk
        self._by_opening.setdefault((above, opening), {})[checkpoint.key] = checkpoint

    def _unlink(self, checkpoint: Checkpoint) -> None:
        above = self._above(checkpoint)
        group = self._by_opening[above, checkpoint.opening]
        del above.children[checkpoint.key], group[checkpoint.key]
        above.sunk_children -= checkpoint.sunk
        if not group:
            del self._by_opening[above, checkpoint.opening]

    def _move(self, child: Checkpoint, parent: Checkpoint | None, opening: int | None) -> None:
        self._unlink(child)
        child.parent = parent
        self._link(child, opening)
        self._rank(child)

    def _rank(self, checkpoint: Checkpoint) -> None:
        if checkpoint.on_host:
            self._settle(checkpoint)
        if checkpoint is not self._root:
            self._unranked.pop(checkpoint, None)  # Ties go by this order.
            self._unranked[checkpoint] = None

    def _rank_all(self) -> None:
        for checkpoint in self._unranked:
            branches = len(checkpoint.children)
            if checkpoint.on_host:
                heap = self._host_inner if branches else self._host_leaves
            else:
                branches -= checkpoint.sunk_children
                heap = self._inner if branches else self._leaves
            if branches > (0 if checkpoint.kept else 1):
                checkpoint.ticket = 0
                continue
            checkpoint.ticket = next(self._tickets)
            score = self._score(checkpoint, not branches)
            heapq.heappush(heap, (score, checkpoint.ticket, checkpoint))
        self._unranked.clear()
        for heap in self._inner, self._leaves, self._host_inner, self._host_leaves:
            if len(heap) > 4 * len(self.checkpoints) + 64:
                heap[:] = sorted(entry for entry in heap if entry[1] == entry[2].ticket)

    def _settle(self, checkpoint: Checkpoint) -> None:
        """Bring `sunk` up to date, up to the checkpoint on the device whose KV this one needs."""
        above = None
        while checkpoint is not self._root:
            was_sunk = checkpoint.sunk
            checkpoint.sunk = (
                checkpoint.on_host and len(checkpoint.children) == checkpoint.sunk_children
            )
            if not (was_sunk or checkpoint.sunk):
                break
            above = self._above(checkpoint)
            above.sunk_children += checkpoint.sunk - was_sunk
            checkpoint = above
        if above is not None and not above.on_host:
            self._rank(above)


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
