"""Eviction with a host tier: what moves down from the device, and what leaves the host.

The tiers hold different checkpoints as far as they can. One that was loaded keeps its copy on the
host, which spares the next write, until the room is needed.
"""

from collections.abc import Callable, Container
from functools import partial

from sglang_gdn_cache.core.eviction import Checkpoint, Policy
from sglang_gdn_cache.core.eviction.victims import Victims
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.ports import Allocator, Host, Tree
from sglang_gdn_cache.core.request import Request
from sglang_gdn_cache.core.slots import Node

_TRANSFERS_PER_PREFILL = 64
"""How often a token's KV can cross the host link in the time that computing it takes.

For contexts of 100,000 tokens, the replay's assumed costs give about 40, and its estimates for four
B200s about 150. Neither is measured.
"""

Victim = tuple[float, Checkpoint]
"""A checkpoint with its score."""


class TieredVictims(Victims):
    def __init__(
        self, tree: Tree, allocator: Allocator, policy: Policy, page: int, host: Host
    ) -> None:
        super().__init__(tree, allocator, policy, page)
        self._host = host
        self._host_is_full = self._discards = False
        self._moving = 0.0
        """The score of the device's latest victim."""

    def added(self, request: Request, node: Node, depth: int, place: Place) -> None:
        super().added(request, node, depth, place)
        host, checkpoint = self._host, self.policy.checkpoints[node]
        if not host.stores or host.has_state(node):
            return
        if self._repays(checkpoint, host.state_tokens + host.uncopied(node, checkpoint.gain)):
            host.store(node)

    def free_host(self, tokens: int, slots: int) -> None:
        """Evict from the host until it has this much room, or nothing more can leave."""
        self._make_room(tokens, slots)

    def discard_all(self) -> None:
        """Drop from both tiers all that no request or transfer holds, and move nothing down."""
        host = self._host
        self._make_room(host.tokens, 0)
        self._discards = True
        super().discard_all()
        self._make_room(host.tokens, 0)  # Nodes on the device were keeping these.
        self._host_is_full = self._discards = False

    def unlocked(self, node: Node) -> None:
        if self._tree.lacks_state(node):
            self.stateless[node] = None

    def _prune(self, node: Node, above: Checkpoint | None) -> None:
        if self._is_stateless_leaf(node):
            self._clear(node)

    def _is_stateless_leaf(self, node: Node) -> bool:
        return self._host.is_device_leaf(node) and self._tree.lacks_state(node)

    def _cheapest(self, lacks_slot: bool, but: Container[Node] = ()) -> Victim | None:
        """The device's next victim, other than the nodes in `but`."""
        for rule in (
            (self._may_leave, self._may_drop_state) if lacks_slot else (self._may_evict_leaf,)
        ):
            may_leave = partial(_is_allowed, rule, but) if but else rule
            if (found := self.policy.cheapest(may_leave, leaves_only=not lacks_slot)) is not None:
                return found[0], self._priorities.in_place_of(found[1], may_leave)
        return None

    def _evict_cheapest(self, lacks_slot: bool) -> bool:
        if (victim := self._cheapest(lacks_slot)) is not None:
            self._evict(victim)
        return victim is not None

    def _evict(self, victim: Victim) -> None:
        self._moving, checkpoint = victim
        self.policy.evicting(self._moving)
        host, node = self._host, checkpoint.key
        if not self._earns_room(checkpoint):
            host.drop_device_state(node)
        elif not host.is_device_leaf(node):
            host.move_state_down(node)
        if host.is_device_leaf(node):
            self._clear(node)
        if not checkpoint.on_host and node in self.policy.checkpoints:
            host.drop_device_state(node)  # Transfers hold the room that it was promised.

    def _drop_state(self, checkpoint: Checkpoint) -> None:
        self._host.drop_device_state(checkpoint.key)

    def _earns_room(self, checkpoint: Checkpoint) -> bool:
        """Make room on the host for a checkpoint, unless it is worth less than that costs."""
        if self._host.has_state(checkpoint.key):
            return True
        tokens = self._worth_moving(checkpoint)
        return tokens is not None and self._make_room(tokens, 1, checkpoint.key, checkpoint)

    def _worth_moving(self, checkpoint: Checkpoint) -> int | None:
        """The KV that would move down with a state, or None if that does not repay the transfer."""
        host = self._host
        # KV that a deeper checkpoint needs will follow anyway.
        tokens = 0 if checkpoint.children else host.uncopied(checkpoint.key, checkpoint.gain)
        fits = not self._discards and tokens <= host.tokens
        return tokens if fits and self._repays(checkpoint, host.state_tokens + tokens) else None

    def _clear(self, node: Node) -> None:
        """Take a leaf off the device: down, if a checkpoint needs it, or else away."""
        host, parent = self._host, self._tree.parent(node)
        tokens = host.uncopied(node)
        host.drop_bare_leaves(tokens)
        while host.is_needed(node) and host.free_tokens < tokens:
            if not self._free_some(tokens, 0, node):
                return
        if host.is_needed(node):
            host.move_down(node)
        else:
            host.drop_leaf(node)
        self.leaf_left(node, parent)

    def _make_room(
        self, tokens: int, slots: int, node: Node | None = None, rival: Checkpoint | None = None
    ) -> bool:
        host = self._host
        host.drop_bare_leaves(tokens)
        while host.free_tokens < tokens or host.free_slots < slots:
            if not self._free_some(tokens, slots, node, rival):
                return False
        return True

    def _free_some(
        self, tokens: int, slots: int, node: Node | None, rival: Checkpoint | None = None
    ) -> bool:
        """Drop copies from the host, but none on the path to `node`, or one of its checkpoints.

        No checkpoint leaves for a `rival` that is worth less than it is.
        """
        host, policy = self._host, self.policy
        self._host_is_full, lacks_kv = True, host.free_tokens < tokens
        may_leave = self._may_drop_leaf if lacks_kv else self._may_leave_host
        victim = policy.cheapest_on_host(may_leave, leaves_only=lacks_kv)
        if victim is not None and rival is not None and policy.prefers(victim[1], rival):
            victim = None
        # With storage, each save would copy its whole path again.
        copies_first = victim is None or not (host.stores or self._is_spent(*victim))
        if copies_first and (
            host.drop_kv_copies(tokens, node) if lacks_kv else host.drop_a_state_copy()
        ):
            return True
        if victim is None:
            return False
        policy.evicting(victim[0])
        host.drop_from_host(self._priorities.in_place_of(victim[1], may_leave).key)
        return True

    def _repays(self, checkpoint: Checkpoint, tokens: float) -> bool:
        """Whether the prefill that `checkpoint` is likely to spare outlasts moving `tokens`."""
        spared = self.policy.chance(checkpoint) * checkpoint.gain
        return len(checkpoint.children) > 1 or spared * _TRANSFERS_PER_PREFILL >= tokens

    def _is_spent(self, score: float, checkpoint: Checkpoint) -> bool:
        """Whether losing `checkpoint` costs less than losing a copy that must be written again."""
        size = self._host.state_tokens + (0 if checkpoint.children else checkpoint.gain)
        return not self.policy.protects(checkpoint.owner) and (
            score * _TRANSFERS_PER_PREFILL < self._moving or not self._repays(checkpoint, size)
        )

    def _outranks_a_victim(self, score: float) -> bool:
        if not self._host_is_full or super()._outranks_a_victim(score):
            return True
        victim = self.policy.cheapest_on_host(self._may_drop_leaf)
        return victim is None or score >= victim[0]

    def _may_leave(self, checkpoint: Checkpoint) -> bool:
        is_inner = len(checkpoint.children) > checkpoint.subtrees_on_host
        return self._may_drop_state(checkpoint) and (
            is_inner or not self._tree.is_locked(checkpoint.key)
        )

    def _may_evict_leaf(self, checkpoint: Checkpoint) -> bool:
        return not checkpoint.on_host and self._host.is_device_leaf(checkpoint.key)

    def _may_drop_state(self, checkpoint: Checkpoint) -> bool:
        return not (checkpoint.on_host or self._tree.state_is_locked(checkpoint.key))

    def _may_leave_host(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.on_host and not self._host.is_held(checkpoint.key)

    def _may_drop_leaf(self, checkpoint: Checkpoint) -> bool:
        return not checkpoint.children and self._may_leave_host(checkpoint)


def _is_allowed(
    rule: Callable[[Checkpoint], bool], but: Container[Node], checkpoint: Checkpoint
) -> bool:
    return checkpoint.key not in but and rule(checkpoint)
