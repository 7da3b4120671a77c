"""Lets a policy from `eviction/` choose the victims in the tree.

The tree can evict any unlocked leaf by name, and the state of any inner node with one child.
"""

from collections.abc import Callable

from sglang_gdn_cache.core.eviction import Checkpoint, Policy
from sglang_gdn_cache.core.favours import Favours
from sglang_gdn_cache.core.placement import Place
from sglang_gdn_cache.core.ports import Allocator, Tree
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node

Lacks = Callable[[], tuple[bool, bool]]
"""Whether an eviction still lacks KV, and whether it lacks a slot."""


class Victims:
    def __init__(self, tree: Tree, allocator: Allocator, policy: Policy, page: int = 1) -> None:
        self._tree, self._allocator = tree, allocator
        self.policy = policy
        self._favours = Favours(policy, page)
        self.stateless: dict[Node, None] = {}
        """Nodes that may be leaves with no state, whose KV serves no hit."""
        self._stateless_below: dict[Node, Node] = {}

    def admitted(self, request: Request) -> None:
        self.policy.admit(request.visit, self._tree.node_of(request))
        self._favours.admitted(request, self._tree.node_of(request))

    def worth_saving(self, request: Request, depth: int, place: Place) -> bool:
        """False if the save is worth less than the checkpoint that it would evict."""
        if depth > len(request.tokens):
            return True
        parent = self._checkpoint_at_or_above(self._tree.node_of(request))
        score = self.policy.offer(request.visit, depth, place, parent)
        if place in (Place.HINT, Place.REPLY) or self._allocator.has_room():
            return True
        if self.stateless and self._allocator.shares_memory:
            return True
        if self._favours.is_crowded(request):
            return True
        return self._outranks_a_victim(score)

    def added(self, request: Request, node: Node, depth: int, place: Place) -> None:
        parent, visit = self._checkpoint_at_or_above(self._tree.parent(node)), request.visit
        others = self.policy.maybe_below(visit, depth, parent) if self._children(node) else []
        below = [other for other in others if self._is_below(other, node, parent)]
        self.policy.add(node, visit, depth, place, parent, below)
        self._favours.added(request, node)

    def removed(self, node: Node) -> None:
        if node in self.policy.checkpoints:
            self.policy.remove(node)
            self._favours.removed(node)
            self._stateless_below.pop(node, None)

    def unlocked(self, node: Node) -> None:
        self._note_if_stateless(node)

    def leaf_left(self, node: Node, parent: Node | None) -> None:
        self.stateless.pop(node, None)
        if parent is not None:
            self._note_if_stateless(parent)

    def evict(self, lacks: Lacks) -> bool:
        """Evict until nothing is lacking. False if the policy has no victim left before that."""
        while True:
            lacks_kv, lacks_slot = lacks()
            if not lacks_kv and not lacks_slot:
                return True
            if lacks_kv and self.stateless:
                self.prune(next(iter(self.stateless)))
            elif not self._evict_cheapest(lacks_slot):
                return False

    def prune(self, node: Node) -> None:
        """Evict `node` and the nodes above it, as far as no checkpoint or request needs them."""
        tree = self._tree
        for gone, (above, children) in enumerate(reversed(tree.path(node))):
            self.stateless.pop(above, None)
            if children > min(gone, 1) or tree.is_locked(above) or not tree.lacks_state(above):
                return
            tree.evict_leaf(above)

    def _evict_cheapest(self, lacks_slot: bool) -> bool:
        may_leave = self._may_leave if lacks_slot else self._may_evict_leaf
        victim = self.policy.cheapest(may_leave, leaves_only=not lacks_slot)
        if victim is None:
            return False
        score, named = victim
        if (checkpoint := self._favours.in_place_of(named, may_leave)) is named:
            self.policy.evicting(score)
        if self._may_evict_leaf(checkpoint):
            parent = self._tree.parent(checkpoint.key)
            self._tree.evict_leaf(checkpoint.key)
            self.leaf_left(checkpoint.key, parent)
        else:
            self._drop_state(checkpoint)
        return True

    def _outranks_a_victim(self, score: float) -> bool:
        victim = self.policy.cheapest(self._may_leave)
        return victim is None or score >= victim[0]

    def _may_leave(self, checkpoint: Checkpoint) -> bool:
        return self._may_evict_leaf(checkpoint) or self._may_drop_state(checkpoint)

    def _may_evict_leaf(self, checkpoint: Checkpoint) -> bool:
        node = checkpoint.key
        return not (checkpoint.children or self._tree.is_locked(node) or self._children(node))

    def _may_drop_state(self, checkpoint: Checkpoint) -> bool:
        return (
            not self._tree.state_is_locked(checkpoint.key)
            and self._node_below(checkpoint) is not None
            and self._children(checkpoint.key) == 1
        )

    def _drop_state(self, checkpoint: Checkpoint) -> None:
        ancestors = []
        above = checkpoint.parent
        while above is not None:
            ancestors.append(above.key)
            above = above.parent
        tail, below = self._node_below(checkpoint), self._stateless_below.get(checkpoint.key)
        assert tail is not None
        self._tree.drop_states_above(tail, keep=ancestors)
        if checkpoint.key in self.policy.checkpoints:
            raise RuntimeError("The tree kept a state that it was asked to drop")
        if below is not None and below in self.stateless and checkpoint.parent is not None:
            self._stateless_below[checkpoint.parent.key] = below

    def _node_below(self, checkpoint: Checkpoint) -> Node | None:
        """A descendant with no checkpoint in between."""
        if checkpoint.children:
            return next(iter(checkpoint.children))
        node = self._stateless_below.get(checkpoint.key)
        return node if node in self.stateless else None

    def _note_if_stateless(self, node: Node) -> None:
        if self._tree.lacks_state(node):
            self.stateless[node] = None
            if (above := self._checkpoint_at_or_above(node)) is not None:
                self._stateless_below[above] = node

    def _checkpoint_at_or_above(self, node: Node | None) -> Node | None:
        while node is not None and node not in self.policy.checkpoints:
            node = self._tree.parent(node)
        return node

    def _is_below(self, node: Node | None, upper: Node, limit: Node | None) -> bool:
        while node is not None and node not in (upper, limit):
            node = self._tree.parent(node)
        return node == upper

    def _children(self, node: Node) -> int:
        return self._tree.children(node)
