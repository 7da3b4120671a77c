"""Where checkpoints go: pure functions of a prompt's lengths.

One forward can leave two checkpoints for a row: a *snapshot* inside it, on a grid counted
from its start, and a *promotion* at its end. A *cut* ends a forward early to get more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Place(StrEnum):
    """Kinds of checkpoint, those with the better claim to a forward's snapshot first."""

    HINT = "hint"
    BRANCH = "branch"
    PROMPT = "prompt"
    SYSTEM = "system"
    MESSAGE = "message"
    CHUNK = "chunk"
    REPLY = "reply"


_RANK = {place: rank for rank, place in enumerate(Place)}


@dataclass(frozen=True)
class Boundaries:
    """Depths at which a chat template starts a message."""

    system_end: int | None = None
    last_message: int | None = None
    reply_start: int | None = None


@dataclass(frozen=True)
class Prompt:
    length: int
    restored: int = 0
    shared: int = 0
    """How many leading tokens another request is known to have too."""
    boundaries: Boundaries = Boundaries()
    hints: tuple[int, ...] = ()


class Point(NamedTuple):
    """A checkpoint is wanted at `depth`, or failing that just before it."""

    depth: int
    place: Place
    worth_a_forward: bool = False


class Saves(NamedTuple):
    snapshot: Point | None
    promotion: Point | None


@dataclass(frozen=True)
class Placement:
    page: int = 1
    snapshot_interval: int = 64
    tail_tokens: int = 16
    """How much of a prompt's end the next turn may rewrite, where no marker tells."""
    split_tokens: int = 128
    """The prefill that a checkpoint must save to be worth a cut."""
    chunk_tokens: int = 512
    """The least distance from the previous checkpoint to one at a chunk's end."""
    reply_tokens: int = 16
    """The least distance between a decoding request's promotions."""

    @property
    def grid(self) -> int:
        return math.lcm(self.page, self.snapshot_interval)

    @property
    def slack(self) -> int:
        """How far short of a repeated prompt's end its checkpoint may fall."""
        return self.grid + max(self.tail_tokens, self.snapshot_interval // 2)

    def points(self, prompt: Prompt) -> list[Point]:
        """The checkpoints that a prefill of `prompt` should leave, shallowest first."""
        wanted = [
            (depth // self.page * self.page, place)
            for depth, place in self._candidates(prompt)
            if depth is not None
        ]
        points: list[Point] = []
        for depth, place in sorted(wanted, key=lambda w: (w[0], _RANK[w[1]])):
            previous = points[-1].depth if points else prompt.restored
            if depth <= previous:
                continue
            if place is Place.HINT:
                points.append(Point(depth, place, True))
            elif self._cell(prompt, depth) > self._cell(prompt, previous):
                gains = place is not Place.MESSAGE and depth - previous >= self.split_tokens
                points.append(Point(depth, place, gains))
            elif points and place is Place.PROMPT and not points[-1].worth_a_forward:
                # The earlier point now stands in for the prompt's end, and takes its claim.
                points[-1] = Point(previous, place)
        return points

    def cut(self, points: Sequence[Point], start: int, end: int) -> int | None:
        """Where a forward over [start, end) should stop instead, if anywhere."""
        inside = [
            point
            for point in points
            if start < point.depth < end and (point.worth_a_forward or point.place is Place.PROMPT)
        ]
        cuts = [
            point
            for point in inside
            if point.place is not Place.PROMPT
            and (point is not inside[-1] or self._needs_exact_end(point, start))
        ]
        if len(cuts) > 1 and not self._needs_exact_end(cuts[0], start):
            return cuts[1].depth  # The first rides along as this forward's snapshot.
        return cuts[0].depth if cuts else None

    def saves(self, points: Sequence[Point], start: int, end: int, saved: int, more: bool) -> Saves:
        """The saves of a prefill forward over [start, end).

        `saved` is the depth of the path's deepest checkpoint; `more` says that another
        chunk follows.
        """
        snapshots = [
            point._replace(depth=depth)
            for point in points
            if point.depth < end and (depth := self._snapshot_depth(start, point.depth))
        ]
        snapshot = min(snapshots, key=_claim, default=None)
        # The next forward can take no snapshot this close to its start.
        ahead = [point for point in points if 0 <= point.depth - end < self.grid]
        promotion = min(ahead, key=_claim, default=None)
        if promotion is not None:
            promotion = promotion._replace(depth=end)
        elif more and end - (snapshot.depth if snapshot else saved) >= self.chunk_tokens:
            promotion = Point(end, Place.CHUNK)
        return Saves(snapshot, promotion)

    def promotes_in_decode(self, depth: int, last_depth: int, may_stop: bool) -> bool:
        """Whether a decoding request saves at `depth`, lest it end off a page boundary.

        It ends at `last_depth` at the latest, and sooner only if it `may_stop`.
        """
        if self.page == 1 or depth % self.page or depth >= last_depth:
            return False
        if last_depth - depth < self.page:
            return True
        return may_stop and depth % math.lcm(self.page, self.reply_tokens) == 0

    def _candidates(self, prompt: Prompt) -> list[tuple[int | None, Place]]:
        marks = prompt.boundaries
        near_end = prompt.length - self.snapshot_interval
        tail = prompt.length - self.tail_tokens
        if marks.reply_start is not None and marks.reply_start > near_end:
            tail = marks.reply_start
        # A hint this near the end names the prompt's own checkpoint, which needs no cut.
        tail = min([tail, *(hint for hint in prompt.hints if hint > near_end)])
        # The last tokens of a match are often common by chance, so a branch steps back.
        branch = prompt.shared // self.grid * self.grid
        for mark in (marks.system_end, marks.last_message):
            if mark is not None and branch < mark <= prompt.shared:
                branch = mark
        return [
            *((hint, Place.HINT) for hint in prompt.hints if hint <= near_end),
            (min(branch, tail), Place.BRANCH),
            (tail, Place.PROMPT),
            (marks.system_end, Place.SYSTEM),
            (marks.last_message, Place.MESSAGE),
        ]

    def _cell(self, prompt: Prompt, depth: int) -> int:
        return (depth - prompt.restored) // self.grid

    def _needs_exact_end(self, point: Point, start: int) -> bool:
        return point.place is Place.HINT and self._snapshot_depth(start, point.depth) != point.depth

    def _snapshot_depth(self, start: int, limit: int) -> int | None:
        """The deepest page boundary up to `limit` that a forward from `start` can snapshot."""
        depth = start + (limit - start) // self.grid * self.grid
        return depth if depth > start and depth % self.page == 0 else None


def _claim(point: Point) -> tuple[bool, int]:
    return not point.worth_a_forward and point.place is not Place.PROMPT, _RANK[point.place]
