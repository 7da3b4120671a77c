"""Eviction by expected prefill saved, per byte and per tick held."""

from itertools import islice

from sglang_gdn_cache.core.eviction.policy import Checkpoint, Policy
from sglang_gdn_cache.core.eviction.reuse import DROUGHT, Claim, ReuseLog, Visit
from sglang_gdn_cache.core.placement import Place

_MAX_CLAIMS = 4
_MAX_SUNK = 16
"""How many checkpoints on the host add to the worth of the leaf that they hang from."""


class Learned(Policy):
    """A checkpoint is worth the reuse of the claims that it serves.

    Those are its own, and the ones below it that were skipped or evicted: their requests
    will restore here.
    """

    def __init__(self, state_tokens: float) -> None:
        super().__init__(state_tokens)
        self._log = ReuseLog(self._claim_changed)

    def admit(self, visit: Visit, hit: int) -> None:
        self._log.admit(visit)
        self.in_drought = self._log.unreturned >= DROUGHT

    def answered(self) -> None:
        self._log.unreturned += 1
        self.in_drought = self._log.unreturned >= DROUGHT

    def offer(self, visit: Visit, depth: int, place: Place, parent: int | None) -> float:
        candidate = self._candidate(-1, depth, parent)
        claim = self._log.claim(visit, depth, place)
        candidate.claims.append(claim)
        if candidate.parent and claim.holder is None:
            self._hold(candidate.parent, [claim])
            self._rank(candidate.parent)
        return self._score(candidate, place is Place.REPLY)

    def clear(self) -> None:
        super().clear()
        self._log.release_all()

    def tend(self) -> None:
        self._log.age()
        super().tend()

    def chance(self, checkpoint: Checkpoint) -> float:
        if not checkpoint.children and [claim.uses for claim in checkpoint.claims] == [1]:
            return 1.0  # It counts as superseded, but its request wanted no deeper save.
        return min(checkpoint.weight * sum(map(self._log.chance, checkpoint.claims)), 1.0)

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        claims = checkpoint.claims
        if is_leaf and checkpoint.children:
            claims = [claim for each in _with_sunk(checkpoint) for claim in each.claims]
        if is_leaf and claims and self._log.is_untaught(claims[0]):
            return self._log.rate(*claims)  # A short chat among long one-offs lasts as they do.
        return self._log.rate(*claims) * self._density(checkpoint, is_leaf)

    def _added(self, checkpoint: Checkpoint, visit: Visit, place: Place) -> None:
        claim = self._log.claim(visit, checkpoint.depth, place)
        if claim.holder is not None:
            holder = self.checkpoints[claim.holder]
            holder.claims.remove(claim)
            self._rank(holder)
        self._hold(checkpoint, [claim])

    def _removed(self, checkpoint: Checkpoint) -> None:
        for claim in checkpoint.claims:
            claim.holder = None
        if checkpoint.parent:
            self._hold(checkpoint.parent, checkpoint.claims)

    def _hold(self, checkpoint: Checkpoint, claims: list[Claim]) -> None:
        for claim in claims:
            claim.holder = checkpoint.key
        checkpoint.claims += claims
        if len(checkpoint.claims) > _MAX_CLAIMS:
            own, *others = checkpoint.claims
            others.sort(key=self._log.rate, reverse=True)
            for claim in others[_MAX_CLAIMS - 1 :]:
                claim.holder = None
            checkpoint.claims = [own, *others[: _MAX_CLAIMS - 1]]

    def _claim_changed(self, holder: int) -> None:
        self._rank(self.checkpoints[holder])


def _with_sunk(leaf: Checkpoint) -> list[Checkpoint]:
    """A leaf on the device, and the nearest and newest of the checkpoints that need its KV."""
    found = [leaf]
    for each in found:
        found += islice(reversed(each.children.values()), _MAX_SUNK + 1 - len(found))
    return found
