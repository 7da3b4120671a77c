"""Lets a policy from `eviction/` choose the victims in the tree.

The tree can evict any unlocked leaf by name, and the state of any inner node with one child.
"""

from collections import OrderedDict
from collections.abc import Callable

from sglang_gdn_cache.core.eviction import Checkpoint, Policy
from sglang_gdn_cache.core.eviction.priorities import HintPriorities
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.ports import Allocator, Tree
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node

Lacks = Callable[[], tuple[bool, bool]]
"""Whether an eviction still lacks KV, and whether it lacks a slot."""

_PRUNED_AHEAD = 4
"""The leaves with no state that each eviction takes from a memory that states share."""
_PRICE_DECAY = 0.98
_GUESSES = (Place.SYSTEM, Place.MESSAGE, Place.PART, Place.RUNG, Place.CHUNK)
_IN_REPLY = (Place.DECODE, Place.REPLY)


class Victims:
    def __init__(self, tree: Tree, allocator: Allocator, policy: Policy, page: int = 1) -> None:
        self._tree, self._allocator = tree, allocator
        self.policy = policy
        self._priorities = HintPriorities(policy, page)
        self.stateless: OrderedDict[Node, Checkpoint | None] = OrderedDict()
        """The nodes that may be leaves with no state, whose KV serves no hit.

        Each comes with the checkpoint that was nearest above it when it was noted.
        """
        self._stateless_below: dict[Node, Node] = {}
        self._has_filled = False
        """Whether a checkpoint has had to leave. Until then, no save is at another's expense."""
        self._price = 0.0
        """The highest score that has lately had to leave for lack of a slot."""

    def admitted(self, request: Request) -> None:
        hit = self._tree.node_of(request)
        self.policy.admit(request, hit)
        self._priorities.admitted(request, hit)

    def is_extra(self, request: Request, place: Place) -> bool:
        """Whether to skip a save because no prompts come back, and each request gets only one."""
        return (self._has_filled and self.policy.in_drought) and (
            place in _GUESSES or (place in _IN_REPLY and request.saved > request.restored)
        )

    def propose(self, request: Request, depth: int, place: Place) -> float | None:
        """Tell the policy that a save is wanted, and return the score that it would have.

        None if the host does not know the tokens down to `depth` yet.
        """
        if depth > len(request.tokens):
            return None
        parent = self._checkpoint_at_or_above(self._tree.node_of(request))
        return self.policy.propose(request, depth, place, parent)

    def is_worth_a_slot(self, request: Request, place: Place, score: float) -> bool:
        """False if a save with this score is worth less than the checkpoint that it would evict."""
        if place is Place.DECODE and self._is_too_cheap_to_stand_by(score):
            return False
        if place in (Place.HINT, Place.REPLY) or self._allocator.has_room():
            return True
        if place is Place.PROMPT and self.policy.in_drought:
            return True
        if self._priorities.is_crowded(request):
            return True
        return self._outranks_a_victim(score)

    def added(self, request: Request, node: Node, depth: int, place: Place) -> None:
        parent = self._checkpoint_at_or_above(self._tree.parent(node))
        below = []
        if self._tree.children(node):
            others = self.policy.maybe_below(request, depth, parent)
            below = [other for other in others if self._is_below(other, node, parent)]
        self.policy.add(node, request, depth, place, parent, below)
        self._priorities.added(request, node)

    def removed(self, node: Node) -> None:
        if node in self.policy.checkpoints:
            self._has_filled = True
            self.policy.remove(node)
            self._priorities.removed(node)
            self._stateless_below.pop(node, None)

    def unlocked(self, node: Node) -> None:
        if node in self.policy.checkpoints:
            self.policy.reconsider(node)
        elif self._is_bare_leaf(node):
            self._note_stateless(node, self._checkpoint_above(node))

    def leaf_left(self, node: Node, parent: Node | None) -> None:
        """Record that a leaf has left the device by some other way than `_evict_leaf`."""
        self.stateless.pop(node, None)
        if parent is not None:
            self.unlocked(parent)

    def evict(self, lacks: Lacks) -> bool:
        """Evict until nothing is lacking. False if the policy has no victim left before that."""
        # A save cannot use the room of bare KV until that is compacted, so it goes ahead of need.
        for _ in range(_PRUNED_AHEAD if self._allocator.shares_memory else 0):
            if self.stateless:
                self._prune(*self.stateless.popitem(last=False))
        while True:
            lacks_kv, lacks_slot = lacks()
            if not lacks_kv and not lacks_slot:
                return True
            if lacks_kv and self.stateless:
                self._prune(*self.stateless.popitem(last=False))
            elif not self._evict_cheapest(lacks_slot):
                return False

    def evict_for(self, guess: Request, gain: int, lacks: Lacks) -> bool:
        """Evict as `evict` does, but nothing that is worth more than a guess that spares `gain`."""

        def lacks_within_means() -> tuple[bool, bool]:
            lacks_kv, lacks_slot = lacking = lacks()
            if not any(lacking) or (lacks_kv and self.stateless):
                return lacking
            may_leave = self._may_leave if lacks_slot else self._may_evict_leaf
            victim = self.policy.cheapest(may_leave, leaves_only=not lacks_slot)
            worth = self.policy.worth(guess, gain, leaves_only=not lacks_slot)
            return lacking if victim is not None and victim[0] <= worth else (False, False)

        self.evict(lacks_within_means)
        return not any(lacks())

    def deepest_of(self, request: Request) -> Checkpoint | None:
        """The deepest checkpoint on the path of a running request."""
        return self._checkpoint_above(self._tree.node_of(request))

    def outdate(self, deepest: Checkpoint | None, fork: int) -> None:
        """Let the branch that ends in `deepest` leave first, from depth `fork` on."""
        self._priorities.outdate(deepest, fork)

    def discard(self, inner: Checkpoint) -> None:
        """Drop the state of an inner checkpoint, unless a request has made use of it."""
        if len(inner.children) == 1 and self._may_drop_state(inner):
            self._drop_state(inner)

    def discard_all(self) -> None:
        """Evict all that no request holds."""
        self.evict(lambda: (True, True))
        self._price = 0.0

    def _prune(self, node: Node, above: Checkpoint | None) -> None:
        if not self._tree.is_locked(node) and self._is_bare_leaf(node):
            self._evict_leaf(node, above)

    def _evict_cheapest(self, lacks_slot: bool) -> bool:
        may_leave = self._may_leave if lacks_slot else self._may_evict_leaf
        victim = self.policy.cheapest(may_leave, leaves_only=not lacks_slot)
        if victim is None:
            return False
        score, named = victim
        if lacks_slot:
            self._price = score if score > self._price else self._price * _PRICE_DECAY
        if (checkpoint := self._priorities.in_place_of(named, may_leave)) is named:
            self.policy.evicting(score)
        if self._tree.children(checkpoint.key):
            self._drop_state(checkpoint)
        else:
            self._evict_leaf(checkpoint.key, checkpoint.parent)
        return True

    def _evict_leaf(self, node: Node, above: Checkpoint | None) -> None:
        """Evict a leaf. Knowing the checkpoint `above` spares a walk up a long chat's nodes."""
        self.stateless.pop(node, None)  # It may have been given a state since it was noted.
        parent = self._tree.evict_leaf(node)
        if parent in self.policy.checkpoints:
            self.policy.reconsider(parent)
        elif self._is_bare_leaf(parent):
            self._note_stateless(parent, above)

    def _is_too_cheap_to_stand_by(self, score: float) -> bool:
        """Whether a save in mid-reply would push out better ones, since it cannot be a victim.

        A full unified memory often has room for a moment, after a long context has left.
        """
        allocator = self._allocator
        return score < self._price / 2 and (allocator.shares_memory or not allocator.has_room())

    def _outranks_a_victim(self, score: float) -> bool:
        victim = self.policy.cheapest(self._may_leave)
        return victim is None or score >= victim[0]

    def _may_leave(self, checkpoint: Checkpoint) -> bool:
        if self._may_evict_leaf(checkpoint) or self._may_drop_state(checkpoint):
            return True
        self.policy.set_aside(checkpoint)  # Or each search for a victim would pass it again.
        return False

    def _may_evict_leaf(self, checkpoint: Checkpoint) -> bool:
        node, tree = checkpoint.key, self._tree
        return not (checkpoint.children or tree.is_locked(node) or tree.children(node))

    def _may_drop_state(self, checkpoint: Checkpoint) -> bool:
        return (
            self._tree.children(checkpoint.key) == 1
            and not self._tree.state_is_locked(checkpoint.key)
            and self._node_below(checkpoint) is not None
        )

    def _drop_state(self, checkpoint: Checkpoint) -> None:
        below, bare = self._node_below(checkpoint), self._stateless_below.get(checkpoint.key)
        assert below is not None
        self._tree.drop_state(checkpoint.key, below)
        if checkpoint.key in self.policy.checkpoints:
            raise RuntimeError("The tree kept a state that it was asked to drop")
        if bare is not None and bare in self.stateless:
            self._note_stateless(bare, checkpoint.parent)

    def _node_below(self, checkpoint: Checkpoint) -> Node | None:
        if checkpoint.children:
            return next(iter(checkpoint.children))
        node = self._stateless_below.get(checkpoint.key)
        return node if node in self.stateless else None

    def _is_bare_leaf(self, node: Node) -> bool:
        return not self._tree.children(node) and self._tree.lacks_state(node)

    def _note_stateless(self, node: Node, above: Checkpoint | None) -> None:
        while above is not None and self.policy.checkpoints.get(above.key) is not above:
            above = above.parent
        self.stateless[node] = above
        if above is not None:
            self._stateless_below[above.key] = node
            self.policy.reconsider(above.key)

    def _checkpoint_above(self, node: Node) -> Checkpoint | None:
        key = self._checkpoint_at_or_above(node)
        return None if key is None else self.policy.checkpoints[key]

    def _checkpoint_at_or_above(self, node: Node | None) -> Node | None:
        while node is not None and node not in self.policy.checkpoints:
            node = self._tree.parent(node)
        return node

    def _is_below(self, node: Node | None, upper: Node, limit: Node | None) -> bool:
        while node is not None and node not in (upper, limit):
            node = self._tree.parent(node)
        return node == upper
