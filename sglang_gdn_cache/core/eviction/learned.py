"""Eviction by expected prefill saved, per byte and per tick held."""

from collections.abc import Callable
from itertools import islice

from sglang_gdn_cache.core.eviction.policy import Checkpoint, Policy, Ranking
from sglang_gdn_cache.core.eviction.reuse import Claim, ReuseLog
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.request import Request

_MAX_CLAIMS = 16
"""How many claims a checkpoint serves. Each question on a document leaves one or two."""
_MAX_ON_HOST = 16
"""How many checkpoints on the host add to the worth of the leaf that they hang from."""


class Learned(Policy):
    """A checkpoint is worth the reuse of the claims that it serves.

    A *claim* is a prefix at which a save was wanted. A checkpoint serves its own claim, and those
    below it that were skipped or evicted, since their requests will restore at this checkpoint.

    In a *drought* no prompt comes back. Nothing tells its one-off prompts from the first chats
    after it, so their checkpoints wait in a queue of their own and leave it oldest first.
    """

    def __init__(self, state_tokens: float, history: History) -> None:
        super().__init__(state_tokens, history)
        self._log = ReuseLog(history, self._claim_changed)
        self._one_offs: Ranking = []

    def admit(self, request: Request, hit: int) -> None:
        self._log.admit(request)

    @property
    def in_drought(self) -> bool:
        return self._log.in_drought

    def answered(self) -> None:
        self._log.unreturned += 1

    def propose(self, request: Request, depth: int, place: Place, parent: int | None) -> float:
        candidate = self._candidate(-1, depth, parent)
        claim = self._log.claim(request, depth, place)
        candidate.claims = (claim,)
        if candidate.parent and claim.holder is None:
            self._hold(candidate.parent, (claim,))
            self._rank(candidate.parent)
        return self._score(candidate, place is Place.REPLY)

    def clear(self) -> None:
        super().clear()
        self._log.release_all()
        self._one_offs = []

    def cheapest(
        self, may_leave: Callable[[Checkpoint], bool], leaves_only: bool = False
    ) -> tuple[float, Checkpoint] | None:
        found = super().cheapest(may_leave, leaves_only)
        for born, _, oldest in self._one_offs:
            if may_leave(oldest):
                return found if found and self._goes_first(*found, oldest, born) else (0.0, oldest)
        return found

    def tend(self) -> None:
        self._log.age()
        super().tend()

    def chance(self, checkpoint: Checkpoint) -> float:
        if not checkpoint.children and [claim.uses for claim in checkpoint.claims] == [1]:
            return 1.0  # It counts as superseded, but its request wanted no deeper save.
        return min(checkpoint.weight * sum(map(self._log.chance, checkpoint.claims)), 1.0)

    def _goes_first(
        self, score: float, other: Checkpoint, one_off: Checkpoint, born: float
    ) -> bool:
        """Whether `other` leaves before `one_off`. A younger one stays, whatever its score."""
        is_stale = all(claim.is_superseded or claim.born <= born for claim in other.claims)
        return self.protects(one_off.owner) or (
            is_stale and score < self._log.rate(*one_off.claims)
        )

    def _enter(self, checkpoint: Checkpoint, ranking: Ranking, is_leaf: bool) -> None:
        if ranking is self._leaves and self._is_one_off(checkpoint):
            self._insert(checkpoint, self._one_offs, checkpoint.claims[0].born)
        else:
            super()._enter(checkpoint, ranking, is_leaf)

    def _is_one_off(self, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.claims) and checkpoint.claims[0].cohort is self._log.untaught

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        claims = checkpoint.claims
        if is_leaf and checkpoint.children:
            claims = sum([each.claims for each in _with_host_subtree(checkpoint)], ())
        return self._log.rate(*claims) * self._density(checkpoint, is_leaf)

    def _kv_score(self, leaf: Checkpoint, score: float) -> float:
        return score * leaf.weight / self._density(leaf, is_leaf=True)

    def _claims_of_guess(self, guess: Request) -> tuple[Claim, ...]:
        return (self._log.claim(guess, guess.prompt_length, Place.MESSAGE, is_guess=True),)

    def _added(self, checkpoint: Checkpoint, request: Request, place: Place) -> None:
        """Give `checkpoint` its own claim, and those below it that the request has passed.

        A prefix that was evicted and is computed again thus keeps its record of reuse. The chunks
        of a guess hand its one claim on.
        """
        if request.guess is None:
            claims = [self._log.claim(request, checkpoint.depth, place)]
        else:
            claims = [*self._claims_of_guess(request.guess)]
        for claim in self._log.passed(request, checkpoint.depth):
            if claim.holder is None or self.checkpoints[claim.holder].depth < checkpoint.depth:
                claims.append(claim)
        for claim in claims:
            if claim.holder is not None:
                holder = self.checkpoints[claim.holder]
                holder.claims = tuple([each for each in holder.claims if each is not claim])
                self._rank(holder)
        self._hold(checkpoint, tuple(claims))

    def _removed(self, checkpoint: Checkpoint) -> None:
        for claim in checkpoint.claims:
            claim.holder = None
        if checkpoint.parent:
            self._hold(checkpoint.parent, checkpoint.claims)

    def _hold(self, checkpoint: Checkpoint, claims: tuple[Claim, ...]) -> None:
        for claim in claims:
            claim.holder = checkpoint.key
        checkpoint.claims += claims
        if len(checkpoint.claims) > _MAX_CLAIMS:
            own, *others = checkpoint.claims
            others.sort(key=self._log.rate, reverse=True)
            for claim in others[_MAX_CLAIMS - 1 :]:
                claim.holder = None
            checkpoint.claims = (own, *others[: _MAX_CLAIMS - 1])

    def _claim_changed(self, holder: int) -> None:
        checkpoint = self.checkpoints[holder]
        is_queued = checkpoint.rank is not None and checkpoint.rank[0] is self._one_offs
        if not (is_queued and self._is_one_off(checkpoint)):
            self._rank(checkpoint)


def _with_host_subtree(leaf: Checkpoint) -> list[Checkpoint]:
    """A leaf on the device, and the nearest and newest of the checkpoints that need its KV."""
    found = [leaf]
    for each in found:
        found += islice(reversed(each.children.values()), _MAX_ON_HOST + 1 - len(found))
    return found
