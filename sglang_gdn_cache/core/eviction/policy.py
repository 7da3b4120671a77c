"""The checkpoints as a tree of their own, ranked by a score that subclasses define."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from sglang_gdn_cache.core.eviction.reuse import Claim
from sglang_gdn_cache.core.history import History
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.prefix import WINDOW
from sglang_gdn_cache.core.request import Request


@dataclass(eq=False, slots=True)
class Checkpoint:
    key: int
    depth: int
    parent: "Checkpoint | None" = None
    """The nearest checkpoint above: where a request restores if this one is gone."""
    gain: int = 0
    """The prefill that a hit here saves, beside one at the parent."""
    children: "dict[int, Checkpoint]" = field(default_factory=dict)
    namespace: int = 0
    opening: bytes = b""
    """Its path's first tokens past the parent, up to WINDOW. Empty if they are no longer known."""
    openings: list[tuple[int, bytes, int]] = field(default_factory=list)
    """The namespace, opening and key of each child, in order."""
    weight: float = 1.0
    """The factor by which hints raise the worth of a hit here."""
    kept: bool = False
    """Whether this checkpoint stays for as long as one below it does."""
    stamp: float = 0.0
    claims: tuple[Claim, ...] = ()
    rank: "tuple[Ranking, _Entry] | None" = None
    """The ranking that holds this checkpoint, and its entry there."""
    kv_rank: "tuple[Ranking, _Entry] | None" = None
    """The same for a leaf's place by the worth of its KV alone."""
    is_aside: bool = False
    """Whether this checkpoint is left out of the rankings, since it cannot leave for now."""
    owner: object = None
    """The `Request.context` that saved this checkpoint."""
    on_host: bool = False
    """Whether the state is on the host alone."""
    subtree_on_host: bool = False
    """Whether this checkpoint and all below it are on the host alone."""
    subtrees_on_host: int = 0
    """How many of the children have `subtree_on_host`."""


_Entry = tuple[float, int, Checkpoint]
"""A score, a ticket that breaks ties, and their owner."""
Ranking = list[_Entry]
"""A sorted list. A heap would gather stale entries, and stall a step to sweep them out."""
_MOST_UNRANKED = 64
_OPENING_BYTES = 8 * WINDOW
_PAST_ANY_OPENING = b"\xff" * (_OPENING_BYTES + 1)


