"""Copies the device's next victims to the host before their room is needed.

A node's place on the device can be reused only when its copy is done. With unified memory or
storage, the scheduler itself waits for that. So there victims are *listed* early, in batches, and
copied beside the steps. They stay evictable until they leave, and a hit takes them off the list.
The list is only as long as recent evictions were large, since its copies take room on the host.
"""

from sglang_gdn_cache.core.eviction import Checkpoint, Policy
from sglang_gdn_cache.core.eviction.tiers import TieredVictims
from sglang_gdn_cache.core.ports import Allocator, Host, Tree
from sglang_gdn_cache.core.slots import Node

_MARGIN = 2
"""The list covers this many times the most that has lately left between two steps."""
_FADE = 0.99
_MOST_OF_THE_HOST = 1 / 8


class VictimsAhead(TieredVictims):
    def __init__(
        self, tree: Tree, allocator: Allocator, policy: Policy, page: int, host: Host
    ) -> None:
        super().__init__(tree, allocator, policy, page, host)
        self._states: dict[Node, None] = {}
        """The listed checkpoints. The host has each one's state, unless it is to be dropped."""
        self._kv: dict[Node, int] = {}
        """The nodes that are listed with their KV, each with its tokens. Children come first."""
        self._leaving: Node | None = None
        """The node that was last listed for the sake of its KV."""
        self._put_off: dict[Node, None] = {}
        """The leaves with no state that stay for now, since their KV is not yet on the host."""
        self._taken_tokens = self._taken_slots = 0
        self._peak_tokens = self._peak_slots = 0.0
        self._is_due = False
        host.spare(self._states, self._kv)

    def write_ahead(self) -> bool:
        """Fill the list up. False if no node has left or been unlocked since the last call."""
        if not (self._is_due and self._host.blocks):
            return False
        self._is_due = False
        self._fill()
        if self._taken_tokens or self._taken_slots:
            self._peak_tokens *= _FADE
            self._peak_slots *= _FADE
            self._taken_tokens = self._taken_slots = 0
        return True

    def unlocked(self, node: Node) -> None:
        super().unlocked(node)
        self._is_due = True

    def discard_all(self) -> None:
        self.stateless.update(self._put_off)
        for nodes in (self._states, self._kv, self._put_off):
            nodes.clear()
        self._host.finish_copies()
        super().discard_all()

    def _prune(self, node: Node, above: Checkpoint | None) -> None:
        may_wait = self._host.blocks and not self._discards and self._is_stateless_leaf(node)
        if may_wait and (self._host.is_held(node) or self._lacks_kv(node)):
            self._put_off[node] = None
        else:
            super()._prune(node, above)

    def _evict_cheapest(self, lacks_slot: bool) -> bool:
        """Take a listed victim in place of one whose copy would have to be waited for."""
        if self._discards or not (self._host.blocks or self._put_off):
            return super()._evict_cheapest(lacks_slot)
        self._is_due = True
        victim = self._cheapest(lacks_slot)
        if victim is None or self._would_wait(victim[1]):
            if (listed := self._listed(lacks_slot)) is not None:
                victim = self._moving, listed
            elif self._put_off:
                node = next(iter(self._put_off))
                del self._put_off[node]
                if self._is_stateless_leaf(node):
                    self._fill(first=node)
                    self._clear(node)
                return True
            elif victim is None:
                return False
            else:
                self._moving = victim[0]
                self._fill(first=victim[1].key)
        self._taken_slots += lacks_slot
        self._evict(victim)
        return True

    def _listed(self, lacks_slot: bool) -> Checkpoint | None:
        may_leave = self._may_leave if lacks_slot else self._may_evict_leaf
        for listed in map(self.policy.checkpoints.get, self._states):
            if listed is not None and may_leave(listed) and not self._would_wait(listed):
                return listed
        return None

    def _earns_room(self, checkpoint: Checkpoint) -> bool:
        if self._states.pop(checkpoint.key, True) is None:
            return self._host.has_state(checkpoint.key)
        return super()._earns_room(checkpoint)

    def _clear(self, node: Node) -> None:
        self._taken_tokens += self._host.tokens_in(node)
        super()._clear(node)
        self._kv.pop(node, None)

    def _would_wait(self, checkpoint: Checkpoint) -> bool:
        host, node = self._host, checkpoint.key
        if host.is_held(node):
            return True
        is_settled = node in self._states or host.has_state(node)
        if not is_settled and self._worth_moving(checkpoint) is not None:
            return True
        return host.is_device_leaf(node) and self._lacks_kv(node)

    def _lacks_kv(self, node: Node) -> bool:
        """Whether the host lacks KV of `node` that a state there needs."""
        return bool(self._host.uncopied(node)) and self._host.has_copy_at_or_below(node)

    def _fill(self, first: Node | None = None) -> None:
        """List and copy victims until the list is long enough. `first` is about to leave."""
        host = self._host
        self._forget_those_in_use()
        self._peak_tokens = max(self._peak_tokens, self._taken_tokens)
        self._peak_slots = max(self._peak_slots, self._taken_slots)
        tokens, most = _MARGIN * self._peak_tokens, _MOST_OF_THE_HOST * host.tokens
        slots = min(_MARGIN * self._peak_slots, _MOST_OF_THE_HOST * host.slots)
        if first is not None:
            self._list(first, with_kv=host.is_device_leaf(first))
        listed = sum(self._kv.values())
        while listed < tokens and (node := self._next_leaf()) is not None:
            if (listed := listed + host.tokens_in(node)) > most:
                break
            self._list(node, with_kv=True)
            self._leaving = node
        while len(self._states) < slots and (victim := self._cheapest(True, self._states)):
            self._moving, node = victim[0], victim[1].key
            is_leaf = host.is_device_leaf(node) and node not in self._kv
            if is_leaf and (listed := listed + host.tokens_in(node)) > most:
                break
            self._list(node, with_kv=is_leaf)

    def _forget_those_in_use(self) -> None:
        self.stateless.update(self._put_off)
        self._put_off.clear()
        for node in [node for node in self._kv if not self._host.is_evictable(node)]:
            del self._kv[node]
            self._states.pop(node, None)
        for node in list(self._states):
            checkpoint = self.policy.checkpoints.get(node)
            if checkpoint is None or checkpoint.on_host or not self._may_leave(checkpoint):
                del self._states[node]

    def _next_leaf(self) -> Node | None:
        """The next node whose KV would leave. A conversation goes on leaving once it has begun."""
        host, listed = self._host, self._kv
        last = self._leaving
        if (
            last is not None
            and last in listed
            and (above := host.leaf_after(last, listed)) is not None
        ):
            return above
        for node in self.stateless:
            if node not in listed and host.is_device_leaf(node):
                return node
        if (victim := self._cheapest(False, listed)) is None:
            return None
        self._moving = victim[0]
        return victim[1].key

    def _list(self, node: Node, with_kv: bool) -> None:
        host, checkpoint = self._host, self.policy.checkpoints.get(node)
        with_state = False
        if checkpoint is not None and not checkpoint.on_host and node not in self._states:
            with_state = super()._earns_room(checkpoint)
            self._states[node] = None
        if with_kv:
            self._kv[node] = host.tokens_in(node)
            is_needed = with_state or host.has_copy_at_or_below(node)
            with_kv = is_needed and self._make_room(host.uncopied(node), 0, node)
        if with_kv or with_state:
            host.copy(node, with_kv, with_state)
