"""The checkpoints, by tree node: how each comes, is pinned, changes tier and leaves."""

from msgspec import Struct

from sglang_gdn_cache.core.eviction.victims import Victims
from sglang_gdn_cache.core.placement.exact import Place
from sglang_gdn_cache.core.ports import Host, Tree
from sglang_gdn_cache.core.prefix import Prefix
from sglang_gdn_cache.core.reporting.evidence import Evidence
from sglang_gdn_cache.core.reporting.reasons import Reason, Skip, Tier
from sglang_gdn_cache.core.reporting.stats import Stats
from sglang_gdn_cache.core.request import Request, Save, Signature
from sglang_gdn_cache.core.slots import Ledger, Node, Slot, SlotId, StateError


class Entry(Struct, eq=False, gc=False):
    node: Node
    slot: Slot | None
    """None while the state is on the host alone."""
    signature: Signature
    below: Tier = Tier.HOST
    """The state's tier without a slot, or that of its latest load. What storage has brought
    to the host counts as storage's until it has been on the device."""

    @property
    def tier(self) -> Tier:
        return self.below if self.slot is None else Tier.DEVICE


class Catalog:
    """Only the catalog tells `Victims` which checkpoints there are, and locks a node for a pin."""

    def __init__(
        self,
        tree: Tree,
        ledger: Ledger,
        victims: Victims,
        evidence: Evidence,
        stats: Stats,
        host: Host | None = None,
    ) -> None:
        self._host = host
        self._tree, self._ledger, self._victims = tree, ledger, victims
        self._evidence, self._stats = evidence, stats
        self.entries: dict[Node, Entry] = {}
        self.changed: dict[Node, None] | None = None
        """The nodes whose checkpoints have come, moved or left. None without KV events."""
        self._by_prefix: dict[Prefix, Entry] = {}
        self._taken_over: Entry | None = None

    def has(self, prefix: Prefix) -> bool:
        return prefix in self._by_prefix

    def hit(self, request: Request, depth: int, slot_id: SlotId) -> Slot:
        """The checkpoint that `request` matched, which the tree holds in `slot_id`."""
        entry = self.entries.get(self._tree.node_of(request))
        if entry is None or entry.slot is None or entry.slot.id != slot_id:
            raise StateError(f"request {request.name} matched a state that is not its node's")
        self._check_key(entry.slot, depth)
        request.begins_with(entry.signature.prefix)
        return entry.slot

    def pin(self, slot: Slot) -> None:
        """Keep the source of a restore: a checkpoint, or a frozen slot that may become one."""
        if not slot.pins and slot.node is not None:
            self._tree.lock(slot.node)
        self._ledger.pin(slot)

    def unpin(self, slot: Slot) -> None:
        node = slot.node
        self._ledger.unpin(slot)
        if not slot.pins and node is not None:
            self._tree.unlock(node)

    def publish(self, request: Request, save: Save, depth: int) -> None:
        """Hand a frozen slot to the node for the request's first `depth` tokens, or free it."""
        slot = save.slot
        self._check_key(slot, depth)
        node = self._tree.insert(request, depth, slot.id)
        if node is None:
            self._stats.skips[Skip.EXISTS] += 1
            self._ledger.release(slot)
            return
        self._ledger.publish(slot, node)
        if slot.pins:
            self._tree.lock(node)
        self._stats.saves[save.place] += request.guess is None
        if (entry := self.entries.get(node)) is not None:
            self._move(entry, slot)
        else:
            self._enter(node, slot, save.signature or self._evidence.signature_of(request, depth))
            self._victims.added(request, node, depth, save.place)

    def fetched(self, request: Request, node: Node, depth: int) -> None:
        """Enter the state after the request's first `depth` tokens, which storage has fetched."""
        if node not in self.entries:
            entry = self._enter(node, None, self._evidence.signature_of(request, depth))
            self._victims.added(request, node, depth, Place.PROMPT)
            self._move(entry, None)
            entry.below = Tier.STORAGE

    def loaded(self, node: Node, slot_id: SlotId) -> None:
        """Record that the host is bringing the state of `node` back, into a slot that it chose."""
        entry = self.entries[node]
        self._move(entry, self._ledger.adopt_loaded(slot_id, entry.signature.prefix.depth, node))

    def take_over(self, slot: Slot) -> None:
        """Take `slot`, the only evictable checkpoint, off its node and make it live."""
        assert slot.node is not None
        entry = self._taken_over = self.entries[slot.node]
        self._tree.evict_a_state()
        self._taken_over = None
        if entry.slot is not None:
            raise StateError("the tree kept a checkpoint that a request was admitted to take over")
        self._ledger.take_over(slot)

    def freed(self, slot: Slot) -> Node:
        """Record that the tree has let a checkpoint's slot go, and return the node that had it."""
        assert slot.node is not None
        entry = self.entries[slot.node]
        if self._host is not None and self._host.has_state(entry.node):
            self._move(entry, None)
            entry.below = Tier.HOST
        else:
            self._forget(entry, Tier.DEVICE)
        self._stats.evictions += 1
        if entry is not self._taken_over:
            self._ledger.release(slot)
        return entry.node

    def left_host(self, node: Node) -> None:
        if (entry := self.entries.get(node)) is not None and entry.slot is None:
            self._forget(entry, Tier.HOST)

    def _move(self, entry: Entry, slot: Slot | None) -> None:
        entry.slot = slot
        self._note(entry.node)
        self._victims.policy.move(entry.node, on_host=slot is None)

    def _forget(self, entry: Entry, tier: Tier) -> None:
        entry.slot = None
        del self.entries[entry.node]
        self._note(entry.node)
        self._by_prefix.pop(entry.signature.prefix, None)
        self._victims.removed(entry.node)
        self._evidence.record(entry.signature, Reason.EVICTED, None if self._host is None else tier)
        self._stats.tier_evictions[tier] += 1

    def _check_key(self, slot: Slot, depth: int) -> None:
        """Raise StateError unless the state in `slot` has the depth of its key in the tree."""
        if not slot.warm or slot.depth != depth:
            raise StateError(f"a state of depth {slot.depth} was keyed by {depth} tokens")

    def _enter(self, node: Node, slot: Slot | None, signature: Signature) -> Entry:
        entry = self.entries[node] = self._by_prefix[signature.prefix] = Entry(
            node, slot, signature
        )
        self._note(node)
        return entry

    def _note(self, node: Node) -> None:
        if self.changed is not None:
            self.changed[node] = None
