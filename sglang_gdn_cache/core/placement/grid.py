"""Placement for layers that cannot take snapshots at any depth: Mamba2 and KDA.

Such a forward gives a row one snapshot, on a grid counted from its start, and one promotion.
A *cut* ends a forward early to get more.
"""

from collections.abc import Sequence

from sglang_gdn_cache.core.placement.exact import RANK, Place, Placement, Point, Prompt, Saved


class GridPlacement(Placement):
    cuts = True

    def points(self, prompt: Prompt) -> list[Point]:
        wanted = [
            (depth // self.page * self.page, place)
            for depth, place in self._grid_candidates(prompt)
            if depth is not None
        ]
        points: list[Point] = []
        for depth, place in sorted(wanted, key=lambda w: (w[0], RANK[w[1]])):
            previous = points[-1].depth if points else prompt.restored
            if depth <= previous:
                continue
            if place is Place.HINT:
                points.append(Point(depth, place, True))
            elif self._cell(prompt, depth) > self._cell(prompt, previous):
                gains = place is not Place.MESSAGE and depth - previous >= self.split_tokens
                points.append(Point(depth, place, gains))
            elif points and place is Place.PROMPT and not points[-1].worth_a_forward:
                # The earlier point now stands in for the prompt's end, and takes its place.
                points[-1] = Point(previous, place)
        return points

    def cut(self, points: Sequence[Point], start: int, end: int) -> int | None:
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

    def saves(self, points: Sequence[Point], start: int, end: int, saved: int, more: bool) -> Saved:
        snapshots = [
            point._replace(depth=depth)
            for point in points
            if point.depth < end and (depth := self._snapshot_depth(start, point.depth))
        ]
        snapshot = min(snapshots, key=_precedence, default=None)
        # The next forward can take no snapshot this close to its start.
        ahead = [point for point in points if 0 <= point.depth - end < self.grid]
        promotion = min(ahead, key=_precedence, default=None)
        if promotion is not None:
            promotion = promotion._replace(depth=end)
        taken = [snapshot] if snapshot else []
        return Saved(taken, promotion or self._chunk_end(taken, end, saved, more))

    def _grid_candidates(self, prompt: Prompt) -> list[tuple[int | None, Place]]:
        bounds = prompt.boundaries
        near_end = prompt.length - self.snapshot_interval
        tail = prompt.length - self.tail_tokens
        if bounds.reply_start is not None and bounds.reply_start > near_end:
            tail = bounds.reply_start
        # A hint this near the end names the prompt's own checkpoint, which needs no cut.
        tail = min([tail, *(hint for hint in prompt.hints if hint > near_end)])
        # The last tokens of a match are often common by chance, so a branch steps back.
        branch = prompt.shared // self.grid * self.grid
        for start in (bounds.system_end, bounds.last_message):
            if start is not None and branch < start <= prompt.shared:
                branch = start
        return [
            *((hint, Place.HINT) for hint in prompt.hints if hint <= near_end),
            (min(branch, tail), Place.BRANCH),
            (tail, Place.PROMPT),
            *self._marked(bounds),
        ]

    def _cell(self, prompt: Prompt, depth: int) -> int:
        return (depth - prompt.restored) // self.grid

    def _needs_exact_end(self, point: Point, start: int) -> bool:
        return point.place is Place.HINT and self._snapshot_depth(start, point.depth) != point.depth

    def _snapshot_depth(self, start: int, limit: int) -> int | None:
        """The deepest page boundary up to `limit` that a forward from `start` can snapshot."""
        depth = start + (limit - start) // self.grid * self.grid
        return depth if depth > start and depth % self.page == 0 else None


def _precedence(point: Point) -> tuple[bool, int]:
    return not point.worth_a_forward and point.place is not Place.PROMPT, RANK[point.place]
