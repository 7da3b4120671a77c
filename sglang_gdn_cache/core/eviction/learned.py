"""Eviction by expected prefill saved, per byte and per tick held."""

from sglang_gdn_cache.core.eviction.policy import Checkpoint, Policy
from sglang_gdn_cache.core.eviction.reuse import Mark, ReuseLog, Visit
from sglang_gdn_cache.core.placement import Place

_MAX_MARKS = 4


class Learned(Policy):
    """A checkpoint is worth the reuse of the marks that it serves.

    Those are its own, and the ones below it that were skipped or evicted: their requests
    will restore here.
    """

    def __init__(self, state_tokens: float) -> None:
        super().__init__(state_tokens)
        self._log = ReuseLog(self._mark_changed)

    def admit(self, visit: Visit, hit: int) -> None:
        self._log.admit(visit)

    def offer(self, visit: Visit, depth: int, place: Place, parent: int | None) -> float:
        candidate = self._candidate(-1, depth, parent)
        mark = self._log.mark(visit, depth, place)
        candidate.marks.append(mark)
        if candidate.parent and mark.holder is None:
            self._hold(candidate.parent, [mark])
            self._rank(candidate.parent)
        return self._score(candidate, place is Place.REPLY)

    def withdraw(self, key: int) -> None:
        if marks := self.checkpoints[key].marks:
            own = marks.pop(0)
            own.holder = None
            self._log.forget(own)

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        return sum(map(self._log.rate, checkpoint.marks)) * self._density(checkpoint, is_leaf)

    def _added(self, checkpoint: Checkpoint, visit: Visit, place: Place) -> None:
        mark = self._log.mark(visit, checkpoint.depth, place)
        if mark.holder is not None:
            holder = self.checkpoints[mark.holder]
            holder.marks.remove(mark)
            self._rank(holder)
        self._hold(checkpoint, [mark])

    def _removed(self, checkpoint: Checkpoint) -> None:
        for mark in checkpoint.marks:
            mark.holder = None
        if checkpoint.parent:
            self._hold(checkpoint.parent, checkpoint.marks)

    def _hold(self, checkpoint: Checkpoint, marks: list[Mark]) -> None:
        for mark in marks:
            mark.holder = checkpoint.key
        checkpoint.marks += marks
        if len(checkpoint.marks) > _MAX_MARKS:
            own, *others = checkpoint.marks
            others.sort(key=self._log.rate, reverse=True)
            for mark in others[_MAX_MARKS - 1 :]:
                mark.holder = None
            checkpoint.marks = [own, *others[: _MAX_MARKS - 1]]

    def _mark_changed(self, mark: Mark) -> None:
        if mark.holder is not None:
            self._rank(self.checkpoints[mark.holder])
