"""Placement for layers that cannot take snapshots at any depth: Mamba2 and KDA.

Such a forward gives a row one snapshot, on a grid counted from its start, and one promotion.
A *cut* ends a forward early to get more.
"""

from collections.abc import Sequence

from sglang_gdn_cache.core.placement.exact import RANK, Place, Placement, Prompt, Saved, Target


class GridPlacement(Placement):
    cuts = True

    def targets(self, prompt: Prompt) -> list[Target]:
        wanted = [
            (depth // self.page * self.page, place)
            for depth, place in self._grid_candidates(prompt)
        ]
        targets: list[Target] = []
        for depth, place in sorted(wanted, key=lambda w: (w[0], RANK[w[1]])):
            previous = targets[-1].depth if targets else prompt.restored
            if depth <= prompt.restored or (depth == previous and place is not Place.PROMPT):
                continue
            if place is Place.HINT:
                targets.append(Target(depth, place, True))
            elif self._cell(prompt, depth) > self._cell(prompt, previous):
                sure = max([prompt.restored, *(t.depth for t in targets if t.worth_a_forward)])
                gains = place is not Place.MESSAGE and depth - sure >= self.worthwhile_tokens
                targets.append(Target(depth, place, gains))
            elif targets and place is Place.PROMPT and not targets[-1].worth_a_forward:
                # The earlier target now stands in for the prompt's end, and takes its place.
                targets[-1] = Target(previous, place)
        return targets

    def cut(self, targets: Sequence[Target], start: int, end: int) -> int | None:
        inside = [
            target
            for target in targets
            if start < target.depth < end
            and (target.worth_a_forward or target.place is Place.PROMPT)
        ]
        cuts = [
            target
            for target in inside
            if target.place is not Place.PROMPT
            and (target is not inside[-1] or self._needs_exact_end(target, start))
        ]
        if len(cuts) > 1 and not self._needs_exact_end(cuts[0], start):
            return cuts[1].depth  # The first rides along as this forward's snapshot.
        return cuts[0].depth if cuts else None

    def saves(
        self, targets: Sequence[Target], start: int, end: int, saved: int, more: bool
    ) -> Saved:
        snapshots = [
            target._replace(depth=depth)
            for target in targets
            if target.depth < end and (depth := self._snapshot_depth(start, target.depth))
        ]
        snapshot = min(snapshots, key=_precedence, default=None)
        # The next forward can take no snapshot this close to its start.
        ahead = [target for target in targets if 0 <= target.depth - end < self.grid]
        promotion = min(ahead, key=_precedence, default=None)
        if promotion is not None:
            promotion = promotion._replace(depth=end)
        taken = [snapshot] if snapshot else []
        return Saved(taken, promotion or self._chunk_end(taken, end, saved, more))

    def _grid_candidates(self, prompt: Prompt) -> list[tuple[int, Place]]:
        bounds = prompt.boundaries
        near_end = prompt.length - self.snapshot_interval
        tail = prompt.length - self.tail_tokens
        if bounds.reply_start is not None and bounds.reply_start > near_end:
            tail = bounds.reply_start
        # A hint this near the end names the prompt's own checkpoint, which needs no cut.
        tail = min([tail, *(hint for hint in prompt.hints if hint > near_end)])
        # The last tokens of a match are often common by chance, so a branch steps back.
        branch = prompt.shared // self.grid * self.grid
        for start in prompt.starts():
            if branch < start <= prompt.shared:
                branch = start
        return [
            *((hint, Place.HINT) for hint in prompt.hints if hint <= near_end),
            (min(branch, tail), Place.BRANCH),
            (tail, Place.PROMPT),
            *((depth, place) for depth, place, _ in prompt.expected),
        ]

    def _cell(self, prompt: Prompt, depth: int) -> int:
        return (depth - prompt.restored) // self.grid

    def _needs_exact_end(self, target: Target, start: int) -> bool:
        return (
            target.place is Place.HINT and self._snapshot_depth(start, target.depth) != target.depth
        )

    def _snapshot_depth(self, start: int, limit: int) -> int | None:
        """The deepest page boundary up to `limit` that a forward from `start` can snapshot."""
        depth = start + (limit - start) // self.grid * self.grid
        return depth if depth > start and depth % self.page == 0 else None


def _precedence(target: Target) -> tuple[bool, int]:
    return not target.worth_a_forward and target.place is not Place.PROMPT, RANK[target.place]