class Policy:
    """A leaf is charged its state and the KV back to its parent, since they leave together.

    An inner checkpoint is charged its state alone. One with several children is a shared
    prefix, and is no victim while they stay. The device and the host each rank
    their own, and the device does not count children whose subtrees are on the host.

    With separate pools or a host, a lack of KV is met by a second ranking that does not charge the
    state. By the first, a conversation's newest checkpoint looks cheap, since it adds little
    to the one before. Every conversation would lose its last turn, and free next to no KV.
    """

    def __init__(self, state_tokens: float, history: History) -> None:
        """`state_tokens` is the KV that costs as much as one state.

        `history` is for a policy that learns from earlier prompts.
        """
        self.checkpoints: dict[int, Checkpoint] = {}
        self.protects: Callable[[object], bool] = lambda owner: False
        self.rations: Callable[[], bool] = lambda: False
        """Whether requests are held back, so that an unprotected owner's room is promised."""
        self._state_tokens = state_tokens
        self.host_state_tokens = state_tokens
        """The KV that costs as much as a state on the host, whose pools have sizes of their own."""
        self.ranks_kv_apart = False
        """Whether the device has the second ranking, as the host always does."""
        self._root = Checkpoint(-1, 0)
        self._tickets = 0
        self._leaves: Ranking = []
        self._inner: Ranking = []
        self._host_leaves: Ranking = []
        self._host_inner: Ranking = []
        self._kv: Ranking = []
        self._host_kv: Ranking = []
        self._unranked: dict[Checkpoint, None] = {}
        """The checkpoints whose score has changed since the rankings were last read."""

    def admit(self, request: Request, hit: int) -> None:
        """Record that a request starts from node `hit`, which need not be a checkpoint."""
        if (checkpoint := self.checkpoints.get(hit)) is not None:
            checkpoint.stamp = self._now()
            self._rank(checkpoint)

    @property
    def in_drought(self) -> bool:
        """Whether prompts have stopped coming back, so that a request needs only one save."""
        return False

    def answered(self) -> None:
        """Record that a request has been answered."""

    def propose(self, request: Request, depth: int, place: Place, parent: int | None) -> float:
        """Note a wanted save, granted or not, and return the score that it would have."""
        return self._score(self._candidate(-1, depth, parent), place is Place.REPLY)

    def worth(self, guess: Request, gain: int, leaves_only: bool) -> float:
        """The score that `cheapest` would give the checkpoint of a guess, which spares `gain`."""
        leaf = Checkpoint(-1, guess.prompt_length, gain=gain, stamp=self._now())
        leaf.claims = self._claims_of_guess(guess)
        score = self._score(leaf, is_leaf=True)
        return self._kv_score(leaf, score) if leaves_only and self.ranks_kv_apart else score

    def add(
        self,
        key: int,
        request: Request,
        depth: int,
        place: Place,
        parent: int | None,
        below: Iterable[int] = (),
    ) -> None:
        """Add a checkpoint. `below` are the children of `parent` that it now stands above."""
        checkpoint = self.checkpoints[key] = self._candidate(key, depth, parent)
        checkpoint.owner, checkpoint.namespace = (request.guess or request).context, request.seed
        above = self._above(checkpoint)
        for child in [above.children[child_key] for child_key in below]:
            self._move(child, checkpoint, b"")
        is_known = min(above.depth + WINDOW, depth) <= len(request.tokens)
        self._link(checkpoint, _opening(request, above.depth, depth) if is_known else b"")
        self._added(checkpoint, request, place)
        self._rank(checkpoint)
        self._rank(above)
        if len(self._unranked) > _MOST_UNRANKED:  # Or the first eviction would rank them all.
            self._rank_all()

    def remove(self, key: int) -> None:
        checkpoint = self.checkpoints.pop(key)
        _unrank(checkpoint)
        self._unranked.pop(checkpoint, None)
        above = self._above(checkpoint)
        self._unlink(checkpoint)
        for child in list(checkpoint.children.values()):
            self._move(child, checkpoint.parent, _joined(checkpoint.opening, child.opening))
        if not above.children and self.protects(checkpoint.owner):
            above.owner = checkpoint.owner
        self._removed(checkpoint)
        self._rank(above)

    def move(self, key: int, on_host: bool) -> None:
        checkpoint = self.checkpoints[key]
        checkpoint.on_host = on_host
        self._settle(checkpoint)
        self._rank(checkpoint)

    def set_priority(self, checkpoint: Checkpoint, weight: float, kept: bool) -> None:
        if (weight, kept) != (checkpoint.weight, checkpoint.kept):
            checkpoint.weight, checkpoint.kept = weight, kept
            self._rank(checkpoint)

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Leave `checkpoint` out of the rankings, until it changes or is `reconsider`ed."""
        checkpoint.is_aside = True
        self._unranked[checkpoint] = None

    def reconsider(self, key: int | None) -> None:
        if key in self.checkpoints and (checkpoint := self.checkpoints[key]).is_aside:
            self._rank(checkpoint)

    def clear(self) -> None:
        """Forget every checkpoint, but keep what has been learned."""
        for index in (self.checkpoints, self._root.children, self._root.openings, self._unranked):
            index.clear()
        self._leaves, self._inner, self._host_leaves, self._host_inner = [], [], [], []
        self._kv, self._host_kv = [], []

    def maybe_below(self, request: Request, depth: int, parent: int | None) -> list[int]:
        """The children of `parent` whose paths may pass through `request`'s first `depth` tokens.

        A parent can have thousands. Few of them open alike, since a fork gets a checkpoint.
        """
        above = self._root if parent is None else self.checkpoints[parent]
        openings, namespace = above.openings, request.seed
        opening = _opening(request, above.depth, depth)
        found = []
        # Those whose opening is unknown, and then those that start with this one.
        for least, past in (b"", b"\0"), (opening or b"\0", opening + _PAST_ANY_OPENING):
            start = bisect_left(openings, (namespace, least))
            found += openings[start : bisect_left(openings, (namespace, past), start)]
        return [key for _, _, key in found if above.children[key].depth > depth]

    def cheapest(
        self, may_leave: Callable[[Checkpoint], bool], leaves_only: bool = False
    ) -> tuple[float, Checkpoint] | None:
        """The lowest score among the checkpoints that may leave. Ties go to the oldest.

        With `leaves_only`, it is KV that is lacking.
        """
        if leaves_only:
            return self._cheapest(self._kv if self.ranks_kv_apart else self._leaves, [], may_leave)
        if not self.ranks_kv_apart and (promised := self._promised(self._leaves, may_leave)):
            return 0.0, promised[2]  # Its KV frees slots too.
        return self._cheapest(self._leaves, self._inner, may_leave)

    def cheapest_on_host(
        self, may_leave: Callable[[Checkpoint], bool], leaves_only: bool = False
    ) -> tuple[float, Checkpoint] | None:
        if leaves_only:
            return self._cheapest(self._host_kv, [], may_leave)
        return self._cheapest(self._host_leaves, self._host_inner, may_leave)

    def prefers(self, one: Checkpoint, other: Checkpoint) -> bool:
        """Whether `one` would outlast `other`, if both were on the host."""

        def standing(checkpoint: Checkpoint) -> tuple[bool, bool, float]:
            is_leaf = not checkpoint.children
            is_shared = len(checkpoint.children) > (0 if checkpoint.kept else 1)
            protected = is_leaf and self.protects(checkpoint.owner)
            return is_shared, protected, self._score(replace(checkpoint, on_host=True), is_leaf)

        return standing(one) > standing(other)

    def chance(self, checkpoint: Checkpoint) -> float:
        """The probability that a request will still restore `checkpoint`."""
        return 1.0

    def evicting(self, score: float) -> None:
        """Record that the checkpoint which `cheapest` named, at `score`, is about to leave."""

    def tend(self) -> None:
        """Do the work that was put off, now that no first token waits for it."""
        if self._unranked:
            self._rank_all()

    def _cheapest(
        self, leaves: Ranking, inner: Ranking, may_leave: Callable[[Checkpoint], bool]
    ) -> tuple[float, Checkpoint] | None:
        self._rank_all()
        # Inner checkpoints compete with a promised leaf. Or a lack of slots would strip its
        # conversation from the newest checkpoint up, while others keep their superseded ones.
        best = self._promised(leaves, may_leave)
        for ranking in (inner,) if best else (leaves, inner):
            for entry in ranking:
                if best is not None and best < entry:
                    break
                if may_leave(entry[2]):
                    best = entry
                    break
        return None if best is None else (best[0], best[2])

    def _promised(self, leaves: Ranking, may_leave: Callable[[Checkpoint], bool]) -> _Entry | None:
        """The cheapest of `leaves` whose room is promised to a request that is held back."""
        if not self.rations():
            return None
        self._rank_all()
        free = (entry for entry in leaves if not self.protects(entry[2].owner))
        return next((entry for entry in free if may_leave(entry[2])), None)

    def _now(self) -> float:
        return 0.0

    def _score(self, checkpoint: Checkpoint, is_leaf: bool) -> float:
        raise NotImplementedError

    def _kv_score(self, leaf: Checkpoint, score: float) -> float:
        """The score of a leaf that is charged only its KV, and has `score` with its state."""
        return score

    def _claims_of_guess(self, guess: Request) -> tuple[Claim, ...]:
        return ()

    def _added(self, checkpoint: Checkpoint, request: Request, place: Place) -> None:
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
        return Checkpoint(key, depth, above, depth - (above or self._root).depth, stamp=self._now())

    def _above(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.parent or self._root

    def _link(self, checkpoint: Checkpoint, opening: bytes) -> None:
        above = self._above(checkpoint)
        checkpoint.opening = opening
        above.children[checkpoint.key] = checkpoint
        above.subtrees_on_host += checkpoint.subtree_on_host
        insort(above.openings, (checkpoint.namespace, opening, checkpoint.key))

    def _unlink(self, checkpoint: Checkpoint) -> None:
        above = self._above(checkpoint)
        listed = checkpoint.namespace, checkpoint.opening, checkpoint.key
        del above.children[checkpoint.key], above.openings[bisect_left(above.openings, listed)]
        above.subtrees_on_host -= checkpoint.subtree_on_host

    def _move(self, child: Checkpoint, parent: Checkpoint | None, opening: bytes) -> None:
        self._unlink(child)
        child.parent, child.gain = parent, child.depth - (parent or self._root).depth
        self._link(child, opening)
        self._rank(child)

    def _rank(self, checkpoint: Checkpoint) -> None:
        if checkpoint.on_host:
            self._settle(checkpoint)
        if checkpoint is not self._root:
            checkpoint.is_aside = False
            if checkpoint in self._unranked:
                del self._unranked[checkpoint]  # Ties go by this order.
            self._unranked[checkpoint] = None

    def _rank_all(self) -> None:
        for checkpoint in self._unranked:
            if checkpoint.rank is not None:
                _unrank(checkpoint)
            branches = len(checkpoint.children)
            if checkpoint.on_host:
                ranking = self._host_inner if branches else self._host_leaves
            else:
                branches -= checkpoint.subtrees_on_host
                ranking = self._inner if branches else self._leaves
            if not checkpoint.is_aside and branches <= (0 if checkpoint.kept else 1):
                self._enter(checkpoint, ranking, not branches)
        self._unranked = {}

    def _enter(self, checkpoint: Checkpoint, ranking: Ranking, is_leaf: bool) -> None:
        score = self._score(checkpoint, is_leaf)
        self._insert(checkpoint, ranking, score)
        if is_leaf and (checkpoint.on_host or self.ranks_kv_apart):
            by_kv = self._host_kv if checkpoint.on_host else self._kv
            entry = self._kv_score(checkpoint, score), self._tickets, checkpoint
            checkpoint.kv_rank = by_kv, entry
            insort(by_kv, entry)

    def _insert(self, checkpoint: Checkpoint, ranking: Ranking, score: float) -> None:
        self._tickets += 1
        checkpoint.rank = ranking, (entry := (score, self._tickets, checkpoint))
        insort(ranking, entry)

    def _settle(self, checkpoint: Checkpoint) -> None:
        """Update `subtree_on_host`, up to the checkpoint on the device whose KV this one needs."""
        above = None
        while checkpoint is not self._root:
            was_on_host = checkpoint.subtree_on_host
            checkpoint.subtree_on_host = (
                checkpoint.on_host and len(checkpoint.children) == checkpoint.subtrees_on_host
            )
            if not (was_on_host or checkpoint.subtree_on_host):
                break
            above = checkpoint.parent or self._root
            above.subtrees_on_host += checkpoint.subtree_on_host - was_on_host
            checkpoint = above
        if above is not None and not above.on_host:
            self._rank(above)


def _opening(request: Request, start: int, depth: int) -> bytes:
    return request.tokens[start : min(start + WINDOW, depth)].tobytes()


def _joined(upper: bytes, lower: bytes) -> bytes:
    """The opening of a checkpoint once its parent, which opened with `upper`, is gone."""
    if len(upper) == _OPENING_BYTES:
        return upper
    return (upper + lower)[:_OPENING_BYTES] if upper and lower else b""


def _unrank(checkpoint: Checkpoint) -> None:
    for rank in checkpoint.rank, checkpoint.kv_rank:
        if rank is not None:
            ranking, entry = rank
            del ranking[bisect_left(ranking, entry)]
    checkpoint.rank = checkpoint.kv_rank = None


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
